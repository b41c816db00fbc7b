"""Small contractions one after another, on numbers that each thread holds in registers.

A tensor is a tuple of its elements, and an element is a real and an imaginary part.
"""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import load, multiply, offsets, program, scaled, store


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
def unrolled(
    tensors: tl.tuple,
    alpha: tl.tuple,
    lanes: tl.tuple,
    steps: tl.tuple,
    SHAPES: tl.tuple,
    KINDS: tl.tuple,
    PAIRS: tl.tuple,
    WORK: tl.constexpr,
    IS_COMPLEX: tl.constexpr,
    THREADS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The last of ``tensors`` is out. ``PAIRS`` number the others, and then their own results."""
    OUT: tl.constexpr = len(tensors) - 1
    index = program(WIDE) * THREADS + tl.arange(0, THREADS)
    wanted, values = index < lanes[0], ()
    for t in tl.static_range(OUT):
        places, elements = (
            _addresses(tensors[t] + offsets(index, lanes, t), steps[t], SHAPES[t]),
            (),
        )
        for i in tl.static_range(len(places)):
            elements += (load(places[i], wanted, KINDS[t], WORK),)  # type: ignore[assignment]
        values += (elements,)  # type: ignore[assignment]
    for p in tl.static_range(len(PAIRS)):
        result = _contracted(
            values[PAIRS[p][0]], values[PAIRS[p][1]], PAIRS[p][2], PAIRS[p][3], IS_COMPLEX
        )
        values += (result,)  # type: ignore[assignment]
    places = _addresses(tensors[OUT] + offsets(index, lanes, OUT), steps[OUT], SHAPES[OUT])
    for i in tl.static_range(len(places)):
        real, imaginary = scaled(result[i][0], result[i][1], alpha, IS_COMPLEX)
        store(places[i], wanted, real, imaginary, KINDS[OUT])
