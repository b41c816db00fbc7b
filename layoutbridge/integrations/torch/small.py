"""Small plain products under autograd or autocast, for which torch's own call is cheapest.

It is taken only where it makes the one BLAS call that our plan would, and copies no operand.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch

from layoutbridge.calls.shortcuts.torch import learn
from layoutbridge.core.layout import Layout
from layoutbridge.errors import ShapeError
from layoutbridge.exchange.torch.private import autocast_active
from layoutbridge.exchange.torch.state import may_be_symmetric
from layoutbridge.integrations.execution import is_small
from layoutbridge.integrations.torch.autocast import TYPES, target
from layoutbridge.integrations.torch.native import is_matmul, sums_in_full
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.problem import Form, equation_of

# torch lets cuBLAS round the parts of a split sum to 16 bits. So few terms are never split.
_UNSPLIT_TERMS = 128
_narrow_type, _grad_enabled = torch.get_autocast_dtype, torch.is_grad_enabled


def small_product(form: Form, a: Any, b: Any, bias: Any) -> Any:
    """The product of plain tensors by torch's own call, or ``None`` if that would not be ours."""
    on_host, dtype, other = a.is_cpu, a.dtype, b.dtype
    if autocast_active() and dtype in TYPES and other in TYPES:
        # Where autocast leaves our call alone, it might still narrow torch's.
        dtype = other = target(form, (a, b), on_host)
    if dtype is not other or dtype is None or not (on_host or a.is_cuda):
        return None
    try:
        multiply = _torch_call(form, a.shape, a.stride(), b.shape, b.stride(), dtype)
        tensors = (a, b) if bias is None else (bias, a, b)
        if bias is not None:
            multiply = torch.addmm if multiply is torch.mm else None
        # torch does not check that a storage has not been freed.
        if not (multiply and all(x.untyped_storage().data_ptr() for x in tensors)):
            return None
        is_short = not on_host and dtype.itemsize == 2 and _longest_sum(a, b) <= _UNSPLIT_TERMS
        # Those two sum in full whatever torch's flags say.
        is_safe = dtype is torch.float64 or (dtype is torch.bfloat16 and (on_host or is_short))
        is_accurate = None if is_safe else partial(_is_accurate, dtype, on_host, is_short)
        if is_accurate and not is_accurate():
            return None
        if on_host and bias is None and may_be_symmetric(form, a, b):
            return None
        result = multiply(*tensors)
        # Any other call belongs to our own path, unless somebody watches it.
        if result.requires_grad or autocast_active():
            learn(form, tensors, multiply, _as_now("cpu" if on_host else "cuda", is_accurate))
        return result
    except RuntimeError:
        # Our own path takes what torch refuses, or says in our words what is wrong.
        pass
    return None


def _longest_sum(a: Any, b: Any) -> int:
    """A gradient sums over the rows or the columns of the result."""
    if not (a.requires_grad or b.requires_grad):
        return int(a.shape[-1])
    return int(max(*b.shape[-2:], a.shape[-2] if b.ndim > 2 else prod(a.shape[:-1])))


def _is_accurate(dtype: Any, on_host: bool, is_short: bool) -> bool:
    if is_short:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return sums_in_full(dtype, on_host)


def _as_now(device: str, is_accurate: Callable[[], bool] | None) -> Callable[[], bool]:
    """A test of the state that a test of the tensors' metadata leaves out."""
    narrow, records = autocast_active() and _narrow_type(device), _grad_enabled()
    return lambda: (
        _grad_enabled() is records
        and (not narrow or _narrow_type(device) is narrow)
        and (is_accurate is None or is_accurate())
    )


@lru_cache(maxsize=4096)
def _torch_call(
    form: Form, a: Shape, a_strides: Shape, b: Shape, b_strides: Shape, dtype: Any
) -> Callable[..., Any] | None:
    """torch's function for operands with these layouts, if it would do just what we would."""
    itemsize = dtype.itemsize
    # torch copies some lazily conjugated operands.
    if dtype.is_complex or not (a and b):
        return None
    if len(a) == 1 or len(b) == 1:
        return _with_vector(a, a_strides, b, b_strides, itemsize) if form is None else None
    left, right = Layout(tuple(a), a_strides), Layout(tuple(b), b_strides)
    if form is None:
        return _matmul(left, right, itemsize)
    try:
        (x, y), output, _ = equation_of(form, (left.shape, right.shape))
    except ShapeError:
        return None
    if is_matmul((x, y), output):
        return _matmul(left, right, itemsize)
    if is_matmul((x, _swapped(y)), output):
        multiply = _matmul(left, Layout(_swapped(b), _swapped(b_strides)), itemsize)
        return multiply and (lambda a, b: multiply(a, b.mT))
    return None


def _with_vector(a: Shape, a_strides: Shape, b: Shape, b_strides: Shape, itemsize: int) -> Any:
    left = Layout(tuple(a), a_strides) if len(a) > 1 else Layout((1, *a), (a[0], *a_strides))
    right = Layout(tuple(b), b_strides) if len(b) > 1 else Layout((*b, 1), (*b_strides, b[0]))
    return torch.matmul if len(b) <= 2 and _matmul(left, right, itemsize) else None


def _swapped(axes: Shape) -> Shape:
    return (*axes[:-2], axes[-1], axes[-2])


def _matmul(a: Layout, b: Layout, itemsize: int) -> Callable[[Any, Any], Any] | None:
    (k, n), rows = b.shape[-2:], prod(a.shape[:-1])
    nbytes = itemsize * (rows * (k + n) + prod(b.shape))
    if a.shape[-1] != k or not is_small(nbytes, 2 * rows * k * n):
        return None
    if len(b.shape) == 2 and _has_blas_matrices(b):
        if len(a.shape) == 2:
            return torch.mm if _has_blas_matrices(a) else None
        return torch.matmul if a.is_compact else None
    stacks = a.shape[:-2] == b.shape[:-2] and all(
        x.is_compact or Layout(_swapped(x.shape), _swapped(x.strides)).is_compact for x in (a, b)
    )
    return torch.matmul if stacks else None


def _has_blas_matrices(x: Layout) -> bool:
    (rows, columns), (down, across) = x.shape, x.strides
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)
