"""Products with a short k: each thread holds lines of ``a`` and sweeps the lines of ``b``."""

import triton
import triton.language as tl

from layoutbridge.kernels.gpu.call import KernelCall, triton_type
from layoutbridge.kernels.gpu.elements import load, offsets, program, vectors
from layoutbridge.kernels.gpu.products import finish, leading_arguments
from layoutbridge.planning.direct import Shares
from layoutbridge.planning.held import Held, certain_depth
from layoutbridge.planning.steps import volume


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
def line_of(
    b: tl.tensor,
    matrices: tl.tensor,
    k: tl.tuple,
    KIND: tl.constexpr,
    WORK: tl.constexpr,
    VECTOR: tl.constexpr,
    CERTAIN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """One line of ``b`` for each thread, term by term, with zeros past the end of k."""
    steps, line = (tl.arange(0, VECTOR) * k[3][0])[None, :], ()
    for i in tl.static_range(0, DEPTH, VECTOR):
        present = tl.full((1, VECTOR), True, tl.int1) & (i < CERTAIN or i < k[0])
        at, mask = vectors(b + i * k[3][0], matrices, True, steps, present, VECTOR)
        terms = columns_of(load(at, mask, KIND, WORK)[0])
        for j in tl.static_range(VECTOR):
            term = terms[j]
            if j > 0 and i + j >= CERTAIN:
                term = tl.where(i + j < k[0], term, 0)
            line += (term,)  # type: ignore[assignment]
    return line


@triton.jit
def held(
    tensors: tl.tuple,
    scales: tl.tuple,
    KINDS: tl.tuple,
    shares: tl.tuple,
    lanes: tl.tuple,
    n: tl.tuple,
    k: tl.tuple,
    WORK: tl.constexpr,
    VECTOR: tl.constexpr,
    LINES: tl.constexpr,
    THREADS: tl.constexpr,
    CERTAIN: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """k lies from ``CERTAIN`` to ``DEPTH``. A program sweeps ``shares[0]`` lines of ``b``.

    A thread's ``LINES`` lines must share their ``b``, so with a batch there is only one.
    """
    tile = program(WIDE)
    sweeps = (n[0] + shares[0] - 1) // shares[0]
    leading = tile // sweeps * (LINES * THREADS) + tl.arange(0, THREADS)
    index = leading[None, :] + (tl.arange(0, LINES) * THREADS)[:, None]
    wanted = index < lanes[0]
    rows, line = offsets(index, lanes, 0), ()
    for i in tl.static_range(DEPTH):
        at, mask = vectors(tensors[0], i * k[2][0], i < CERTAIN or i < k[0], rows, wanted, 1)
        line += (load(at, mask, KINDS[0], WORK)[0],)  # type: ignore[assignment]
    # Lanes past the edge repeat the last one, so that the loads of b need no mask.
    matrices = offsets(tl.minimum(leading, lanes[0] - 1), lanes, 1)[:, None]
    results, first = offsets(index, lanes, 2), tile % sweeps * shares[0]
    count = tl.minimum(shares[0], n[0] - first)
    b = tensors[1] + offsets(first, n, 1)
    coming = line_of(b, matrices, k, KINDS[1], WORK, VECTOR, CERTAIN, DEPTH)
    for step in range(count):
        terms = coming
        # The next line is fetched while this one is multiplied.
        b = tensors[1] + offsets(first + tl.minimum(step + 1, count - 1), n, 1)
        coming = line_of(b, matrices, k, KINDS[1], WORK, VECTOR, CERTAIN, DEPTH)
        total = tl.zeros((LINES, THREADS), WORK)
        for i in tl.static_range(DEPTH):
            total += line[i] * terms[i][None, :]
        down = offsets(first + step, n, 2)
        finish(tensors, scales, KINDS, down, True, results, wanted, total, total, False, 1)


def call_of(step: Held) -> KernelCall:
    p, grip = step.product, step.grip
    indexing, leading = leading_arguments(step, Shares(1, grip.sweep))
    arguments = (
        *leading,
        *map(indexing.group, (step.lanes, p.n, p.k)),
        triton_type(p.work),
        indexing.vector(1, p.k, 4),
        grip.lines,
        32 * grip.warps,
        certain_depth(step),
        step.depth,
        indexing.wide,
    )
    programs = -(-volume(step.lanes) // grip.lanes) * -(-volume(p.n) // grip.sweep)
    return KernelCall(held, arguments, programs, grip.warps)
