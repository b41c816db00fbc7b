"""Tiled elementwise work between any layouts: copies, casts, sums and Hadamard products."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import (
    activated,
    divide,
    gather,
    multiply,
    offsets,
    program,
    scaled,
    store,
    vectors,
)


@triton.jit
def round_up(count: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    return (count + MULTIPLE - 1) // MULTIPLE * MULTIPLE


@triton.jit
def combine(
    tensors: tl.tuple,
    scales: tl.tuple,
    down: tl.tuple,
    across: tl.tuple,
    tiles_across: tl.tuple,
    KINDS: tl.tuple,
    WAYS: tl.tuple,
    WORK: tl.constexpr,
    IS_COMPLEX: tl.constexpr,
    OP: tl.constexpr,
    ACTIVATION: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row, column = divide(program(WIDE), tiles_across)
    rows, columns = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)
    for i in tl.static_range(len(scales)):
        # A padded buffer has room for whole vectors, so its edge is rounded up to one.
        in_rows = rows < (down[0] if WAYS[i][0] else round_up(down[0], WAYS[i][1]))
        in_columns = columns < (round_up(across[0], WAYS[i][1]) if WAYS[i][0] else across[0])
        y, x = offsets(rows, down, i), offsets(columns, across, i)
        v, vi = gather(tensors[i], y, in_rows, x, in_columns, KINDS[i], WORK, WAYS[i])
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
    OUT: tl.constexpr = len(scales)
    y, x = offsets(rows, down, OUT)[:, None], offsets(columns, across, OUT)[None, :]
    in_rows, in_columns = rows < down[0], columns < round_up(across[0], WAYS[OUT][1])
    at, mask = vectors(tensors[OUT], y, in_rows[:, None], x, in_columns[None, :], WAYS[OUT])
    store(at, mask, real, imaginary, KINDS[OUT])
