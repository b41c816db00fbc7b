"""Batches of tiny matrices: each thread holds a line of ``a`` and sweeps the lines of ``b``."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.call import KernelCall, triton_type
from layoutbridge.engines.gpu.triton.direct.plan import Shares
from layoutbridge.engines.gpu.triton.elements import load, offsets, program, vectors
from layoutbridge.engines.gpu.triton.products import finish, leading_arguments
from layoutbridge.engines.gpu.triton.tiny_batch.plan import THREADS, TinyBatch, certain_depth
from layoutbridge.planning.step import volume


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
    scales: tl.tuple,
    KINDS: tl.tuple,
    shares: tl.tuple,
    lanes: tl.tuple,
    n: tl.tuple,
    k: tl.tuple,
    WORK: tl.constexpr,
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
    rows, line = offsets(index, lanes, 0), ()
    for i in tl.static_range(DEPTH):
        at = tensors[0] + i * k[2][0] + rows
        exists = tl.full((THREADS,), i, tl.int32) < (DEPTH if i < CERTAIN else k[0])
        line += (load(at, exists, KINDS[0], WORK)[0],)  # type: ignore[assignment]
    matrices, results = offsets(index, lanes, 1)[:, None], offsets(index, lanes, 2)[None, :]
    steps = (tl.arange(0, VECTOR) * k[3][0])[None, :]
    for step in range(n[0]):
        column = tl.zeros((), index.dtype) + step
        b = tensors[1] + offsets(column, n, 1)
        total = tl.zeros((THREADS,), WORK)
        for i in tl.static_range(0, DEPTH, VECTOR):
            present = tl.full((1, VECTOR), i, tl.int32) < (DEPTH if i < CERTAIN else k[0])
            where, mask = vectors(b + i * k[3][0], matrices, True, steps, present, (True, VECTOR))
            terms = columns_of(load(where, mask, KINDS[1], WORK)[0])
            for j in tl.static_range(VECTOR):
                total += line[i + j] * terms[j]
        sums, down = total[None, :], offsets(column, n, 2)
        finish(tensors, scales, KINDS, down, True, results, wanted, sums, sums, False, (True, 1))


def call_of(step: TinyBatch) -> KernelCall:
    p = step.product
    indexing, leading = leading_arguments(step, Shares(1, volume(p.k)))
    arguments = (
        *leading,
        *map(indexing.group, (step.lanes, p.n, p.k)),
        triton_type(p.work),
        indexing.vector(1, p.k, 4),
        THREADS,
        certain_depth(step),
        step.depth,
        indexing.wide,
    )
    return KernelCall(tiny_batch, arguments, -(-volume(step.lanes) // THREADS), THREADS // 32)
