"""Products that NumPy's BLAS reads in place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.engines.cpu.blas.views import Array, Matmul, blocks, view_at
from layoutbridge.engines.cpu.steps import SpreadGemm, has_blas
from layoutbridge.engines.cpu.threads import share
from layoutbridge.engines.registry import Run
from layoutbridge.planning.gemm import matrices
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.product import Product
from layoutbridge.planning.step import Gemm, Step

# Elements in one block of workspace, and in one of its rows.
_GEMM_BLOCK = 1 << 20
_GEMM_BLOCK_WIDTH = 1 << 11
# ``dot`` starts in half the time of ``matmul``, but clears its result first.
_DOT_ELEMENTS = 1 << 12
_PARTS_PER_THREAD = 4


class PlainProduct(NamedTuple):
    """``multiply(a, b, out)`` on the ``views`` of three ``slots``.

    With ``shapes_result``, ``multiply(a, b)`` gives the call's result as a new compact array.
    """

    multiply: Matmul
    views: tuple[Callable[[int], Array], ...]
    slots: tuple[int, ...]
    shapes_result: bool


def plain_product(step: Step, result: tuple[int, ...] = ()) -> PlainProduct | None:
    """The step as one NumPy call, if it has nothing to scale or add."""
    if type(step) is not Gemm or step.product.c is not None or step.product.alpha != ONE:
        return None
    p, multiply = step.product, _multiplier(step.product)
    out = matrices(p)[2]
    direct = multiply in (np.matmul, np.ndarray.dot) and not p.batch and min(out.shape) > 1
    shapes_result = direct and out == (result, (out.shape[1], 1))
    return PlainProduct(multiply, _views(p), (p.a.slot, p.b.slot, p.out.slot), shapes_result)


def _views(p: Product) -> tuple[Callable[[int], Array], ...]:
    return tuple(view_at(p[i], p.batch, i, layout) for i, layout in enumerate(matrices(p)))  # type: ignore[arg-type]


def _multiplier(p: Product, matmul: Matmul = np.matmul) -> Matmul:
    if p.a.conjugated or p.b.conjugated:
        return partial(_conjugating_matmul, conjugated=(p.a.conjugated, p.b.conjugated))
    layouts, (count, m, n, k) = matrices(p), p.sizes
    # ``dot`` would copy a padded matrix, and takes a lone element for a scalar.
    compact = all(x.is_contiguous for x in layouts) and layouts[2].strides[1] == 1
    small = count == 1 and min(m, n, k) > 1 and m * n <= _DOT_ELEMENTS
    return (
        np.ndarray.dot
        if compact and small and has_blas(p.a.dtype) and matmul is np.matmul
        else matmul
    )


def _conjugating_matmul(a: Array, b: Array, out: Array, conjugated: tuple[bool, bool]) -> None:
    """NumPy cannot ask BLAS to conjugate. torch can, and only torch makes conjugated views."""
    import torch

    with torch.no_grad():
        for index in np.ndindex(out.shape[:-2]):
            x, y = torch.from_numpy(a[index]), torch.from_numpy(b[index])
            x, y = x.conj() if conjugated[0] else x, y.conj() if conjugated[1] else y
            torch.mm(x, y, out=torch.from_numpy(out[index]))


def finish(p: Product, total: Array, addend: Array | None, scalars: tuple[complex, ...]) -> None:
    """Turn a sum of products into ``alpha * total + beta * addend``, in place."""
    work = p.work.accumulator
    if p.alpha != ONE:
        total *= dtypes.scalar(p.alpha.value(scalars), work)
    if addend is not None:
        addend = addend.astype(total.dtype, copy=False)
        total += addend if p.beta == ONE else addend * dtypes.scalar(p.beta.value(scalars), work)


def gemm(step: Gemm, matmul: Matmul = np.matmul) -> Run:
    p = step.product
    a, b, out = _views(p)
    c = None if p.c is None else view_at(p.c, p.batch, 2, matrices(p)[2])
    a_slot, b_slot, out_slot, c_slot = (x.slot for x in (p.a, p.b, p.out, p.c or p.out))
    multiply, scaled = _multiplier(p, matmul), p.alpha != ONE
    threads = step.threads if isinstance(step, SpreadGemm) else 1
    # Given interleaved arrays, NumPy would copy the whole result to be safe. That is harmless
    # only if the result is small.
    small = p.elements(2) <= _DOT_ELEMENTS

    def whole(x: Array, y: Array, z: Array, addend: Any, scalars: tuple[complex, ...]) -> None:
        if addend is None and (
            small or not (np.may_share_memory(z, x) or np.may_share_memory(z, y))
        ):
            multiply(x, y, z)
            if scaled:
                finish(p, z, None, scalars)
            return
        for block in blocks(z.shape, _GEMM_BLOCK, _GEMM_BLOCK_WIDTH):
            *batch, rows, columns = block
            total = np.empty_like(z[block], order="C")
            multiply(x[(*batch, rows, slice(None))], y[(*batch, slice(None), columns)], total)
            finish(p, total, None if addend is None else addend[block], scalars)
            z[block] = total

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        x, y, z = a(pointers[a_slot]), b(pointers[b_slot]), out(pointers[out_slot])
        addend = None if c is None else c(pointers[c_slot])
        if threads == 1:
            whole(x, y, z, addend, scalars)
            return
        batch = z.shape[:-2]
        size = -(-prod(batch) // (_PARTS_PER_THREAD * threads))
        # The threads draw from one iterator, which for a list is atomic.
        parts = iter([block[1:] for block in blocks(batch, size)])

        def work(calling: bool) -> bool:
            for part in parts:
                whole(x[part], y[part], z[part], None if addend is None else addend[part], scalars)
            return False

        share(work, threads)

    return run
