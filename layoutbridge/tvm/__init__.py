"""Products for TVM, and for other runtimes that call an outside GEMM on DLPack tensors.

Only ``register`` and ``offload_matmul`` need TVM.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from layoutbridge.errors import BackendError
from layoutbridge.tvm.functions import register
from layoutbridge.tvm.gemm import call_gemm

if TYPE_CHECKING:
    from layoutbridge.tvm.c_api import gemm_pointer, last_error, last_error_pointer

__all__ = [
    "call_gemm",
    "gemm_pointer",
    "last_error",
    "last_error_pointer",
    "offload_matmul",
    "register",
]


def offload_matmul() -> Any:
    """A Relax pass that sends ``matmul`` and ``einsum`` to layoutbridge.

    It folds ``permute_dims`` before a product, and a bias and an activation after it, into the
    call. Apply it before legalisation. The process that runs the module must call ``register``.
    """
    try:
        relax = import_module(f"{__name__}.relax")
    except ImportError as error:
        raise BackendError(
            f"Relax cannot be imported ({error}). Install it: pip install '.[tvm]'."
        ) from error
    return relax.OFFLOAD_MATMUL


def __getattr__(name: str) -> Any:
    # The functions for C load on first use, as cffi takes a while to read their types.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.c_api"), name)
