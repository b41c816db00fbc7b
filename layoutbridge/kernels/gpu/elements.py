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
    # Unsigned division takes half the instructions.
    SIGNED: tl.constexpr = (index * 1).dtype
    UNSIGNED: tl.constexpr = tl.uint64 if tl.int64 == SIGNED else tl.uint32
    total = index * 0
    for i in tl.static_range(len(extents) - 1):
        above = (index.to(UNSIGNED) // extents[i].to(UNSIGNED)).to(SIGNED)
        total += (index - above * extents[i]) * strides[i]
        index = above
    return total + index * strides[len(extents) - 1]


@triton.jit
def vectors(
    base: tl.tensor,
    down: tl.tensor,
    in_down: tl.tensor,
    across: tl.tensor,
    in_across: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """The addresses and mask of a tile whose threads run across, ``VECTOR`` elements at a time.

    The compiler cannot see through ``offsets``, so it is told what the planner knows.
    """
    at = (base + down) + across
    mask = in_down & in_across
    if VECTOR > 1:
        BYTES: tl.constexpr = VECTOR * base.dtype.element_ty.primitive_bitwidth // 8
        at = tl.multiple_of(tl.max_contiguous(at, (1, VECTOR)), (1, BYTES))
        mask = tl.max_constancy(mask, (1, VECTOR))
    elif across.shape[1] > 1:
        # With no alignment to go with it, this only makes neighbouring threads run across.
        at = tl.multiple_of(tl.max_contiguous(at, (1, 2)), (1, 1))
    return at, mask


@triton.jit
def gather(
    base: tl.tensor,
    rows: tl.tensor,
    in_rows: tl.tensor,
    columns: tl.tensor,
    in_columns: tl.tensor,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
    WAY: tl.tuple,
) -> tl.tuple:
    """Load a tile the way that it lies: ``WAY`` is whether along rows, and the vector width."""
    if WAY[0]:
        at, mask = vectors(
            base, rows[:, None], in_rows[:, None], columns[None, :], in_columns[None, :], WAY[1]
        )
        real, imaginary = load(at, mask, KIND, DTYPE)
    else:
        at, mask = vectors(
            base, columns[:, None], in_columns[:, None], rows[None, :], in_rows[None, :], WAY[1]
        )
        real, imaginary = load(at, mask, KIND, DTYPE)
        real, imaginary = tl.trans(real), tl.trans(imaginary)
    return real, imaginary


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
