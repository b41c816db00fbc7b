"""A tiled GEMM that computes the tiles of a lower triangle, and writes each on both sides."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import digits, offsets, program
from layoutbridge.engines.gpu.triton.results import OUT, A, B, finish_tile, place
from layoutbridge.engines.gpu.triton.tiled.kernel import share_of, tile_product


@triton.jit
def triangle(
    tensors: tl.tuple,
    factors: tl.tuple,
    KINDS: tl.tuple,
    STEPS: tl.tuple,
    shares: tl.tuple,
    groups: tl.tuple,
    grid: tl.tuple,
    HOW: tl.tuple,
    HERMITIAN: tl.constexpr,
    SIDE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Each line of the grid has the tiles of a short row of the triangle, then of a long one."""
    batch, m, n, k = groups[0], groups[1], groups[2], groups[3]
    column, line, matrix, share = digits(program(WIDE), grid)
    is_long = column > line
    row = tl.where(is_long, grid[0][0] - 2 - line, line)
    if is_long & (row == line):
        return
    column, lanes = tl.where(is_long, column - line - 1, column), tl.arange(0, SIDE)
    rows, columns = row * SIDE + lanes, column * SIDE + lanes
    in_rows, in_columns = rows < m[0], columns < m[0]
    a, b = tensors[A] + offsets(matrix, batch, A), tensors[B] + offsets(matrix, batch, B)
    down, across = (a, offsets(rows, m, A), in_rows), (b, offsets(columns, n, B), in_columns)
    real, imaginary = tile_product(down, across, k, share_of(k, share, shares[0]), HOW)
    image, imagei = tl.trans(real), tl.trans(imaginary)
    if HERMITIAN:
        imagei = -imagei
    if row == column:
        below = lanes[:, None] >= lanes[None, :]
        real, imaginary = tl.where(below, real, image), tl.where(below, imaginary, imagei)
        if HERMITIAN:
            imaginary = tl.where(lanes[:, None] == lanes[None, :], 0, imaginary)
    else:
        finish_tile(
            tensors, factors, KINDS, STEPS, share * shares[1], place(matrix, batch),
            place(columns, m), in_columns, place(rows, n), in_rows, image, imagei, HOW[5][OUT],
            HOW[1][OUT],
        )  # fmt: skip
    finish_tile(
        tensors, factors, KINDS, STEPS, share * shares[1], place(matrix, batch), place(rows, m),
        in_rows, place(columns, n), in_columns, real, imaginary, HOW[5][OUT], HOW[1][OUT],
    )  # fmt: skip
