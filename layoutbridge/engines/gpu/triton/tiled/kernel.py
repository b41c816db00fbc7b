"""A tiled GEMM that gathers its operands from, and scatters its result to, any strides."""

from math import prod

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.call import KernelCall, triton_type
from layoutbridge.engines.gpu.triton.elements import digits, divide, gather, offsets, program
from layoutbridge.engines.gpu.triton.products import banded, finish_tile, leading_arguments, ways_of
from layoutbridge.engines.gpu.triton.tiled.plan import Tiled
from layoutbridge.planning.step import volume


@triton.jit
def tiled(
    tensors: tl.tuple,
    scales: tl.tuple,
    KINDS: tl.tuple,
    shares: tl.tuple,
    batch: tl.tuple,
    m: tl.tuple,
    run: tl.tuple,
    n: tl.tuple,
    k: tl.tuple,
    grid: tl.tuple,
    DTYPE: tl.constexpr,
    SUM: tl.constexpr,
    WORK: tl.constexpr,
    PRECISION: tl.constexpr,
    WAYS: tl.tuple,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A tile has ``ROWS`` indices of ``m`` for each of ``RUN`` indices of ``run``."""
    row, column, band, matrix, share = digits(program(WIDE), grid[:4])
    top, side = band * grid[0][0] + row, 0
    if RUN > 1:
        top, side = divide(top, grid[4])
    top, side = top * ROWS, side * RUN
    if top >= m[0]:
        return
    lanes = tl.arange(0, RUN * ROWS)
    rows, sides = top + lanes % ROWS, side + lanes // ROWS
    columns = column * COLUMNS + tl.arange(0, COLUMNS)
    in_rows, in_columns = (rows < m[0]) & (sides < run[0]), columns < n[0]
    a, b = tensors[0] + offsets(matrix, batch, 0), tensors[1] + offsets(matrix, batch, 1)
    a_rows, b_columns = offsets(rows, m, 0) + offsets(sides, run, 0), offsets(columns, n, 1)
    total = tl.zeros((RUN * ROWS, COLUMNS), SUM)
    start = share * shares[0]
    for first in range(start, tl.minimum(start + shares[0], k[0]), DEPTH):
        terms = first + tl.arange(0, DEPTH)
        present = terms < k[0]
        x, _ = gather(a, a_rows, in_rows, offsets(terms, k, 0), present, KINDS[0], DTYPE, WAYS[0])
        y, _ = gather(
            b, offsets(terms, k, 1), present, b_columns, in_columns, KINDS[1], DTYPE, WAYS[1]
        )
        if DEPTH == 1:
            total += x * y
        else:
            total = tl.dot(x, y, total, input_precision=PRECISION, out_dtype=SUM)
    total = total.to(WORK)
    if RUN > 1:
        total = tl.reshape(
            tl.permute(tl.reshape(total, (RUN, ROWS, COLUMNS)), (1, 0, 2)), total.shape
        )
        rows, sides = top + lanes // RUN, side + lanes % RUN
        in_rows = (rows < m[0]) & (sides < run[0])
    at = (
        share * shares[1] + offsets(matrix, batch, 2) + offsets(rows, m, 2) + offsets(sides, run, 2)
    )
    across = offsets(columns, n, 2)
    finish_tile(tensors, scales, KINDS, at, in_rows, across, in_columns, total, WAYS[2])


def call_of(step: Tiled) -> KernelCall:
    p, tile = step.product, step.tile
    indexing, leading = leading_arguments(step, step.shares)
    cut = len(p.m) - step.following_out
    m, run = p.m[:cut], p.m[cut:]
    side = min(tile.run, tile.rows // 4) if run else 1
    rows = tile.rows // side
    runs = -(-volume(run) // side)
    grid = (*banded(-(-volume(m) // rows) * runs, -(-volume(p.n) // tile.columns)), volume(p.batch))
    arguments = (
        *leading,
        *map(indexing.group, (p.batch, m, run, p.n, p.k)),
        tuple(map(indexing.divisor, (*grid, runs))),
        triton_type(tile.dtype),
        triton_type(max(tile.dtype, p.work, key=lambda dtype: dtype.itemsize)),
        triton_type(p.work),
        "tf32" if p.precision == "tf32" and tile.dtype == "float32" else "ieee",
        ways_of(step, indexing, m, run, (rows, side, tile.columns, tile.depth)),
        rows,
        side,
        tile.columns,
        tile.depth,
        indexing.wide,
    )
    return KernelCall(tiled, arguments, step.shares.number * prod(grid), tile.warps, tile.stages)
