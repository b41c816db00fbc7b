"""A tiled GEMM on products of tensors, whose result is weighted and summed along some columns."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import (
    digits,
    load,
    multiply,
    offsets,
    plus_product,
    program,
    scaled,
    store,
    vectors,
)
from layoutbridge.engines.gpu.triton.results import OUT, A, B


@triton.jit
def _line(side: tl.tuple, WHICH: tl.constexpr, MOVES: tl.constexpr) -> tl.tuple:
    """The offsets and the mask of a tile's side in one tensor. One stands for all that are equal.

    ``side`` is a mask, then an index and its group for each group that the side runs along.
    """
    if MOVES:
        at, mask = offsets(side[1], side[2], WHICH), side[0]
        if len(side) > 3:
            at += offsets(side[3], side[4], WHICH)
    else:
        at, mask = tl.zeros((1,), tl.int32), tl.full((1,), 1, tl.int1)
    return at, mask


@triton.jit
def _addresses(
    tensors: tl.tuple, start: tl.tuple, down: tl.tuple, across: tl.tuple, USE: tl.tuple
) -> tl.tuple:
    rows, in_rows = _line(down, USE[0], USE[2][0])
    columns, in_columns = _line(across, USE[0], USE[2][1])
    base = tensors[USE[0]] + offsets(start[0], start[1], USE[0])
    return vectors(
        base, rows[:, None], in_rows[:, None], columns[None, :], in_columns[None, :], USE[3]
    )


@triton.jit
def _tile(
    tensors: tl.tuple,
    start: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    USES: tl.tuple,
    WORK: tl.constexpr,
    WANTED: tl.constexpr,
    IS_COMPLEX: tl.constexpr,
) -> tl.tuple:
    """The elementwise product of a tile of each of some tensors."""
    DTYPE: tl.constexpr = WORK if len(USES) > 1 else WANTED
    at, mask = _addresses(tensors, start, down, across, USES[0])
    x, xi = load(at, mask, USES[0][1], DTYPE, USES[0][3][0])
    for i in tl.static_range(1, len(USES)):
        at, mask = _addresses(tensors, start, down, across, USES[i])
        y, yi = load(at, mask, USES[i][1], DTYPE, USES[i][3][0])
        x, xi = multiply(x, xi, y, yi, IS_COMPLEX)
    return x.to(WANTED), xi.to(WANTED)


@triton.jit
def _outer(x: tl.tuple, y: tl.tuple, WANTED: tl.constexpr, IS_COMPLEX: tl.constexpr) -> tl.tuple:
    """Each row of one tile times each row of another."""
    SHAPE: tl.constexpr = (x[0].shape[0] * y[0].shape[0], x[0].shape[1])
    real, imaginary = multiply(
        x[0][:, None, :], x[1][:, None, :], y[0][None, :, :], y[1][None, :, :], IS_COMPLEX
    )
    return tl.reshape(real, SHAPE).to(WANTED), tl.reshape(imaginary, SHAPE).to(WANTED)


@triton.jit
def fused(
    tensors: tl.tuple,
    alpha: tl.tuple,
    shares: tl.tuple,
    batch: tl.tuple,
    m: tl.tuple,
    run: tl.tuple,
    n: tl.tuple,
    k: tl.tuple,
    summed: tl.tuple,
    grid: tl.tuple,
    USES: tl.tuple,
    WEIGHTS: tl.tuple,
    DTYPE: tl.constexpr,
    SUM: tl.constexpr,
    WORK: tl.constexpr,
    PHASED: tl.tuple,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A tile has ``SIDE`` indices of ``summed`` for each of ``COLUMNS`` indices of ``n``.

    Likewise it has ``RUN`` indices of ``run`` for each of ``ROWS`` indices of ``m``.
    ``USES`` lists the tensors whose product is a, those whose product is b, out, and those of a
    that vary along ``run`` instead of ``m``. Each has its position, its kind, whether it varies
    down and across a tile, and the way that it lies.
    """
    column, part, row, matrix, share = digits(program(WIDE), grid)
    rows, lanes = row * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS * SIDE)
    columns = column * COLUMNS + lanes // SIDE
    start, down, first = (matrix, batch), (rows < m[0], rows, m), share * shares[0]
    if RUN > 1:
        slow, parts, lines = down, part * RUN + tl.arange(0, RUN), tl.arange(0, ROWS * RUN)
        fast = (parts < run[0], parts, run)
        rows, parts = row * ROWS + lines // RUN, part * RUN + lines % RUN
        down = ((rows < m[0]) & (parts < run[0]), rows, m, parts, run)  # type: ignore[assignment]
    total = tl.zeros((ROWS * RUN, COLUMNS), WORK)
    totali = total
    for left in range(0, summed[0], SIDE):
        sides = left + (lanes % SIDE).to(rows.dtype)
        across = ((columns < n[0]) & (sides < summed[0]), columns, n, sides, summed)
        real = tl.zeros((ROWS * RUN, COLUMNS * SIDE), SUM)
        imaginary = real
        if len(WEIGHTS) > 0:
            # They arrive while the product runs.
            w, wi = _tile(tensors, start, down, across, WEIGHTS, WORK, WORK, PHASED[OUT])
        for step in range(first, tl.minimum(first + shares[0], k[0]), DEPTH):
            terms = step + tl.arange(0, DEPTH)
            along = (terms < k[0], terms, k)
            if RUN > 1:
                x = _outer(
                    _tile(tensors, start, slow, along, USES[A], WORK, WORK, PHASED[A]),
                    _tile(tensors, start, fast, along, USES[3], WORK, WORK, PHASED[A]),
                    DTYPE,
                    PHASED[A],
                )
            else:
                x = _tile(tensors, start, down, along, USES[A], WORK, DTYPE, PHASED[A])
            y = _tile(tensors, start, along, across, USES[B], WORK, DTYPE, PHASED[B])
            real, imaginary = plus_product(x, y, real, imaginary, PHASED, PRECISION)
        real, imaginary = real.to(WORK), imaginary.to(WORK)
        if len(WEIGHTS) > 0:
            real, imaginary = multiply(real, imaginary, w, wi, PHASED[OUT])
        total += _summed(real, across[0], SIDE)
        totali += _summed(imaginary, across[0], SIDE)
    total, totali = scaled(total, totali, alpha, PHASED[OUT])
    kept = column * COLUMNS + tl.arange(0, COLUMNS)
    at, mask = _addresses(tensors, start, down, (kept < n[0], kept, n), USES[OUT][0])
    store(at + share * shares[1], mask, total, totali, USES[OUT][0][1], USES[OUT][0][3][0])


@triton.jit
def _summed(tile: tl.tensor, wanted: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    if SIDE > 1:
        # A spare column is NaN if its row has an infinity.
        tile = tl.where(wanted[None, :], tile, 0)
        tile = tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // SIDE, SIDE)), 2)
    return tile
