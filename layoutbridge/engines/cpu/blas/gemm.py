"""Products that NumPy's BLAS reads in place."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core.integers import ceil_div
from layoutbridge.engines.cpu.blas.epilogue import finish
from layoutbridge.engines.cpu.blas.spread import spread
from layoutbridge.engines.cpu.blas.steps import HostGemm, has_blas
from layoutbridge.engines.cpu.blas.sums import in_runs
from layoutbridge.engines.cpu.blas.views import Array, Matmul, blocks, view_at
from layoutbridge.engines.cpu.limits import thread_limit
from layoutbridge.engines.multipliers import DOT_ELEMENTS, numpy_multiplier
from layoutbridge.engines.registry import Run
from layoutbridge.planning.gemm import matrices
from layoutbridge.planning.loops import ONE, Buffer
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.step import Gemm, Step

# Elements in one block of workspace, and in one of its rows.
_GEMM_BLOCK = 1 << 20
_GEMM_BLOCK_WIDTH = 1 << 11
_PARTS_PER_THREAD = 2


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
    out = matrices(p)[OUT]
    shapes_result = not p.batch and min(out.shape) > 1 and out == (result, (out.shape[1], 1))
    views = tuple([view for view, _ in matrix_views(p)[:-1]])
    return PlainProduct(multiply, views, (p.a.slot, p.b.slot, p.out.slot), shapes_result)


def matrix_views(p: Product) -> list[tuple[Callable[[int], Array], Buffer]]:
    """Stacks of matrices for ``a``, ``b``, ``out``, and ``c`` or else ``out`` again."""
    layouts = matrices(p)
    views = [(view_at(p.matrices[i], p.batch, i, layouts[i]), p.matrices[i]) for i in (A, B, OUT)]
    c = views[OUT] if p.c is None else (view_at(p.c, p.batch, OUT, layouts[OUT]), p.c)
    return [*views, c]


def _multiplier(p: Product, whole: bool = True) -> Matmul:
    if not has_blas(p.a.dtype):
        return np.matmul
    layouts = matrices(p)
    compact = whole and all(x.is_contiguous for x in layouts) and layouts[OUT].strides[1] == 1
    return numpy_multiplier(*p.sizes, compact and not p.batch, layouts[A].strides[1] != 1)


def gemm(step: Gemm, matmul: Matmul | None = None) -> Run:
    p = step.product
    (a, _), (b, _), (out, _), (c, _) = matrix_views(p)
    a_slot, b_slot, out_slot, c_slot = (x.slot for x in (p.a, p.b, p.out, p.c or p.out))
    threads, length = (step.threads, step.run) if isinstance(step, HostGemm) else (1, 0)
    multiply = in_runs(matmul or _multiplier(p, whole=not length), length)
    # Given interleaved arrays, NumPy would copy the whole result to be safe. That is harmless
    # only if the result is small.
    small, scaled = p.elements(OUT) <= DOT_ELEMENTS, p.alpha != ONE

    def whole(x: Array, y: Array, z: Array, addend: Any, scalars: tuple[complex, ...]) -> None:
        if addend is None and (
            small or not (np.may_share_memory(z, x) or np.may_share_memory(z, y))
        ):
            multiply(x, y, z)
            if scaled:
                finish(p, z, scalars)
            return
        for block in blocks(z.shape, _GEMM_BLOCK, _GEMM_BLOCK_WIDTH):
            *batch, rows, columns = block
            total = np.empty_like(z[block], order="C")
            multiply(x[(*batch, rows, slice(None))], y[(*batch, slice(None), columns)], total)
            finish(p, total, scalars, None if addend is None else addend[block])
            z[block] = total

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        x, y, z = a(pointers[a_slot]), b(pointers[b_slot]), out(pointers[out_slot])
        addend = None if p.c is None else c(pointers[c_slot])
        if threads == 1 or (helpers := thread_limit(threads)) == 1:
            whole(x, y, z, addend, scalars)
            return

        def work(part: Any) -> None:
            whole(x[part], y[part], z[part], None if addend is None else addend[part], scalars)

        size = ceil_div(prod(z.shape[:-2]), _PARTS_PER_THREAD * helpers)
        spread(work, [block[1:] for block in blocks(z.shape[:-2], size)], helpers)

    return run
