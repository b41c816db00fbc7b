"""A tiled GEMM that gathers its operands from, and scatters its result to, any strides."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import (
    digits,
    divide,
    gather,
    offsets,
    plus_product,
    program,
)
from layoutbridge.engines.gpu.triton.results import OUT, A, B, finish_tile, place, plus


@triton.jit
def tile_product(a: tl.tuple, b: tl.tuple, k: tl.tuple, run: tl.tuple, HOW: tl.tuple) -> tl.tuple:
    """One tile's sum over a ``run`` of k, which is a start and an end.

    Each operand is an address, then the offsets and the mask of its lines. ``HOW`` is what
    ``Tile.how`` gives.
    """
    KINDS: tl.constexpr = HOW[0]
    WAYS: tl.constexpr = HOW[1]
    DTYPE: tl.constexpr = HOW[2]
    DEPTH: tl.constexpr = HOW[7]
    real = tl.zeros((a[1].shape[0], b[1].shape[0]), HOW[3])
    imaginary = real
    # A loop that is known to take one round keeps no earlier total in registers.
    for first in range(0 if HOW[6][3] else run[0], DEPTH if HOW[6][3] else run[1], DEPTH):
        terms = first + tl.arange(0, DEPTH)
        present = terms < k[0]
        x = gather(a[0], a[1], a[2], offsets(terms, k, A), present, KINDS[A], DTYPE, WAYS[A])
        y = gather(b[0], offsets(terms, k, B), present, b[1], b[2], KINDS[B], DTYPE, WAYS[B])
        real, imaginary = plus_product(x, y, real, imaginary, HOW[5], HOW[6])
    return real.to(HOW[4]), imaginary.to(HOW[4])


@triton.jit
def share_of(k: tl.tuple, share: tl.tensor, length: tl.tensor) -> tl.tuple:
    return share * length, tl.minimum(share * length + length, k[0])


@triton.jit
def _skewed_product(
    a: tl.tuple,
    b: tl.tuple,
    k: tl.tuple,
    run: tl.tuple,
    head: tl.tensor,
    HOW: tl.tuple,
    SKEW: tl.tuple,
) -> tl.tensor:
    """The rows of a have whole vectors from term ``head`` on. The first share takes their ends."""
    tail = head + (k[0] - head) // SKEW[0] * SKEW[0]
    middle = (head + run[0], tl.minimum(head + run[1], tail))
    total = tile_product(a, b, (tail, k[1], k[2], k[3]), middle, HOW)[0]
    if run[0] == 0:
        total += tile_product(a, b, (head, k[1], k[2], k[3]), (0, head), SKEW[2])[0]
        total += tile_product(a, b, k, (tail, k[0]), SKEW[2])[0]
    return total


@triton.jit
def _by_rows(tile: tl.tensor, RUN: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Put the lines that share an index of ``m`` next to one another."""
    parted = tl.reshape(tile, (RUN, ROWS, tile.shape[1]))
    return tl.reshape(tl.permute(parted, (1, 0, 2)), tile.shape)


@triton.jit
def tiled(
    tensors: tl.tuple,
    factors: tl.tuple,
    KINDS: tl.tuple,
    STEPS: tl.tuple,
    shares: tl.tuple,
    batch: tl.tuple,
    m: tl.tuple,
    run: tl.tuple,
    n: tl.tuple,
    k: tl.tuple,
    grid: tl.tuple,
    HOW: tl.tuple,
    SKEW: tl.tuple,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A tile has ``ROWS`` indices of ``m`` for each of ``RUN`` indices of ``run``.

    ``SKEW`` is how far apart they lie, whether that is for out, and how to load the ends of a.
    """
    near, row, column, band, far, share = digits(program(WIDE), grid[:5])
    matrix, top, side = far * grid[0][0] + near, band * grid[1][0] + row, 0
    if RUN > 1:
        top, side = divide(top, grid[5])
    APART: tl.constexpr = SKEW[0]
    top, side = top // APART * (APART * ROWS) + top % APART, side * RUN
    if top >= m[0]:
        return
    lanes = tl.arange(0, RUN * ROWS)
    rows, sides = top + lanes % ROWS * APART, side + lanes // ROWS
    columns = column * COLUMNS + tl.arange(0, COLUMNS)
    in_rows, in_columns = (rows < m[0]) & (sides < run[0]), columns < n[0]
    if SKEW[1]:
        columns -= (offsets(matrix, batch, OUT) + offsets(top, m, OUT)) & (APART - 1)
        in_columns = (columns >= 0) & (columns < n[0])
    a, b = tensors[A] + offsets(matrix, batch, A), tensors[B] + offsets(matrix, batch, B)
    a_rows, b_columns = offsets(rows, m, A) + offsets(sides, run, A), offsets(columns, n, B)
    x, y, terms = (a, a_rows, in_rows), (b, b_columns, in_columns), share_of(k, share, shares[0])
    if APART > 1 and not SKEW[1]:
        head = -(offsets(matrix, batch, A) + offsets(top, m, A)) & (APART - 1)
        real = _skewed_product(x, y, k, terms, head, HOW, SKEW)
        imaginary = real
    else:
        real, imaginary = tile_product(x, y, k, terms, HOW)
    if RUN > 1:
        real, imaginary = _by_rows(real, RUN, ROWS), _by_rows(imaginary, RUN, ROWS)
        rows, sides = top + lanes // RUN, side + lanes % RUN
        in_rows = (rows < m[0]) & (sides < run[0])
    down = plus(place(rows, m), place(sides, run))
    if SKEW[1]:  # noqa: SIM102
        if (column == 0) | (column * COLUMNS + COLUMNS > n[0]):
            # The vectors at a row's ends are partly its neighbours'.
            finish_tile(
                tensors, factors, KINDS, STEPS, share * shares[1], place(matrix, batch), down,
                in_rows, place(columns, n), in_columns, real, imaginary, False, (True, 1),
            )  # fmt: skip
            return
    finish_tile(
        tensors, factors, KINDS, STEPS, share * shares[1], place(matrix, batch), down, in_rows,
        place(columns, n), in_columns, real, imaginary, HOW[5][OUT], HOW[1][OUT],
    )  # fmt: skip
