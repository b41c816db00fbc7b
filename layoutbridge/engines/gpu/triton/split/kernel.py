"""A float32 GEMM from float16 pieces: three tensor-core products for each step along k."""

from math import prod

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.call import Indexing, Integer, KernelCall, scale_arguments
from layoutbridge.engines.gpu.triton.elements import digits, gather, kind_of, offsets, program
from layoutbridge.engines.gpu.triton.products import banded, finish_tile, ways_of
from layoutbridge.engines.gpu.triton.split.pieces import (
    LEAST_EXPONENT,
    TOP_EXPONENT,
    TRAILING_SCALE,
    power_of_two,
)
from layoutbridge.engines.gpu.triton.split.plan import K_MULTIPLE, SplitProduct

_PLAIN_DEPTH, _PLAIN_RUN = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def split_product(
    tensors: tl.tuple,
    prepared: tl.tuple,
    scales: tl.tuple,
    KINDS: tl.tuple,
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
        a, b = tensors[0] + offsets(matrix, batch, 0), tensors[1] + offsets(matrix, batch, 1)
        a_rows, b_columns = offsets(rows, m, 0), offsets(columns, n, 1)
        # Sums of short runs are more accurate than one long sum, as SGEMM's often are.
        for run in range(0, k[0], _PLAIN_RUN):
            plain = tl.zeros((ROWS, COLUMNS), tl.float32)
            for start in range(run, tl.minimum(run + _PLAIN_RUN, k[0]), _PLAIN_DEPTH):
                terms = start + tl.arange(0, _PLAIN_DEPTH)
                a_steps, b_steps, present = offsets(terms, k, 0), offsets(terms, k, 1), terms < k[0]
                u, _ = gather(a, a_rows, in_rows, a_steps, present, KINDS[0], tl.float32, WAYS[0])
                v, _ = gather(
                    b, b_steps, present, b_columns, in_columns, KINDS[1], tl.float32, WAYS[1]
                )
                plain = tl.dot(u, v, plain, input_precision="ieee")
            total += plain
    at = offsets(matrix, batch, 2) + offsets(rows, m, 2)
    finish_tile(
        tensors, scales, KINDS, at, in_rows, offsets(columns, n, 2), in_columns, total, WAYS[2]
    )


def call_of(step: SplitProduct) -> KernelCall:
    p, tile = step.product, step.tile
    count, m, n, k = p.sizes
    depth = k + -k % K_MULTIPLE
    indexing = Indexing(p[:3], p.axes, [2 * count * max(m, n) * depth])
    tensors = step.buffers[: -len(step.prepared)]
    grid = banded(-(-m // tile.rows), -(-n // tile.columns))
    arguments = (
        tensors,
        step.prepared,
        (scale_arguments(p.alpha, p.work), scale_arguments(p.beta, p.work)),
        tuple(map(kind_of, tensors)),
        Integer(depth, indexing.wide, K_MULTIPLE),
        *map(indexing.group, (p.batch, p.m, p.n, p.k)),
        tuple(map(indexing.divisor, grid)),
        ways_of(step, indexing, p.m, (), (tile.rows, 1, tile.columns, _PLAIN_DEPTH.value)),
        tile.rows,
        tile.columns,
        tile.depth,
        indexing.wide,
    )
    programs = count * prod(grid)
    return KernelCall(split_product, arguments, programs, tile.warps, tile.stages, aligned=1)
