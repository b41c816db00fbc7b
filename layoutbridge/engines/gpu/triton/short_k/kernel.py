"""Short sums into a large result: each program keeps some columns of ``b`` and sweeps ``a``."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import digits, gather, offsets, plus_product, program
from layoutbridge.engines.gpu.triton.results import OUT, A, B, finish_tile, place


@triton.jit
def short_k(
    tensors: tl.tuple,
    factors: tl.tuple,
    KINDS: tl.tuple,
    STEPS: tl.tuple,
    batch: tl.tuple,
    m: tl.tuple,
    n: tl.tuple,
    k: tl.tuple,
    grid: tl.tuple,
    length: tl.tensor,
    WORK: tl.constexpr,
    PHASED: tl.tuple,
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
    a, b = tensors[A] + offsets(matrix, batch, A), tensors[B] + offsets(matrix, batch, B)
    b_columns, start, across = offsets(columns, n, B), place(matrix, batch), place(columns, n)
    kept = ()
    for i in tl.static_range(CHUNKS):
        terms = i * DEPTH + tl.arange(0, DEPTH).to(column.dtype)
        steps, present = offsets(terms, k, B), terms < k[0]
        y = gather(b, steps, present, b_columns, in_columns, KINDS[B], tl.float64, WAYS[B])
        kept += (y,)  # type: ignore[assignment]
    for top in range(sweep * length, tl.minimum((sweep + 1) * length, m[0]), ROWS):
        rows = top + tl.arange(0, ROWS)
        a_rows, in_rows = offsets(rows, m, A), rows < m[0]
        real = tl.zeros((ROWS, COLUMNS), tl.float64)
        imaginary = real
        for i in tl.static_range(CHUNKS):
            terms = i * DEPTH + tl.arange(0, DEPTH).to(column.dtype)
            steps, present = offsets(terms, k, A), terms < k[0]
            x = gather(a, a_rows, in_rows, steps, present, KINDS[A], tl.float64, WAYS[A])
            real, imaginary = plus_product(x, kept[i], real, imaginary, PHASED, ("ieee", 0, 0))
        finish_tile(
            tensors, factors, KINDS, STEPS, 0, start, place(rows, m), in_rows, across, in_columns,
            real.to(WORK), imaginary.to(WORK), PHASED[OUT], WAYS[OUT],
        )  # fmt: skip
