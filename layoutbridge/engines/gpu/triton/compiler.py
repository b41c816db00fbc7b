"""Compile a kernel for a named GPU. This needs no GPU, and a cached kernel never comes here."""

from __future__ import annotations

from functools import cache
from pkgutil import resolve_name
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from layoutbridge.core.dtypes import DType
from layoutbridge.engines.gpu.triton.call import Formula, Variant, type_code
from layoutbridge.problem.epilogue import ACTIVATIONS


def function_of(path: str) -> Any:
    return resolve_name(f"{__package__}.{path}")


def triton_type(dtype: DType) -> Any:
    return tl.str_to_ty(type_code(dtype), None)


@cache
def _traceable(activation: str) -> Any:
    return triton.jit(ACTIVATIONS[activation].formula)


def _constant(value: Any) -> Any:
    if isinstance(value, Formula):
        return _traceable(value.activation)
    return triton_type(value) if isinstance(value, DType) else value


def _for_card(signature: Any, capability: tuple[int, int]) -> Any:
    """Older cards have no e4m3 type, so their kernels read its bytes and decode them."""
    if isinstance(signature, tuple):
        return tuple(_for_card(part, capability) for part in signature)
    return "*u8" if signature == "*fp8e4nv" and capability < (8, 9) else signature


def compile_variant(variant: Variant, capability: tuple[int, int]) -> Any:
    kernel = function_of(variant.kernel)
    source = ASTSource(
        kernel,
        dict(zip(kernel.arg_names, _for_card(variant.signature, capability), strict=True)),
        {path: _constant(value) for path, value in variant.constants},
        {path: [["tt.divisibility", multiple]] for path, multiple in variant.multiples},
    )
    target = GPUTarget("cuda", capability[0] * 10 + capability[1], 32)
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": True}
    return triton.compile(source, target=target, options=options)
