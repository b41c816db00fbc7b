"""Short sums into a large result: each program keeps some columns of ``b`` and sweeps ``a``."""

from math import prod

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.call import Integer, KernelCall, triton_type
from layoutbridge.engines.gpu.triton.direct.plan import Shares
from layoutbridge.engines.gpu.triton.elements import digits, gather, offsets, program
from layoutbridge.engines.gpu.triton.products import finish_tile, leading_arguments, ways_of
from layoutbridge.engines.gpu.triton.short_k.plan import ShortK


@triton.jit
def short_k(
    tensors: tl.tuple,
    scales: tl.tuple,
    KINDS: tl.tuple,
    shares: tl.tuple,
    batch: tl.tuple,
    m: tl.tuple,
    n: tl.tuple,
    k: tl.tuple,
    grid: tl.tuple,
    length: tl.tensor,
    WORK: tl.constexpr,
    WAYS: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """A program writes ``length`` rows of its columns. k is at most ``CHUNKS * DEPTH``."""
    column, sweep, matrix = digits(program(WIDE), grid)
    columns = column * COLUMNS + tl.arange(0, COLUMNS)
    in_columns = columns < n[0]
    a, b = tensors[0] + offsets(matrix, batch, 0), tensors[1] + offsets(matrix, batch, 1)
    b_columns, across = offsets(columns, n, 1), offsets(matrix, batch, 2) + offsets(columns, n, 2)
    kept = ()
    for i in tl.static_range(CHUNKS):
        terms = i * DEPTH + tl.arange(0, DEPTH).to(column.dtype)
        steps, present = offsets(terms, k, 1), terms < k[0]
        y, _ = gather(b, steps, present, b_columns, in_columns, KINDS[1], tl.float64, WAYS[1])
        kept += (y,)  # type: ignore[assignment]
    for top in range(sweep * length, tl.minimum((sweep + 1) * length, m[0]), ROWS):
        rows = top + tl.arange(0, ROWS)
        a_rows, in_rows = offsets(rows, m, 0), rows < m[0]
        total = tl.zeros((ROWS, COLUMNS), tl.float64)
        for i in tl.static_range(CHUNKS):
            terms = i * DEPTH + tl.arange(0, DEPTH).to(column.dtype)
            steps, present = offsets(terms, k, 0), terms < k[0]
            x = gather(a, a_rows, in_rows, steps, present, KINDS[0], tl.float64, WAYS[0])[0]
            total = tl.dot(x, kept[i], total, input_precision="ieee", out_dtype=tl.float64)
        at, sums = offsets(rows, m, 2), total.to(WORK)
        finish_tile(tensors, scales, KINDS, at, in_rows, across, in_columns, sums, WAYS[2])


def call_of(step: ShortK) -> KernelCall:
    p, tile = step.product, step.tile
    count, m, n, k = p.sizes
    indexing, leading = leading_arguments(step, Shares(1, k))
    grid = -(-n // tile.columns), -(-m // step.length)
    arguments = (
        *leading,
        *map(indexing.group, (p.batch, p.m, p.n, p.k)),
        tuple(map(indexing.divisor, grid)),
        Integer(step.length, indexing.wide),
        triton_type(p.work),
        ways_of(step, indexing, p.m, (), (tile.rows, 1, tile.columns, tile.depth)),
        tile.rows,
        tile.columns,
        tile.depth,
        -(-k // tile.depth),
        indexing.wide,
    )
    return KernelCall(short_k, arguments, count * prod(grid), tile.warps, tile.stages)
