"""Tiled elementwise work between any layouts: copies, casts, sums and Hadamard products."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.access import SECTOR_BYTES, WARP
from layoutbridge.engines.gpu.triton.elements import (
    activated,
    digits,
    load,
    multiply,
    offsets,
    program,
    scaled,
    store,
    vectors,
)

_WARP, _SECTOR = tl.constexpr(WARP), tl.constexpr(SECTOR_BYTES)


@triton.jit
def round_up(count: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    return (count + MULTIPLE - 1) // MULTIPLE * MULTIPLE


@triton.jit
def _is_early(out: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The lanes that take a column of the warp before, so that each warp writes whole sectors."""
    SIZE: tl.constexpr = out.dtype.element_ty.primitive_bitwidth // 8
    past = ((out.to(tl.int64) // SIZE).to(tl.int32) + rows.to(tl.int32)) & (_SECTOR // SIZE - 1)
    return (columns.to(tl.int32) & (_WARP - 1))[None, :] >= _WARP - past[:, None]


@triton.jit
def _addresses(
    base: tl.tensor,
    down: tl.tuple,
    across: tl.tuple,
    early: tl.tuple,
    WHICH: tl.constexpr,
    WAY: tl.tuple,
) -> tl.tuple:
    """A side is its indices and its group. A padded buffer has room for whole vectors."""
    y, x = offsets(down[0], down[1], WHICH)[:, None], offsets(across[0], across[1], WHICH)[None, :]
    in_rows = down[0] < (down[1][0] if WAY[0] else round_up(down[1][0], WAY[1]))
    columns, width = across[0][None, :], round_up(across[1][0], WAY[1]) if WAY[0] else across[1][0]
    inside = columns < width
    if len(early) > 0:
        before = offsets(tl.maximum(across[0] - _WARP, 0), across[1], WHICH)[None, :]
        x = tl.where(early[0], before, x)
        inside = tl.where(early[0], (columns >= _WARP) & (columns - _WARP < width), inside)
    return vectors(base, y, in_rows[:, None], x, inside, WAY)


@triton.jit
def combine(
    tensors: tl.tuple,
    scales: tl.tuple,
    outer: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    grid: tl.tuple,
    KINDS: tl.tuple,
    WAYS: tl.tuple,
    WORK: tl.constexpr,
    IS_COMPLEX: tl.constexpr,
    OP: tl.constexpr,
    ACTIVATION: tl.tuple,
    SKEWED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    column, row, plane = digits(program(WIDE), grid)
    rows, columns = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)
    OUT: tl.constexpr = len(scales)
    out, early = tensors[OUT] + offsets(plane, outer, OUT), ()
    if SKEWED:
        early = (_is_early(out, offsets(rows, down, OUT), columns),)  # type: ignore[assignment]
    for i in tl.static_range(OUT):
        base = tensors[i] + offsets(plane, outer, i)
        at, mask = _addresses(base, (rows, down), (columns, across), early, i, WAYS[i])
        v, vi = load(at, mask, KINDS[i], WORK, WAYS[i][0])
        v, vi = scaled(v, vi, scales[i], IS_COMPLEX)
        if i == 0:
            real, imaginary = v, vi
        elif OP == "add":
            real, imaginary = real + v, imaginary + vi
        elif OP == "multiply":
            real, imaginary = multiply(real, imaginary, v, vi, IS_COMPLEX)
        elif OP == "max":
            real = tl.maximum(real, v, tl.PropagateNan.ALL)
        else:
            real = tl.minimum(real, v, tl.PropagateNan.ALL)
    real = activated(real, ACTIVATION)
    at, mask = _addresses(out, (rows, down), (columns, across), early, OUT, WAYS[OUT])
    store(at, mask, real, imaginary, KINDS[OUT])
