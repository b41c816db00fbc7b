"""A float32 GEMM from float16 pieces: three tensor-core products for each step along k."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import digits, gather, offsets, program
from layoutbridge.engines.gpu.triton.results import OUT, A, B, finish_tile, place
from layoutbridge.engines.gpu.triton.split.pieces import (
    LEAST_EXPONENT,
    TOP_EXPONENT,
    TRAILING_SCALE,
    power_of_two,
)
from layoutbridge.engines.gpu.triton.split.plan import PLAIN_DEPTH

_PLAIN_DEPTH, _PLAIN_RUN = tl.constexpr(PLAIN_DEPTH), tl.constexpr(64)


@triton.jit
def split_product(
    tensors: tl.tuple,
    prepared: tl.tuple,
    factors: tl.tuple,
    KINDS: tl.tuple,
    STEPS: tl.tuple,
    depth: tl.tensor,
    batch: tl.tuple,
    m: tl.tuple,
    n: tl.tuple,
    k: tl.tuple,
    grid: tl.tuple,
    WAYS: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row, column, band, matrix = digits(program(WIDE), grid)
    row += band * grid[0][0]
    if row * ROWS >= m[0]:
        return
    rows, columns = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)
    in_rows, in_columns = rows < m[0], columns < n[0]
    # Lines past the edge repeat the last one, so the loop needs no mask.
    a_lines = matrix * m[0] + tl.minimum(rows, m[0] - 1)
    b_lines = matrix * n[0] + tl.minimum(columns, n[0] - 1)
    marks = tl.max(tl.load(prepared[0] + batch[0] * m[0] + a_lines), 0)
    marks |= tl.max(tl.load(prepared[2] + batch[0] * n[0] + b_lines), 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if marks == 0:
        steps = tl.arange(0, DEPTH)
        xs = prepared[1] + (a_lines * (2 * depth))[:, None] + steps[None, :]
        ys = prepared[3] + (b_lines * (2 * depth))[None, :] + steps[:, None]
        for first in range(0, depth, DEPTH):
            x, y = tl.load(xs + first), tl.load(ys + first)
            part = tl.dot(x, tl.load(ys + (depth + first)))
            part = tl.dot(tl.load(xs + (depth + first)), y, part)
            # Tensor cores truncate as they add, so the long sum is kept outside them.
            total += tl.dot(x, y, part * (1 / TRAILING_SCALE))
        a_exponent = tl.maximum(tl.load(prepared[0] + a_lines) >> 23, LEAST_EXPONENT)
        b_exponent = tl.maximum(tl.load(prepared[2] + b_lines) >> 23, LEAST_EXPONENT)
        exponent = a_exponent[:, None] + b_exponent[None, :] - 2 * TOP_EXPONENT
        # One factor alone could leave float32's range where the result does not.
        total = total * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))
    else:
        a, b = tensors[A] + offsets(matrix, batch, A), tensors[B] + offsets(matrix, batch, B)
        a_rows, b_columns = offsets(rows, m, A), offsets(columns, n, B)
        # Sums of short runs are more accurate than one long sum, as SGEMM's often are.
        for run in range(0, k[0], _PLAIN_RUN):
            plain = tl.zeros((ROWS, COLUMNS), tl.float32)
            for start in range(run, tl.minimum(run + _PLAIN_RUN, k[0]), _PLAIN_DEPTH):
                terms = start + tl.arange(0, _PLAIN_DEPTH)
                a_steps, b_steps, present = offsets(terms, k, A), offsets(terms, k, B), terms < k[0]
                u, _ = gather(a, a_rows, in_rows, a_steps, present, KINDS[A], tl.float32, WAYS[A])
                v, _ = gather(
                    b, b_steps, present, b_columns, in_columns, KINDS[B], tl.float32, WAYS[B]
                )
                plain = tl.dot(u, v, plain, input_precision="ieee")
            total += plain
    finish_tile(
        tensors, factors, KINDS, STEPS, 0, place(matrix, batch), place(rows, m), in_rows,
        place(columns, n), in_columns, total, total, False, WAYS[OUT],
    )  # fmt: skip
