"""The host's steps on torch's BLAS and on its threaded passes."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

from layoutbridge.core.dtypes import BFLOAT16
from layoutbridge.core.memory import FIRST_PROCESS, address_of
from layoutbridge.engines.cpu.blas.blocked import blocked_gemm
from layoutbridge.engines.cpu.blas.gemm import gemm, matrix_views
from layoutbridge.engines.cpu.blas.spread import spread
from layoutbridge.engines.cpu.blas.steps import BlockedGemm, HostGemm, torch_copies
from layoutbridge.engines.cpu.blas.views import Array, blocks, type_of, viewer
from layoutbridge.engines.cpu.machine import LEAST_RANK
from layoutbridge.engines.multipliers import SERIAL_GEMM, wakes_threads
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.engines.short_loops import cast
from layoutbridge.planning.step import Combine, Gemm, Reduce, Step

_FLAGS, _IN_FULL = torch.backends.mkldnn.matmul, ("none", "ieee")
_OPERATIONS = {
    "add": torch.add,
    "multiply": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
# Elements that are searched for tiny numbers at once.
_SEARCHED = 1 << 22
# torch has no minimum of unsigned integers, so ranks are moved into the signed range.
_SIGN = 2**15
_SHIFT = torch.tensor(_SIGN - 1, dtype=torch.int16, device="cpu")


def prepare(step: Step, index: None) -> Launch:
    makers: dict[type, Callable[[Any], Run]] = {
        Gemm: _gemm,
        HostGemm: _gemm,
        BlockedGemm: partial(blocked_gemm, matmul=_matmul_of_blocks, copy=_copy),
        Combine: _combine,
        Reduce: _reduce,
    }
    return Launch(partial(even_after_fork, makers[type(step)](step)))


def even_after_fork(work: Callable[..., Any], *arguments: Any) -> None:
    if os.getpid() == FIRST_PROCESS or torch.get_num_threads() == 1:
        work(*arguments)
    else:
        # In a forked child, the thread that forked would wait for its parent's OpenMP team. Any
        # other thread starts a team of its own.
        spread(lambda _: work(*arguments), [None], 1)


def matmul(a: Array, b: Array, out: Array) -> Array:
    """``numpy.matmul`` for stacks of equal shape."""
    even_after_fork(_matmul, a, b, out)
    return out


def copy_into(target: Array, source: Array) -> None:
    """Both have one shape."""
    even_after_fork(_copy, target, source)


def write_image(target: Array, source: Array, conjugate: bool, where: Any) -> None:
    """``numpy.copyto``. The two may overlap, if no element that is copied also changes."""
    z, x = tensor_of(target), tensor_of(source)
    x = x.conj() if conjugate else x
    if where is True:
        even_after_fork(z.copy_, x)
    else:
        even_after_fork(partial(torch.where, torch.from_numpy(where), x, z, out=z))


def layer(a: Array, b: Array, out: Array, bias: Array) -> None:
    """``a @ b + bias`` for two matrices, in one call."""
    if _would_round(a):
        np.add(np.matmul(a, b, out), bias, out)
    else:
        *tensors, z = map(torch.from_numpy, (bias, a, b, out))
        even_after_fork(partial(torch.addmm, *tensors, out=z))


def multiplied(out: Any, a: Any, b: Any, *bias: Any) -> bool:
    """``matmul`` or ``layer`` on torch's own matrices, which need no views, if that can be done."""
    plain = type(a) is type(b) is type(out) is torch.Tensor and all(
        type(x) is type(a) for x in bias
    )
    if not plain or _FLAGS.fp32_precision not in _IN_FULL or os.getpid() != FIRST_PROCESS:
        return False
    (torch.addmm if bias else torch.mm)(*bias, a, b, out=out)
    return True


def _would_round(a: Array) -> bool:
    """Whether torch is set to multiply this type in a narrower one."""
    return a.dtype.char == "f" and _FLAGS.fp32_precision not in _IN_FULL


def tensor_of(array: Array) -> Any:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _matmul(a: Array, b: Array, out: Array, conjugated: tuple[bool, ...] = ()) -> Array:
    """With ``out=``, autocast does not apply."""
    if _would_round(a) or (out.ndim > 2 and not any(conjugated) and _is_reversed(a, b, out)):
        return np.matmul(a, b, out)
    *_, m, n = out.shape
    # torch is several times faster on a batch whose results are row-major. Its BLAS wants a vector
    # as a row, and its integer loops want it as a column.
    if min(m, n) > 1:
        turned = out.strides[-2] < out.strides[-1]
    else:
        turned = (n if out.dtype.kind == "i" else m) > 1
    if out.ndim > 2 and turned and not any(conjugated):
        _matmul(b.mT, a.mT, out.mT)
        return out
    # ``bmm`` would copy a conjugated stack.
    rank = 2 if any(conjugated) else min(out.ndim, 3)
    multiply = torch.mm if rank == 2 else torch.bmm
    for index in np.ndindex(out.shape[:-rank]) if out.ndim > rank else [...]:
        x, y, z = (
            torch.from_numpy(a[index]),
            torch.from_numpy(b[index]),
            torch.from_numpy(out[index]),
        )
        if any(conjugated):
            x, y = (v.conj() if flag else v for v, flag in zip((x, y), conjugated, strict=True))
        multiply(x, y, out=z)
    return out


def _matmul_of_blocks(a: Array, b: Array, out: Array) -> Array:
    """torch takes one batch axis at a time, so NumPy gets short stacks along several."""
    (*batch, m, n), k = out.shape, a.shape[-1]
    looped = prod(batch[:-1]) > 1 and batch[-1] * m * n * k <= SERIAL_GEMM
    by_numpy = looped and not wakes_threads(m, n, k, type_of(a.dtype))
    return np.matmul(a, b, out) if by_numpy else _matmul(a, b, out)


def _is_reversed(*arrays: Array) -> bool:
    """torch takes no negative stride, which another framework's stack may have."""
    return min([min(x.strides, default=0) for x in arrays]) < 0


def _gemm(step: Gemm) -> Run:
    p = step.product
    if p.a.dtype == BFLOAT16:
        return _on_matrix_units(step)
    return gemm(step, partial(_matmul, conjugated=(p.a.conjugated, p.b.conjugated)))


def _has_tiny(values: Array) -> bool:
    bits = values.view(np.int16)
    bits = bits[tuple(slice(None, None, np.sign(x)) if x else slice(1) for x in bits.strides)]
    parts = [bits] if bits.size <= _SEARCHED else [bits[x] for x in blocks(bits.shape, _SEARCHED)]
    shifted = (torch.add(_SHIFT, torch.from_numpy(part), alpha=2) for part in parts)
    return any(x.amin().item() < LEAST_RANK - _SIGN for x in shifted)


def _on_matrix_units(step: Gemm) -> Run:
    """torch sums bfloat16 in float32, adds ``c`` there, and rounds once."""
    p = step.product
    views = matrix_views(p)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        a, b, out, c = (view(pointers[x.slot]) for view, x in views)
        if out.strides[-1] != out.itemsize:
            # torch has fast code only for a row-major result.
            a, b, out, c = b.mT, a.mT, out.mT, c.mT
        exactly = _has_tiny(a) or _has_tiny(b)
        beta = 0 if p.c is None else p.beta.value(scalars).real
        rank = 2 if out.ndim == 2 or _is_reversed(a, b, out) else 3
        multiply = torch.addmm if rank == 2 else torch.baddbmm
        for index in np.ndindex(out.shape[:-rank]):
            x, y, z = tensor_of(a[index]), tensor_of(b[index]), tensor_of(out[index])
            addend = z if address_of(c) == address_of(out) else tensor_of(c[index])
            if exactly:
                wide = [v.double() for v in (addend, x, y)]
                z.copy_(multiply(*wide, beta=beta).float())
            else:
                multiply(addend, x, y, beta=beta, out=z)

    return run


def _copy(target: Array, source: Array) -> None:
    plain = all(x.dtype.isnative and x.flags.aligned for x in (source, target))
    if (
        plain
        and not _is_reversed(source, target)
        and torch_copies(type_of(source.dtype), type_of(target.dtype))
    ):
        tensor_of(target).copy_(tensor_of(source))
    else:
        cast(target, source)


def _combine(step: Combine) -> Run:
    views = [viewer(buffer, step.axes, i) for i, buffer in enumerate(step.buffers)]

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        *inputs, out = (tensor_of(view(pointers)) for view in views)
        out.copy_(*inputs) if len(inputs) == 1 else _OPERATIONS[step.op](*inputs, out=out)

    return run


def _reduce(step: Reduce) -> Run:
    source, out = viewer(step.source, (*step.kept, *step.summed), 0), viewer(step.out, step.kept, 1)
    summed = list(range(-len(step.summed), 0))

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        torch.sum(tensor_of(source(pointers)), summed, out=tensor_of(out(pointers)))

    return run
