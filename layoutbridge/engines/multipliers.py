"""The NumPy function that is quickest for a stack of matrices, and whether it wakes threads."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from layoutbridge.core.dtypes import FLOAT32, DType
from layoutbridge.engines.short_loops import apply

# ``dot`` starts in half the time of ``matmul``, but clears its result first.
DOT_ELEMENTS = 1 << 12
FEW_DOTS = 4
# The most multiplications that NumPy's OpenBLAS leaves to the calling thread.
SERIAL_GEMM, SERIAL_DOT = 1 << 18, 10_000
_SERIAL_COMPLEX, _SERIAL_COMPLEX_VECTOR = 1 << 15, (1 << 12) - 1
_SERIAL_SYRK = 237_184
_outer_products = partial(apply, np.multiply)


def wakes_threads(m: int, n: int, k: int, dtype: DType) -> bool:
    """Beside torch's spinning threads, those of OpenBLAS take milliseconds to get a core."""
    if m * n == 1:
        return k > (SERIAL_GEMM if dtype == FLOAT32 else SERIAL_DOT)
    if dtype.kind == "c" and k > 1:
        return m * n * k > (_SERIAL_COMPLEX if m > 1 and n > 1 else _SERIAL_COMPLEX_VECTOR)
    return m * n * k > SERIAL_GEMM


def mirrors_serially(m: int, k: int, dtype: DType) -> bool:
    """Whether ``x @ x.T`` wakes no thread."""
    return (m + 1) * m * k <= _SERIAL_SYRK and not wakes_threads(m, m, k, dtype)


def _dots(x: Any, y: Any, out: Any) -> Any:
    # Given ``out``, the order of its axes might decide that of the loops.
    out[...] = np.einsum("...ik,...kj->...ij", x, y)
    return out


def numpy_multiplier(number: int, m: int, n: int, k: int, compact: bool, stepped: bool) -> Any:
    """A function of ``x, y, out``.

    ``compact`` matrices have no padding. In ``stepped`` ones, the terms of ``x`` lie apart.
    """
    if k == 1:
        # ``matmul`` would not call BLAS, and its own loop has no vectors.
        return _outer_products
    if m * n == 1 and stepped and number > FEW_DOTS:
        # Each dot product would pass over the memory of all. ``einsum`` takes them side by side.
        return _dots
    # ``dot`` would copy a padded matrix, and takes a lone element for a scalar.
    if number == 1 and m * n <= DOT_ELEMENTS and m > 1 and n > 1 and compact:
        return np.ndarray.dot
    return np.matmul
