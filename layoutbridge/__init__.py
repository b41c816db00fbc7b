"""Matrix products and contractions on tensors of any framework and any layout."""

from layoutbridge.api import einsum, elementwise, gemm_args, matmul, plan, tensordot
from layoutbridge.calls.plan import Plan
from layoutbridge.errors import (
    BackendError,
    CopyRequiredError,
    DeviceError,
    DTypeError,
    ExchangeError,
    LayoutBridgeError,
    OptionError,
    OutOfMemoryError,
    OverlapError,
    ReadOnlyError,
    ShapeError,
    TransposedOutputError,
)
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.info import TensorInfo, inspect
from layoutbridge.exchange.registry import register_adapter
from layoutbridge.exchange.tensor import Tensor
from layoutbridge.layout import Order
from layoutbridge.planning.steps import GemmArgs

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "BackendError",
    "CopyRequiredError",
    "DTypeError",
    "DeviceError",
    "ExchangeError",
    "GemmArgs",
    "LayoutBridgeError",
    "OptionError",
    "Order",
    "OutOfMemoryError",
    "OverlapError",
    "Plan",
    "ReadOnlyError",
    "ShapeError",
    "Tensor",
    "TensorInfo",
    "TransposedOutputError",
    "einsum",
    "elementwise",
    "gemm_args",
    "inspect",
    "matmul",
    "plan",
    "register_adapter",
    "tensordot",
]
