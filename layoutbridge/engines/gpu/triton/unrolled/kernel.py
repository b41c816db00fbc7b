"""Small contractions one after another, on numbers that each thread holds in registers.

A tensor is a tuple of its elements, and an element is a real and an imaginary part.
"""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import (
    load,
    multiply,
    offsets,
    program,
    scaled,
    store,
    vectors,
)
from layoutbridge.engines.gpu.triton.tiny_batch.kernel import columns_of


@triton.jit
def _addresses(start: tl.tensor, steps: tl.tuple, SHAPE: tl.tuple) -> tl.tuple:
    """Where each element lies, with the first axis fastest."""
    found = (start,)
    for axis in tl.static_range(len(SHAPE)):
        earlier = found
        for digit in tl.static_range(1, SHAPE[axis]):
            for i in tl.static_range(len(earlier)):
                found += (earlier[i] + digit * steps[axis],)  # type: ignore[assignment]
    return found


@triton.jit
def _loaded(
    base: tl.tensor, places: tl.tuple, KIND: tl.constexpr, WORK: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Each run of ``WIDTH`` elements is one vector."""
    elements, every = (), tl.full((1, 1), 1, tl.int1)
    for i in tl.static_range(0, len(places), WIDTH):
        if WIDTH == 1:
            elements += (load(base + places[i], tl.full((1,), 1, tl.int1), KIND, WORK),)  # type: ignore[assignment]
        else:
            run = tl.arange(0, WIDTH)[None, :]
            at, mask = vectors(base, places[i][:, None], every, run, every, (True, WIDTH))
            columns = columns_of(load(at, mask, KIND, WORK)[0])
            for j in tl.static_range(WIDTH):
                elements += ((columns[j], tl.zeros_like(columns[j])),)  # type: ignore[assignment]
    return elements


@triton.jit
def _side_by_side(totals: tl.tuple, PART: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """One part of every element, as ``SIDE`` columns. The spare ones repeat the first."""
    tiles = ()
    for i in tl.static_range(SIDE):
        tiles += (totals[(2 * i if 2 * i < len(totals) else 0) + PART],)  # type: ignore[assignment]
    for level in tl.static_range(1, 8):
        if SIDE >> level > 0:
            joined = ()
            for i in tl.static_range(SIDE >> level):
                joined += (tl.join(tiles[i], tiles[i + (SIDE >> level)]),)  # type: ignore[assignment]
            tiles = joined
    return tl.reshape(tiles[0], (totals[0].shape[0], SIDE))  # type: ignore[misc]


@triton.jit
def _contracted(
    x: tl.tuple, y: tl.tuple, KEPT: tl.tuple, SUMMED: tl.tuple, IS_COMPLEX: tl.constexpr
) -> tl.tuple:
    """Each result has a place in ``x`` and ``y``, to which each term adds one of its own."""
    found = ()
    for i in tl.static_range(len(KEPT)):
        for j in tl.static_range(len(SUMMED)):
            u, v = x[KEPT[i][0] + SUMMED[j][0]], y[KEPT[i][1] + SUMMED[j][1]]
            term, termi = multiply(u[0], u[1], v[0], v[1], IS_COMPLEX)
            if j == 0:
                real, imaginary = term, termi
            else:
                real, imaginary = real + term, imaginary + termi
        found += ((real, imaginary),)  # type: ignore[assignment]
    return found


@triton.jit
def _added(totals: tl.tuple, terms: tl.tuple) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(terms)):
        found += (totals[2 * i] + terms[i][0], totals[2 * i + 1] + terms[i][1])  # type: ignore[assignment]
    return found


@triton.jit
def unrolled(
    tensors: tl.tuple,
    alpha: tl.tuple,
    lanes: tl.tuple,
    loop: tl.tuple,
    steps: tl.tuple,
    SHAPES: tl.tuple,
    KINDS: tl.tuple,
    PAIRS: tl.tuple,
    WORK: tl.constexpr,
    IS_COMPLEX: tl.constexpr,
    WIDTHS: tl.tuple,
    SIDE: tl.constexpr,
    THREADS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The last of ``tensors`` is out. ``PAIRS`` number the others, and then their own results.

    Unless ``SIDE`` is 1, each thread's results are adjacent, and threads write them together.
    """
    OUT: tl.constexpr = len(tensors) - 1
    index = program(WIDE) * THREADS + tl.arange(0, THREADS)
    wanted = index < lanes[0]
    # Lanes past the edge repeat the last one, so that loads need no mask.
    index, starts = tl.minimum(index, lanes[0] - 1), ()
    for t in tl.static_range(len(tensors)):
        starts += (offsets(index, lanes, t),)  # type: ignore[assignment]
    places, totals = _addresses(starts[OUT], steps[OUT], SHAPES[OUT]), ()
    for _ in tl.static_range(2 * len(places)):
        totals += (tl.zeros((THREADS,), WORK),)  # type: ignore[assignment]
    for turn in range(tl.zeros((), index.dtype) + loop[0]):
        values = ()
        for t in tl.static_range(OUT):
            at = _addresses(starts[t] + turn * loop[2 + t][0], steps[t], SHAPES[t])
            values += (_loaded(tensors[t], at, KINDS[t], WORK, WIDTHS[t]),)  # type: ignore[assignment]
        for p in tl.static_range(len(PAIRS)):
            result = _contracted(
                values[PAIRS[p][0]], values[PAIRS[p][1]], PAIRS[p][2], PAIRS[p][3], IS_COMPLEX
            )
            values += (result,)  # type: ignore[assignment]
        totals = _added(totals, result)
    if SIDE > 1:
        real, imaginary = _side_by_side(totals, 0, SIDE), _side_by_side(totals, 1, SIDE)
        real, imaginary = scaled(real, imaginary, alpha, IS_COMPLEX)
        columns = tl.arange(0, SIDE)[None, :]
        where, mask = vectors(
            tensors[OUT], starts[OUT][:, None], wanted[:, None], columns * steps[OUT][0],
            columns < len(places), (True, 1),
        )  # fmt: skip
        store(where, mask, real, imaginary, KINDS[OUT])
    else:
        for i in tl.static_range(len(places)):
            real, imaginary = scaled(totals[2 * i], totals[2 * i + 1], alpha, IS_COMPLEX)
            store(tensors[OUT] + places[i], wanted, real, imaginary, KINDS[OUT])
