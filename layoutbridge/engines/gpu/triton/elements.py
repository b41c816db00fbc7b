"""What all kernels share: addressing by groups of axes, and numbers as (real, imaginary) pairs.

In a real type the imaginary part is a stand-in that the compiler drops.
"""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.call import Kind

REAL, COMPLEX, CONJUGATED, BOOLEAN, FLOAT8_E4M3, LOOSE = (tl.constexpr(x.value) for x in Kind)
_LIFT = tl.constexpr(128.0)


@triton.jit
def program(WIDE: tl.constexpr) -> tl.tensor:
    index = tl.program_id(0)
    if WIDE:
        index = index.to(tl.int64)
    return index


@triton.jit
def divide(index: tl.tensor, divisor: tl.tuple) -> tl.tuple:
    """The quotient and remainder of an index that is not negative."""
    if len(divisor) == 1:
        above = (index.to(tl.uint64) // divisor[0].to(tl.uint64)).to(tl.int64)
    else:
        high = tl.umulhi(index.to(tl.uint32) * 2, divisor[1].to(tl.uint32))
        above = (high >> divisor[2].to(tl.uint32)).to(tl.int32)
    return above, index - above * divisor[0]


@triton.jit
def digits(index: tl.tensor, divisors: tl.tuple) -> tl.tuple:
    """An index as one digit for each divisor, fastest first, and then what is left."""
    found = ()
    for i in tl.static_range(len(divisors)):
        index, digit = divide(index, divisors[i])
        found += (digit,)  # type: ignore[assignment]
    return found + (index,)  # noqa: RUF005


@triton.jit
def offsets(index: tl.tensor, group: tl.tuple, TENSOR: tl.constexpr) -> tl.tensor:
    """Where the ``index``-th element of a group of axes lies in one tensor.

    The terms of this sum may wrap round, but their total does not.
    """
    steps = group[2 + TENSOR]
    total = index * steps[0]
    for i in tl.static_range(len(group[1])):
        index = divide(index, group[1][i])[0]
        total += index * steps[i + 1]
    return total


@triton.jit
def vectors(
    base: tl.tensor,
    down: tl.tensor,
    in_down: tl.tensor,
    across: tl.tensor,
    in_across: tl.tensor,
    WAY: tl.tuple,
) -> tl.tuple:
    """A tile's addresses and mask. ``WAY`` is whether it lies along rows, and its vector width.

    The compiler cannot see through ``offsets``, so it is told what the planner knows.
    """
    at = (base + down) + across if WAY[0] else (base + across) + down
    mask = in_down & in_across
    BYTES: tl.constexpr = WAY[1] * base.dtype.element_ty.primitive_bitwidth // 8
    if WAY[1] > 1:
        if WAY[0]:
            at = tl.multiple_of(tl.max_contiguous(at, (1, WAY[1])), (1, BYTES))
            mask = tl.max_constancy(mask, (1, WAY[1]))
        else:
            at = tl.multiple_of(tl.max_contiguous(at, (WAY[1], 1)), (BYTES, 1))
            mask = tl.max_constancy(mask, (WAY[1], 1))
    # With no alignment to go with it, a run of two only makes neighbouring threads go that way.
    elif WAY[0] and at.shape[1] > 1:
        at = tl.multiple_of(tl.max_contiguous(at, (1, 2)), (1, 1))
    elif not WAY[0] and at.shape[0] > 1:
        at = tl.multiple_of(tl.max_contiguous(at, (2, 1)), (1, 1))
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
    """Load a tile the way that it lies."""
    at, mask = vectors(
        base, rows[:, None], in_rows[:, None], columns[None, :], in_columns[None, :], WAY
    )
    return load(at, mask, KIND, DTYPE, WAY[0])


@triton.jit
def decode_e4m3(byte: tl.tensor) -> tl.tensor:
    """Its bits in their places in a float16 give a number that is 2**8 times too small."""
    magnitude = (byte & 0x7F).to(tl.uint16)
    bits = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | (byte & 0x80).to(tl.uint16) << 8
    return bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256


@triton.jit
def _parts(at: tl.tensor, KIND: tl.constexpr, BY_ROWS: tl.constexpr) -> tl.tensor:
    """The addresses of both parts of complex elements, which one instruction can then move."""
    at = tl.expand_dims(at, -1) + tl.arange(0, 2)
    if KIND < LOOSE:
        BYTES: tl.constexpr = at.dtype.element_ty.primitive_bitwidth // 4
        if len(at.shape) == 2:
            at = tl.multiple_of(tl.max_contiguous(at, (1, 2)), (1, BYTES))
        else:
            # Threads go first the way of the longest run, even if it is longer than the tile.
            at = tl.max_contiguous(at, (1, 2, 4) if BY_ROWS else (2, 1, 4))
            at = tl.multiple_of(at, (1, 1, BYTES))
    return at


@triton.jit
def _load_real(at: tl.tensor, mask: tl.tensor, KIND: tl.constexpr, WORK: tl.constexpr) -> tl.tensor:
    real = tl.load(at, mask, 0.0)
    if KIND == BOOLEAN:
        real = real != 0
    if KIND == FLOAT8_E4M3 and real.dtype == tl.uint8:
        real = decode_e4m3(real)
    elif real.dtype == tl.float8e5:
        # Triton converts float8 to few other types. This one is the upper half of a float16.
        real = (real.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif KIND == FLOAT8_E4M3:
        real = real.to(tl.float16)
    return real.to(WORK)


@triton.jit
def load(
    at: tl.tensor,
    mask: tl.tensor,
    KIND: tl.constexpr,
    WORK: tl.constexpr,
    BY_ROWS: tl.constexpr = True,
) -> tl.tuple:
    if KIND % LOOSE == COMPLEX or KIND % LOOSE == CONJUGATED:
        real, imaginary = tl.split(
            tl.load(_parts(at, KIND, BY_ROWS), tl.expand_dims(mask, -1), 0.0)
        )
        real, imaginary = real.to(WORK), imaginary.to(WORK)
        if KIND % LOOSE == CONJUGATED:
            imaginary = -imaginary
    else:
        real = _load_real(at, mask, KIND, WORK)
        imaginary = tl.zeros_like(real)
    return real, imaginary


@triton.jit
def store(
    at: tl.tensor,
    mask: tl.tensor,
    real: tl.tensor,
    imaginary: tl.tensor,
    KIND: tl.constexpr,
    BY_ROWS: tl.constexpr = True,
) -> None:
    if KIND == BOOLEAN:
        real = real != 0
    real = real.to(at.dtype.element_ty)
    if KIND % LOOSE == CONJUGATED:
        imaginary = -imaginary
    if KIND % LOOSE == COMPLEX or KIND % LOOSE == CONJUGATED:
        both = tl.join(real, imaginary.to(real.dtype))
        tl.store(_parts(at, KIND, BY_ROWS), both, tl.expand_dims(mask, -1))
    else:
        tl.store(at, real, mask)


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
def _pieces(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """bfloat16 tiles that add up to a float32 one, if each counts ``_LIFT`` less than the last.

    At their own sizes, the later pieces of a tiny number would underflow.
    """
    found = ()
    for _ in tl.static_range(COUNT - 1):
        top = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        found += (top.to(tl.bfloat16),)  # type: ignore[assignment]
        x = (x - top) * _LIFT
    return found + (x.to(tl.bfloat16),)  # noqa: RUF005


@triton.jit
def _plus_product(
    x: tl.tensor, y: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if x.shape[1] == 1:
        total += x * y
    elif PRECISION[1] > 0:
        xs, ys = _pieces(x, PRECISION[1]), _pieces(y, PRECISION[2])
        lower = tl.zeros_like(total)
        for level in tl.static_range(len(xs) + len(ys) - 2, 0, -1):
            for i in tl.static_range(len(xs)):
                if level - i >= 0 and level - i < len(ys):
                    lower = tl.dot(xs[i], ys[level - i], lower)
            lower *= 1 / _LIFT
        total = tl.dot(xs[0], ys[0], total + lower)
    else:
        total = tl.dot(x, y, total, input_precision=PRECISION[0], out_dtype=total.dtype)
    return total


@triton.jit
def plus_product(
    x: tl.tuple,
    y: tl.tuple,
    real: tl.tensor,
    imaginary: tl.tensor,
    PHASED: tl.tuple,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Add the matrix product of two tiles. ``PHASED`` says which of them has an imaginary part."""
    real = _plus_product(x[0], y[0], real, PRECISION)
    if PHASED[0]:
        imaginary = _plus_product(x[1], y[0], imaginary, PRECISION)
    if PHASED[1]:
        imaginary = _plus_product(x[0], y[1], imaginary, PRECISION)
        if PHASED[0]:
            real = _plus_product(-x[1], y[1], real, PRECISION)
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


@triton.jit
def rectify(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, tl.zeros_like(x), tl.PropagateNan.ALL)


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.tuple) -> tl.tensor:
    """``ACTIVATION`` holds one formula, or none."""
    if len(ACTIVATION) > 0:
        FORMULA: tl.constexpr = ACTIVATION[0]
        x = FORMULA(x, rectify, logistic)
    return x
