"""What the product kernels share: their leading arguments, and the write of a finished sum."""

from typing import Any

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.call import Indexing, Integer, scale_arguments
from layoutbridge.engines.gpu.triton.direct.plan import Shares
from layoutbridge.engines.gpu.triton.elements import kind_of, load, scaled, store, vectors
from layoutbridge.engines.gpu.triton.tiled.plan import along_k, out_along_m
from layoutbridge.planning.step import Axes, ProductStep, volume

_BAND = 8


def banded(down: int, across: int) -> tuple[int, int, int]:
    """Visit tiles in bands of rows, which keep both operands in the cache.

    Gives a band's height, its width and the number of bands. The last may pass the edge.
    """
    bands = -(-down // _BAND)
    return -(-down // bands), across, bands


def leading_arguments(step: ProductStep, shares: Shares) -> tuple[Indexing, tuple[Any, ...]]:
    """The tensors (a, b, out and perhaps c), alpha and beta, the kinds, and the shares of k."""
    p = step.product
    counts = p.elements(2) * shares.number * 2, volume(p.k) + shares.length
    indexing = Indexing(p[:3], p.axes, counts)
    scales = scale_arguments(p.alpha, p.work), scale_arguments(p.beta, p.work)
    length = Integer(shares.length, indexing.wide)
    stride = indexing.integer(shares.stride * (2 if p.out.dtype.kind == "c" else 1))
    return indexing, (step.buffers, scales, tuple(map(kind_of, step.buffers)), (length, stride))


@triton.jit
def finish(
    tensors: tl.tuple,
    scales: tl.tuple,
    KINDS: tl.tuple,
    down: tl.tensor,
    in_down: tl.tensor,
    across: tl.tensor,
    in_across: tl.tensor,
    real: tl.tensor,
    imaginary: tl.tensor,
    IS_COMPLEX: tl.constexpr,
    WAY: tl.tuple,
) -> None:
    """Write ``alpha * sum + beta * c``, rounding once. Positions are as ``vectors`` takes them."""
    real, imaginary = scaled(real, imaginary, scales[0], IS_COMPLEX)
    if len(tensors) == 4:
        at, mask = vectors(tensors[3], down, in_down, across, in_across, WAY)
        c, ci = load(at, mask, KINDS[3], real.dtype)
        c, ci = scaled(c, ci, scales[1], IS_COMPLEX)
        real, imaginary = real + c, imaginary + ci
    at, mask = vectors(tensors[2], down, in_down, across, in_across, WAY)
    store(at, mask, real, imaginary, KINDS[2])


@triton.jit
def finish_tile(
    tensors: tl.tuple,
    scales: tl.tuple,
    KINDS: tl.tuple,
    rows: tl.tensor,
    in_rows: tl.tensor,
    columns: tl.tensor,
    in_columns: tl.tensor,
    total: tl.tensor,
    WAY: tl.tuple,
) -> None:
    """Finish a real tile the way that ``out`` lies."""
    finish(
        tensors, scales, KINDS, rows[:, None], in_rows[:, None], columns[None, :],
        in_columns[None, :], total, total, False, WAY,
    )  # fmt: skip


def ways_of(
    step: ProductStep, indexing: Indexing, m: Axes, run: Axes, sides: tuple[int, int, int, int]
) -> tuple[tuple[bool, int], ...]:
    """How tiles of a, b and out lie. ``sides`` are a tile's along m, ``run``, n and k."""
    p, (rows, side, columns, depth) = step.product, sides
    a_by_k, b_by_k, out_by_m = along_k(p, 0), along_k(p, 1), out_along_m(p)
    out_rows = (run, side) if run else (m, rows)
    return (
        (a_by_k, indexing.vector(0, *((p.k, depth) if a_by_k else (m, rows, True)))),
        (not b_by_k, indexing.vector(1, *((p.k, depth) if b_by_k else (p.n, columns, True)))),
        (not out_by_m, indexing.result_vector(step, *(out_rows if out_by_m else (p.n, columns)))),
    )
