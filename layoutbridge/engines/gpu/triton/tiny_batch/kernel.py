"""Batches of tiny matrices: each thread holds a line of ``a`` and sweeps the lines of ``b``."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import load, multiply, offsets, program, vectors
from layoutbridge.engines.gpu.triton.results import (
    A,
    B,
    expanded,
    finish,
    place,
)


@triton.jit
def columns_of(block: tl.tensor) -> tl.tuple:
    """The one, two or four columns of a block whose rows each belong to one thread."""
    THREADS: tl.constexpr = block.shape[0]
    if block.shape[1] == 4:
        even, odd = tl.split(tl.reshape(block, (THREADS, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        columns = (first, second, third, fourth)
    elif block.shape[1] == 2:
        first, second = tl.split(block)
        columns = (first, second)  # type: ignore[assignment]
    else:
        columns = (tl.reshape(block, (THREADS,)),)  # type: ignore[assignment]
    return columns


@triton.jit
def tiny_batch(
    tensors: tl.tuple,
    factors: tl.tuple,
    KINDS: tl.tuple,
    STEPS: tl.tuple,
    lanes: tl.tuple,
    n: tl.tuple,
    k: tl.tuple,
    WORK: tl.constexpr,
    IS_COMPLEX: tl.constexpr,
    VECTOR: tl.constexpr,
    THREADS: tl.constexpr,
    CERTAIN: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """k lies from ``CERTAIN`` to ``DEPTH``."""
    index = program(WIDE) * THREADS + tl.arange(0, THREADS)
    wanted = (index < lanes[0])[None, :]
    # Lanes past the edge repeat the last one, so that loads need no mask along them.
    index = tl.minimum(index, lanes[0] - 1)
    rows, line = offsets(index, lanes, A), ()
    for i in tl.static_range(DEPTH):
        at = tensors[A] + i * k[2][0] + rows
        exists = tl.full((THREADS,), i, tl.int32) < (DEPTH if i < CERTAIN else k[0])
        line += (load(at, exists, KINDS[A], WORK),)  # type: ignore[assignment]
    matrices, results = offsets(index, lanes, B)[:, None], expanded(place(index, lanes), 0)
    top = place(tl.zeros((1, 1), index.dtype), n)
    steps = (tl.arange(0, VECTOR) * k[3][0])[None, :]
    for step in range(n[0]):
        column = tl.zeros((), index.dtype) + step
        b = tensors[B] + offsets(column, n, B)
        real = tl.zeros((THREADS,), WORK)
        imaginary = real
        for i in tl.static_range(0, DEPTH, VECTOR):
            present = tl.full((1, VECTOR), i, tl.int32) < (DEPTH if i < CERTAIN else k[0])
            where, mask = vectors(b + i * k[3][0], matrices, True, steps, present, (True, VECTOR))
            y, yi = load(where, mask, KINDS[B], WORK)
            ys, yis = columns_of(y), columns_of(yi)
            for j in tl.static_range(VECTOR):
                x, xi = multiply(line[i + j][0], line[i + j][1], ys[j], yis[j], IS_COMPLEX)
                real, imaginary = real + x, imaginary + xi
        finish(
            tensors, factors, KINDS, STEPS, 0, place(column, n), top, True, results, wanted,
            real[None, :], imaginary[None, :], IS_COMPLEX, (True, 1),
        )  # fmt: skip
