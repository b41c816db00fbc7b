"""Products of integers and of booleans, bit for bit, through floating-point BLAS."""

from __future__ import annotations

import numpy as np

from layoutbridge.engines.cpu.blas.views import Array, Matmul
from layoutbridge.engines.short_loops import cast

# Every integer below two to these powers is a float32, or a float64.
_FLOAT32_BITS, _FLOAT64_BITS = 24, 53


def exact_matmul(x: Array, y: Array, out: Array, matmul: Matmul) -> Array:
    """``numpy.matmul`` for three arrays of one integer or boolean type, wrap-around included."""
    if out.dtype == bool:
        # A sum of ones may round, but never to zero.
        counts = matmul(x.astype(np.float32), y.astype(np.float32), np.empty_like(out, np.float32))
        return np.not_equal(counts, 0, out=out)
    # Signed and unsigned numbers wrap alike, and the signed ones are nearer to zero.
    x, y = (operand.view(f"i{out.itemsize}") for operand in (x, y))
    x_bits, y_bits = (max(int(v.max()), -int(v.min()), 1).bit_length() for v in (x, y))
    depth = (x.shape[-1] - 1).bit_length()
    real = np.float32 if x_bits + y_bits + depth <= _FLOAT32_BITS else np.float64
    # Numbers too wide for any sum of their products to be exact are cut into limbs.
    room = _FLOAT64_BITS - depth
    x_width = min(x_bits, max(room // 2, room - y_bits))
    y_limbs = _limbs(y, y_bits, room - x_width, real)
    total = None
    for x_shift, x_limb in _limbs(x, x_bits, x_width, real):
        for y_shift, y_limb in y_limbs:
            if (shift := x_shift + y_shift) < 8 * out.itemsize:
                part = matmul(x_limb, y_limb, np.empty_like(out, real)).astype(np.int64)
                if total is None:
                    total = part
                else:
                    total += np.left_shift(part, shift, out=part)
    cast(out, total)
    return out


def _limbs(values: Array, bits: int, width: int, real: type) -> list[tuple[int, Array]]:
    """Parts of at most ``2**width`` that, shifted, add up to the values. The last has the sign."""
    *lower, top = range(0, min(bits, 8 * values.itemsize - 1), width)
    parts = [(shift, (values >> shift) & ((1 << width) - 1)) for shift in lower]
    parts.append((top, values >> top if top else values))
    return [(shift, part.astype(real)) for shift, part in parts]
