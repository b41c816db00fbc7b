"""Products that reuse little: each result is summed by its own few threads, in any type."""

import triton
import triton.language as tl

from layoutbridge.kernels.gpu.call import KernelCall, triton_type
from layoutbridge.kernels.gpu.elements import load, multiply, offsets, program
from layoutbridge.kernels.gpu.products import finish, leading_arguments
from layoutbridge.planning.direct import Direct
from layoutbridge.planning.steps import volume


@triton.jit
def direct(
    tensors: tl.tuple,
    scales: tl.tuple,
    KINDS: tl.tuple,
    shares: tl.tuple,
    kept: tl.tuple,
    k: tl.tuple,
    WORK: tl.constexpr,
    IS_COMPLEX: tl.constexpr,
    SUMMING: tl.constexpr,
    RESULTS: tl.constexpr,
    DEPTH: tl.constexpr,
    K_AXIS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    tile = program(WIDE)
    tiles = (kept[0] + RESULTS - 1) // RESULTS
    share = tile // tiles
    results = tile % tiles * RESULTS + tl.arange(0, RESULTS)
    wanted = results < kept[0]
    # Threads run along the last axis, which is k if K_AXIS is 1.
    a = tensors[0] + tl.expand_dims(offsets(results, kept, 0), K_AXIS)
    b = tensors[1] + tl.expand_dims(offsets(results, kept, 1), K_AXIS)
    real = tl.zeros((RESULTS, DEPTH) if K_AXIS else (DEPTH, RESULTS), WORK)
    imaginary = real
    start = share * shares[0]
    for first in range(start, tl.minimum(start + shares[0], k[0]), DEPTH):
        terms = first + tl.arange(0, DEPTH)
        mask = tl.expand_dims(wanted, K_AXIS)
        if DEPTH > 1:
            mask &= tl.expand_dims(terms < k[0], 1 - K_AXIS)
        x, xi = load(a + tl.expand_dims(offsets(terms, k, 0), 1 - K_AXIS), mask, KINDS[0], WORK)
        if not SUMMING:
            y, yi = load(b + tl.expand_dims(offsets(terms, k, 1), 1 - K_AXIS), mask, KINDS[1], WORK)
            x, xi = multiply(x, xi, y, yi, IS_COMPLEX)
        real += x
        if IS_COMPLEX:
            imaginary += xi
    real, imaginary = tl.sum(real, K_AXIS), tl.sum(imaginary, K_AXIS)
    at = share * shares[1] + offsets(results, kept, 2)
    finish(tensors, scales, KINDS, at, wanted, real, imaginary, IS_COMPLEX)


def call_of(step: Direct) -> KernelCall:
    p, lanes = step.product, step.lanes
    indexing, leading = leading_arguments(step, step.shares)
    arguments = (
        *leading,
        indexing.group(step.kept),
        indexing.group(p.k),
        triton_type(p.work),
        p.work.kind == "c",
        step.summing,
        lanes.results,
        lanes.depth,
        int(lanes.along_k),
        indexing.wide,
    )
    programs = -(-volume(step.kept) // lanes.results) * step.shares.number
    return KernelCall(direct, arguments, programs, lanes.warps)
