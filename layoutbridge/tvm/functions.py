"""Our functions and errors in TVM's global registry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from layoutbridge import api, errors
from layoutbridge.exchange.registry import adapter_named
from layoutbridge.tvm.gemm import call_gemm, fused_einsum, fused_matmul, permuted_matmul

PERMUTED_MATMUL = "layoutbridge.permuted_matmul"
FUSED_MATMUL, FUSED_EINSUM = "layoutbridge.fused_matmul", "layoutbridge.fused_einsum"

_BATCHED = ("matmul", "batch_matmul", "batch_matmul_iterative")
_CONTRIB = {
    "cblas": _BATCHED,
    "mkl": (*_BATCHED, "matmul_u8s8s32"),
    "dnnl": _BATCHED[:1],
    "cublas": _BATCHED[:2],
}


# These return nothing: a borrowed tensor must not go back to TVM as a result.
def _gemm(
    a: Any, b: Any, c: Any, transa: bool, transb: bool, alpha: float = 1, beta: float = 0
) -> None:
    call_gemm(a, b, c, transa, transb, alpha, beta)


def _matmul(a: Any, b: Any, c: Any, alpha: float = 1, beta: float = 0) -> None:
    call_gemm(a, b, c, False, False, alpha, beta)


def _einsum(subscripts: str, *tensors: Any) -> None:
    if len(tensors) < 2 or tensors[-1] is None:
        raise errors.ShapeError("layoutbridge.einsum takes subscripts, operands, and the output.")
    # A long string arrives as TVM's subclass, which would keep TVM's object in our cache.
    api.einsum(str.__str__(subscripts), *tensors[:-1], out=tensors[-1])


FUNCTIONS: dict[str, Callable[..., None]] = {
    **{
        f"tvm.contrib.{library}.{name}": _gemm
        for library, names in _CONTRIB.items()
        for name in names
    },
    "layoutbridge.gemm": _gemm,
    "layoutbridge.matmul": _matmul,
    "layoutbridge.einsum": _einsum,
    PERMUTED_MATMUL: permuted_matmul,
    FUSED_MATMUL: fused_matmul,
    FUSED_EINSUM: fused_einsum,
}


def register(override: bool = False) -> list[str]:
    """Install our functions in TVM, and return the names that this call installed.

    A name that is taken is left alone unless ``override`` is set. A compiled module keeps the
    function that it found at its first call, so register before that.
    """
    adapter_named("tvm")
    import tvm_ffi

    for name, value in vars(errors).items():
        if isinstance(value, type) and issubclass(value, errors.LayoutBridgeError):
            tvm_ffi.register_error(f"layoutbridge.{name}", value)
    names = [
        name
        for name in FUNCTIONS
        if override or tvm_ffi.get_global_func(name, allow_missing=True) is None
    ]
    for name in names:
        tvm_ffi.register_global_func(name, FUNCTIONS[name], override=True)
    return names
