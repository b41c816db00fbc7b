"""Products that reuse little: each result is summed by its own few threads, in any type."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.call import KernelCall, triton_type
from layoutbridge.engines.gpu.triton.direct.plan import Direct
from layoutbridge.engines.gpu.triton.elements import divide, gather, multiply, offsets, program
from layoutbridge.engines.gpu.triton.products import finish, leading_arguments
from layoutbridge.planning.step import volume


@triton.jit
def direct(
    tensors: tl.tuple,
    scales: tl.tuple,
    KINDS: tl.tuple,
    shares: tl.tuple,
    kept: tl.tuple,
    k: tl.tuple,
    tiles: tl.tuple,
    WORK: tl.constexpr,
    IS_COMPLEX: tl.constexpr,
    SUMMING: tl.constexpr,
    RESULTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WAYS: tl.tuple,
    WIDE: tl.constexpr,
) -> None:
    share, tile = divide(program(WIDE), tiles)
    results = tile * RESULTS + tl.arange(0, RESULTS)
    wanted = results < kept[0]
    lines_of_a, lines_of_b = offsets(results, kept, 0), offsets(results, kept, 1)
    real = tl.zeros((RESULTS, DEPTH), WORK)
    imaginary = real
    start = share * shares[0]
    for first in range(start, tl.minimum(start + shares[0], k[0]), DEPTH):
        terms = first + tl.arange(0, DEPTH)
        present = terms < k[0]
        x, xi = gather(
            tensors[0], lines_of_a, wanted, offsets(terms, k, 0), present, KINDS[0], WORK, WAYS[0]
        )
        if not SUMMING:
            y, yi = gather(
                tensors[1],
                lines_of_b,
                wanted,
                offsets(terms, k, 1),
                present,
                KINDS[1],
                WORK,
                WAYS[1],
            )
            x, xi = multiply(x, xi, y, yi, IS_COMPLEX)
        real += x
        if IS_COMPLEX:
            imaginary += xi
    real, imaginary = tl.sum(real, 1)[None, :], tl.sum(imaginary, 1)[None, :]
    at = offsets(results, kept, 2)[None, :]
    down = tl.full((1, 1), 0, at.dtype) + share * shares[1]
    finish(
        tensors,
        scales,
        KINDS,
        down,
        True,
        at,
        wanted[None, :],
        real,
        imaginary,
        IS_COMPLEX,
        (True, 1),
    )


def call_of(step: Direct) -> KernelCall:
    p, lanes = step.product, step.lanes
    indexing, leading = leading_arguments(step, step.shares)
    # With one thread for each result, vectors would differ between a and b and cost shuffles.
    run = (
        (p.k, lanes.depth)
        if lanes.along_k
        else (step.kept, lanes.results if lanes.depth > 1 else 1)
    )
    tiles = -(-volume(step.kept) // lanes.results)
    arguments = (
        *leading,
        indexing.group(step.kept),
        indexing.group(p.k),
        indexing.divisor(tiles),
        triton_type(p.work),
        p.work.kind == "c",
        step.summing,
        lanes.results,
        lanes.depth,
        tuple((lanes.along_k, indexing.vector(i, *run)) for i in (0, 1)),
        indexing.wide,
    )
    return KernelCall(direct, arguments, tiles * step.shares.number, lanes.warps)
