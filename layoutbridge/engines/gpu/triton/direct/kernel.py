"""Products that reuse little: each result is summed by its own few threads, in any type."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import divide, gather, multiply, offsets, program
from layoutbridge.engines.gpu.triton.results import (
    A,
    B,
    expanded,
    finish,
    place,
)


@triton.jit
def direct(
    tensors: tl.tuple,
    factors: tl.tuple,
    KINDS: tl.tuple,
    STEPS: tl.tuple,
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
    lines_of_a, lines_of_b = offsets(results, kept, A), offsets(results, kept, B)
    real = tl.zeros((RESULTS, DEPTH), WORK)
    imaginary = real
    start = share * shares[0]
    for first in range(start, tl.minimum(start + shares[0], k[0]), DEPTH):
        terms = first + tl.arange(0, DEPTH)
        present = terms < k[0]
        x, xi = gather(
            tensors[A], lines_of_a, wanted, offsets(terms, k, A), present, KINDS[A], WORK, WAYS[A]
        )
        if not SUMMING:
            y, yi = gather(
                tensors[B],
                lines_of_b,
                wanted,
                offsets(terms, k, B),
                present,
                KINDS[B],
                WORK,
                WAYS[B],
            )
            x, xi = multiply(x, xi, y, yi, IS_COMPLEX)
        real += x
        if IS_COMPLEX:
            imaginary += xi
    real, imaginary = tl.sum(real, 1)[None, :], tl.sum(imaginary, 1)[None, :]
    origin = place(tl.zeros_like(tile), kept)
    finish(
        tensors, factors, KINDS, STEPS, share * shares[1], origin, expanded(expanded(origin, 0), 0),
        True, expanded(place(results, kept), 0), wanted[None, :], real, imaginary, IS_COMPLEX,
        (True, 1),
    )  # fmt: skip
