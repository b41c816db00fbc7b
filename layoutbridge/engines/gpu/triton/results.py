"""How every product kernel finds a tile of its result, applies the epilogue, and writes it.

A place is a tuple of offsets: that in ``out``, then one for each of the epilogue's tensors.
"""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import (
    activated,
    load,
    multiply,
    offsets,
    scaled,
    store,
    vectors,
)
from layoutbridge.planning import product

# Where each buffer stands among a product's tensors and their kinds. The epilogue's follow.
A, B, OUT, C, EPILOGUE = (tl.constexpr(position) for position in range(5))
_OUT_STRIDES = tl.constexpr(product.OUT)


@triton.jit
def place(index: tl.tensor, group: tl.tuple) -> tl.tuple:
    found = ()
    for i in tl.static_range(_OUT_STRIDES, len(group) - 2):
        found += (offsets(index, group, i),)  # type: ignore[assignment]
    return found


@triton.jit
def plus(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(first)):
        found += (first[i] + second[i],)  # type: ignore[assignment]
    return found


@triton.jit
def expanded(where: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    found = ()
    for i in tl.static_range(len(where)):
        found += (tl.expand_dims(where[i], AXIS),)  # type: ignore[assignment]
    return found


@triton.jit
def _read(
    tensors: tl.tuple,
    KINDS: tl.tuple,
    MOVES: tl.tuple,
    start: tl.tuple,
    down: tl.tuple,
    in_down: tl.tensor,
    across: tl.tuple,
    in_across: tl.tensor,
    WHICH: tl.constexpr,
    WORK: tl.constexpr,
) -> tl.tuple:
    """One of the epilogue's tensors, as a row or a column if it varies along one side alone."""
    at = tensors[EPILOGUE + WHICH] + start[1 + WHICH] + tl.zeros((1, 1), tl.int32)
    mask = tl.full((1, 1), 1, tl.int1)
    if MOVES[WHICH][0]:
        at, mask = at + down[1 + WHICH], mask & in_down
    if MOVES[WHICH][1]:
        at, mask = at + across[1 + WHICH], mask & in_across
    return load(at, mask, KINDS[EPILOGUE + WHICH], WORK)


@triton.jit
def finish(
    tensors: tl.tuple,
    factors: tl.tuple,
    KINDS: tl.tuple,
    STEPS: tl.tuple,
    shift: tl.tensor,
    start: tl.tuple,
    down: tl.tuple,
    in_down: tl.tensor,
    across: tl.tuple,
    in_across: tl.tensor,
    real: tl.tensor,
    imaginary: tl.tensor,
    IS_COMPLEX: tl.constexpr,
    WAY: tl.tuple,
) -> None:
    """Write ``activation(alpha * scales * sum + beta * c + bias)``, rounding once.

    A tile lies at the place ``start``, and ``shift`` further on in ``out``. ``down`` and ``across``
    are the places of its rows and its columns, which broadcast to it.
    """
    ADDS_C: tl.constexpr = STEPS[0]
    SCALES: tl.constexpr = STEPS[1]
    ADDS_BIAS: tl.constexpr = STEPS[2]
    rows = down[0] + (start[0] + shift)
    real, imaginary = scaled(real, imaginary, factors[0], IS_COMPLEX)
    for i in tl.static_range(SCALES):
        x, xi = _read(
            tensors, KINDS, STEPS[4], start, down, in_down, across, in_across, i, real.dtype
        )
        real, imaginary = multiply(real, imaginary, x, xi, IS_COMPLEX)
    if ADDS_C:
        at, mask = vectors(tensors[C], rows, in_down, across[0], in_across, WAY)
        c, ci = load(at, mask, KINDS[C], real.dtype, WAY[0])
        c, ci = scaled(c, ci, factors[1], IS_COMPLEX)
        real, imaginary = real + c, imaginary + ci
    if ADDS_BIAS:
        y, yi = _read(
            tensors, KINDS, STEPS[4], start, down, in_down, across, in_across, SCALES, real.dtype
        )
        real, imaginary = real + y, imaginary + yi
    real = activated(real, STEPS[3])
    at, mask = vectors(tensors[OUT], rows, in_down, across[0], in_across, WAY)
    store(at, mask, real, imaginary, KINDS[OUT], WAY[0])


@triton.jit
def finish_tile(
    tensors: tl.tuple,
    factors: tl.tuple,
    KINDS: tl.tuple,
    STEPS: tl.tuple,
    shift: tl.tensor,
    start: tl.tuple,
    rows: tl.tuple,
    in_rows: tl.tensor,
    columns: tl.tuple,
    in_columns: tl.tensor,
    real: tl.tensor,
    imaginary: tl.tensor,
    IS_COMPLEX: tl.constexpr,
    WAY: tl.tuple,
) -> None:
    """Finish a tile whose rows and columns are given as lines."""
    finish(
        tensors, factors, KINDS, STEPS, shift, start, expanded(rows, 1), in_rows[:, None],
        expanded(columns, 0), in_columns[None, :], real, imaginary, IS_COMPLEX, WAY,
    )  # fmt: skip
