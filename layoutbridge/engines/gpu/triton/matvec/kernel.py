"""Each program multiplies vectors by some lines of their matrices."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import REAL, gather, scaled, store


@triton.jit
def matvec(
    tensors: tl.tuple,
    alpha: tl.tuple,
    extents: tl.tuple,
    of_vector: tl.tuple,
    of_matrix: tl.tuple,
    of_out: tl.tuple,
    WORK: tl.constexpr,
    WAYS: tl.tuple,
    RESULTS: tl.constexpr,
    DEPTH: tl.constexpr,
    HEADS: tl.constexpr,
    SWEEP: tl.constexpr,
) -> None:
    """Extents are those of the inner batch axis, n and k. Strides begin with the batch's two."""
    LINES: tl.constexpr = RESULTS // HEADS
    groups, tiles = extents[0] // HEADS, tl.cdiv(extents[1], LINES * SWEEP)
    rest, inner = tl.program_id(0) // groups, tl.program_id(0) % groups * HEADS
    heads, outer, start = tl.arange(0, RESULTS) % HEADS, rest // tiles, rest % tiles * LINES * SWEEP
    vector = tensors[0] + outer * of_vector[0] + inner * of_vector[1]
    matrix = tensors[1] + outer * of_matrix[0] + inner * of_matrix[1]
    out = tensors[2] + outer * of_out[0] + (inner + heads) * of_out[1]
    vectors, across = heads * of_vector[1].to(tl.int32), heads * of_matrix[1].to(tl.int32)
    every, terms = heads >= 0, tl.arange(0, DEPTH)
    if SWEEP > 1:
        # The whole vector fits in one tile, and stays in registers.
        kept, _ = gather(
            vector, vectors, every, terms * of_vector[2], terms < extents[2], REAL, WORK, WAYS[0]
        )
    for top in range(start, tl.minimum(start + LINES * SWEEP, extents[1]), LINES):
        results = top + tl.arange(0, RESULTS) // HEADS
        wanted, lines = results < extents[1], results * of_matrix[2] + across
        if SWEEP > 1:
            steps = terms * of_matrix[3]
            total = (
                kept
                * gather(matrix, lines, wanted, steps, terms < extents[2], REAL, WORK, WAYS[1])[0]
            )
        else:
            total = tl.zeros((RESULTS, DEPTH), WORK)
            for first in range(0, extents[2], DEPTH):
                some = first + terms
                present = some < extents[2]
                x = gather(
                    matrix, lines, wanted, some * of_matrix[3], present, REAL, WORK, WAYS[1]
                )[0]
                # As a whole tile, the vector is laid out as the matrix is, and needs no shuffle.
                y = gather(
                    vector, vectors, every, some * of_vector[2], present, REAL, WORK, WAYS[0]
                )[0]
                total += x * y
        sums = tl.sum(total, 1)
        store(out + results, wanted, scaled(sums, sums, alpha, False)[0], sums, REAL)
