"""A tiled GEMM that gathers its operands from, and scatters its result to, any strides."""

import triton
import triton.language as tl

from layoutbridge.kernels.gpu.call import KernelCall, triton_type
from layoutbridge.kernels.gpu.elements import gather, offsets, program
from layoutbridge.kernels.gpu.products import finish_tile, leading_arguments, ways_of
from layoutbridge.planning.steps import volume
from layoutbridge.planning.tiled import Tiled

_BAND = tl.constexpr(8)


@triton.jit
def locate(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """A program's matrix, row and column. Bands of rows keep both operands in the cache."""
    within = tile % (down * across)
    top = within // (_BAND * across) * _BAND
    height = tl.minimum(down - top, _BAND)
    within = within % (_BAND * across)
    return tile // (down * across), top + within % height, within // height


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
    runs = (run[0] + RUN - 1) // RUN
    down = (m[0] + ROWS - 1) // ROWS * runs
    matrix, row, column = locate(program(WIDE), down, (n[0] + COLUMNS - 1) // COLUMNS)
    share, matrix = matrix // batch[0], matrix % batch[0]
    top, side = row // runs * ROWS, row % runs * RUN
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
    arguments = (
        *leading,
        *map(indexing.group, (p.batch, m, run, p.n, p.k)),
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
    down = -(-volume(m) // rows) * -(-volume(run) // side)
    programs = step.shares.number * volume(p.batch) * down * -(-volume(p.n) // tile.columns)
    return KernelCall(tiled, arguments, programs, tile.warps, tile.stages)
