"""Products with a short k: each thread holds one line of ``a`` and sweeps the lines of ``b``."""

import triton
import triton.language as tl

from layoutbridge.kernels.gpu.call import KernelCall, triton_type
from layoutbridge.kernels.gpu.elements import load, offsets, program
from layoutbridge.kernels.gpu.products import finish, leading_arguments
from layoutbridge.planning.direct import Shares
from layoutbridge.planning.held import Held, certain_depth
from layoutbridge.planning.steps import volume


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
    BATCHED: tl.constexpr,
    LANES: tl.constexpr,
    CERTAIN: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """k lies from ``CERTAIN`` to ``DEPTH``. A program sweeps ``shares[0]`` of n."""
    tile = program(WIDE)
    sweeps = (n[0] + shares[0] - 1) // shares[0]
    index = (tile // sweeps * LANES + tl.arange(0, LANES))[None, :]
    wanted = index < lanes[0]
    # Lanes past the edge repeat the last one, so that loads need no mask.
    clamped = tl.minimum(index, lanes[0] - 1)
    a, b = tensors[0] + offsets(clamped, lanes, 0), tensors[1]
    if BATCHED:
        b += offsets(clamped, lanes, 1)
    line = (load(a, True, KINDS[0], WORK)[0],)
    for i in tl.static_range(1, DEPTH):
        line += (load(a + i * k[2][0], i < CERTAIN or i < k[0], KINDS[0], WORK)[0],)  # type: ignore[assignment]
    starts, first = offsets(index, lanes, 2), tile % sweeps * shares[0]
    for step in range(tl.minimum(shares[0], n[0] - first)):
        j = first + step
        column = b + offsets(j, n, 1)
        total = line[0] * load(column, True, KINDS[1], WORK)[0]
        for i in tl.static_range(1, DEPTH):
            total += (
                line[i] * load(column + i * k[3][0], i < CERTAIN or i < k[0], KINDS[1], WORK)[0]
            )
        down = tl.full((1, 1), 0, starts.dtype) + offsets(j, n, 2)
        finish(tensors, scales, KINDS, down, True, starts, wanted, total, total, False, 1)


def call_of(step: Held) -> KernelCall:
    p = step.product
    indexing, leading = leading_arguments(step, Shares(1, step.sweep))
    arguments = (
        *leading,
        indexing.group(step.lanes),
        indexing.group(p.n),
        indexing.group(p.k),
        triton_type(p.work),
        bool(p.batch),
        step.width,
        certain_depth(step),
        step.depth,
        indexing.wide,
    )
    programs = -(-volume(step.lanes) // step.width) * -(-volume(p.n) // step.sweep)
    return KernelCall(held, arguments, programs, step.warps)
