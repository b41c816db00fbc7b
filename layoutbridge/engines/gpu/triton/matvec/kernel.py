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
) -> None:
    """Extents are those of the inner batch axis, n and k. Strides begin with the batch's two."""
    LINES: tl.constexpr = RESULTS // HEADS
    groups, tiles = extents[0] // HEADS, tl.cdiv(extents[1], LINES)
    rest, inner = tl.program_id(0) // groups, tl.program_id(0) % groups * HEADS
    heads, outer = tl.arange(0, RESULTS) % HEADS, rest // tiles
    results = rest % tiles * LINES + tl.arange(0, RESULTS) // HEADS
    wanted = results < extents[1]
    vector = tensors[0] + outer * of_vector[0] + inner * of_vector[1]
    matrix = tensors[1] + outer * of_matrix[0] + inner * of_matrix[1]
    vectors = heads * of_vector[1].to(tl.int32)
    lines = results * of_matrix[2] + heads * of_matrix[1].to(tl.int32)
    total = tl.zeros((RESULTS, DEPTH), WORK)
    for first in range(0, extents[2], DEPTH):
        terms = first + tl.arange(0, DEPTH)
        present = terms < extents[2]
        steps = terms * of_matrix[3]
        x, _ = gather(matrix, lines, wanted, steps, present, REAL, WORK, WAYS[1])
        # Loading the vector as a whole tile lays it out as the matrix is, and needs no shuffle.
        y, _ = gather(vector, vectors, wanted, terms * of_vector[2], present, REAL, WORK, WAYS[0])
        total += x * y
    sums = tl.sum(total, 1)
    at = tensors[2] + outer * of_out[0] + (inner + heads) * of_out[1] + results
    store(at, wanted, scaled(sums, sums, alpha, False)[0], sums, REAL)
