"""What all kernels share: addressing by groups of axes, and numbers as (real, imaginary) pairs.

In a real type the imaginary part is a stand-in that the compiler drops.
"""

import triton
import triton.language as tl

from layoutbridge.planning.steps import Buffer

REAL, COMPLEX, CONJUGATED, BOOLEAN = (tl.constexpr(kind) for kind in range(4))


def kind_of(buffer: Buffer) -> int:
    kinds = {"c": CONJUGATED if buffer.conjugated else COMPLEX, "b": BOOLEAN}
    return int(kinds.get(buffer.dtype.kind, REAL).value)


@triton.jit
def program(WIDE: tl.constexpr) -> tl.tensor:
    index = tl.program_id(0)
    if WIDE:
        index = index.to(tl.int64)
    return index


@triton.jit
def offsets(index: tl.tensor, group: tl.tuple, TENSOR: tl.constexpr) -> tl.tensor:
    """Where the ``index``-th element of a group of axes lies in one tensor."""
    extents = group[1]
    strides = group[2 + TENSOR]
    total = index * 0
    for i in tl.static_range(len(extents) - 1):
        total += (index % extents[i]) * strides[i]
        index = index // extents[i]
    return total + index * strides[len(extents) - 1]


@triton.jit
def load(at: tl.tensor, mask: tl.tensor, KIND: tl.constexpr, WORK: tl.constexpr) -> tl.tuple:
    real = tl.load(at, mask, 0.0)
    if KIND == BOOLEAN:
        real = real != 0
    real = real.to(WORK)
    if KIND == COMPLEX:
        imaginary = tl.load(at + 1, mask, 0.0).to(WORK)
    elif KIND == CONJUGATED:
        imaginary = -tl.load(at + 1, mask, 0.0).to(WORK)
    else:
        imaginary = tl.zeros_like(real)
    return real, imaginary


@triton.jit
def store(
    at: tl.tensor, mask: tl.tensor, real: tl.tensor, imaginary: tl.tensor, KIND: tl.constexpr
) -> None:
    if KIND == BOOLEAN:
        real = real != 0
    tl.store(at, real.to(at.dtype.element_ty), mask)
    if KIND == COMPLEX:
        tl.store(at + 1, imaginary.to(at.dtype.element_ty), mask)
    elif KIND == CONJUGATED:
        tl.store(at + 1, (-imaginary).to(at.dtype.element_ty), mask)


@triton.jit
def multiply(
    x: tl.tensor, xi: tl.tensor, y: tl.tensor, yi: tl.tensor, IS_COMPLEX: tl.constexpr
) -> tl.tuple:
    if IS_COMPLEX:
        real = x * y - xi * yi
        imaginary = x * yi + xi * y
    else:
        real = x * y
        imaginary = real
    return real, imaginary


@triton.jit
def scaled(
    real: tl.tensor, imaginary: tl.tensor, scale: tl.tuple, IS_COMPLEX: tl.constexpr
) -> tl.tuple:
    """Apply ``(sign, real part, imaginary part)``, where a sign of 0 selects the parts."""
    if scale[0] == -1:
        real, imaginary = -real, -imaginary
    elif scale[0] == 0:
        real, imaginary = multiply(real, imaginary, scale[1], scale[2], IS_COMPLEX)
    return real, imaginary
