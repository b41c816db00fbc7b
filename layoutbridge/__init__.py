"""Matrix products and contractions on tensors of any framework and any layout."""

from typing import TYPE_CHECKING, Any

from layoutbridge.api import einsum, elementwise, gemm_args, matmul, plan, tensordot
from layoutbridge.calls.integration import Integration, register_integration
from layoutbridge.calls.scopes import options, trace
from layoutbridge.core.imports import load
from layoutbridge.core.layout import Order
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
from layoutbridge.exchange.registry import register_adapter
from layoutbridge.exchange.tensor import Tensor

if TYPE_CHECKING:
    from layoutbridge.calls.plans import Plan
    from layoutbridge.conversion.convert import convert
    from layoutbridge.core.gemm_args import GemmArgs
    from layoutbridge.exchange.info import TensorInfo, inspect
    from layoutbridge.exchange.raw import from_pointer
    from layoutbridge.groups.api import gather_matmul, grouped_matmul, ragged_matmul
    from layoutbridge.integrations.accelerate import accelerate

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "BackendError",
    "CopyRequiredError",
    "DTypeError",
    "DeviceError",
    "ExchangeError",
    "GemmArgs",
    "Integration",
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
    "accelerate",
    "convert",
    "einsum",
    "elementwise",
    "from_pointer",
    "gather_matmul",
    "gemm_args",
    "grouped_matmul",
    "inspect",
    "matmul",
    "options",
    "plan",
    "ragged_matmul",
    "register_adapter",
    "register_integration",
    "tensordot",
    "trace",
]

# These load on first use, which keeps the import short.
_LAZY = {
    "GemmArgs": "layoutbridge.core.gemm_args",
    "TensorInfo": "layoutbridge.exchange.info",
    "inspect": "layoutbridge.exchange.info",
    "Plan": "layoutbridge.calls.plans",
    "convert": "layoutbridge.conversion.convert",
    "from_pointer": "layoutbridge.exchange.raw",
    "accelerate": "layoutbridge.integrations.accelerate",
    "gather_matmul": "layoutbridge.groups.api",
    "grouped_matmul": "layoutbridge.groups.api",
    "ragged_matmul": "layoutbridge.groups.api",
    "transpose": "layoutbridge.integrations.opt_einsum",
    **dict.fromkeys(("abs", "array", "log10", "max", "stack"), "layoutbridge.integrations.autoray"),
}


def __getattr__(name: str) -> Any:
    if name in ("testing", "tvm"):
        return load(f"{__name__}.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(load(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
