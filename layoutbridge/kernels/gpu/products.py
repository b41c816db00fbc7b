"""What the product kernels share: their leading arguments, and the write of a finished sum."""

from typing import Any

import triton
import triton.language as tl

from layoutbridge.kernels.gpu.call import Indexing, scale_arguments
from layoutbridge.kernels.gpu.elements import kind_of, load, scaled, store
from layoutbridge.planning.direct import Shares
from layoutbridge.planning.steps import Contract, volume


def leading_arguments(step: Contract, shares: Shares) -> tuple[Indexing, tuple[Any, ...]]:
    """The tensors (a, b, out and perhaps c), alpha and beta, the kinds, and the shares of k."""
    p = step.product
    counts = p.elements(2) * shares.number * 2, volume(p.k) + shares.length
    indexing = Indexing(p[:3], p.axes, counts)
    scales = scale_arguments(p.alpha, p.work), scale_arguments(p.beta, p.work)
    # Every length is a multiple of 16, so saying so adds no variant.
    length = indexing.count(shares.length)._replace(multiple=16)
    stride = indexing.integer(shares.stride * (2 if p.out.dtype.kind == "c" else 1))
    return indexing, (step.buffers, scales, tuple(map(kind_of, step.buffers)), (length, stride))


@triton.jit
def finish(
    tensors: tl.tuple,
    scales: tl.tuple,
    KINDS: tl.tuple,
    at: tl.tensor,
    mask: tl.tensor,
    real: tl.tensor,
    imaginary: tl.tensor,
    IS_COMPLEX: tl.constexpr,
) -> None:
    """Write ``alpha * sum + beta * c``, rounding once."""
    real, imaginary = scaled(real, imaginary, scales[0], IS_COMPLEX)
    if len(tensors) == 4:
        c, ci = load(tensors[3] + at, mask, KINDS[3], real.dtype)
        c, ci = scaled(c, ci, scales[1], IS_COMPLEX)
        real, imaginary = real + c, imaginary + ci
    store(tensors[2] + at, mask, real, imaginary, KINDS[2])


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
    OUT_ALONG_M: tl.constexpr,
) -> None:
    """Finish a real tile, given the offsets of its rows and columns, the way that ``out`` lies."""
    if OUT_ALONG_M:
        mask, total = in_columns[:, None] & in_rows[None, :], tl.trans(total)
        finish(tensors, scales, KINDS, columns[:, None] + rows[None, :], mask, total, total, False)
    else:
        mask = in_rows[:, None] & in_columns[None, :]
        finish(tensors, scales, KINDS, rows[:, None] + columns[None, :], mask, total, total, False)
