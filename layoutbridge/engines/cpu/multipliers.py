"""The NumPy function that is quickest for a stack of matrices. Each takes ``x, y, out``."""

from __future__ import annotations

from typing import Any

import numpy as np

# ``dot`` starts in half the time of ``matmul``, but clears its result first.
DOT_ELEMENTS = 1 << 12
FEW_DOTS = 4


def _dots(x: Any, y: Any, out: Any) -> Any:
    # Given ``out``, the order of its axes might decide that of the loops.
    out[...] = np.einsum("...ik,...kj->...ij", x, y)
    return out


def numpy_multiplier(number: int, m: int, n: int, k: int, compact: bool, stepped: bool) -> Any:
    """``compact`` matrices have no padding. In ``stepped`` ones, the terms of ``x`` lie apart."""
    if k == 1:
        # ``matmul`` would not call BLAS, and its own loop has no vectors.
        return np.multiply
    if m * n == 1 and stepped and number > FEW_DOTS:
        # Each dot product would pass over the memory of all. ``einsum`` takes them side by side.
        return _dots
    # ``dot`` would copy a padded matrix, and takes a lone element for a scalar.
    if number == 1 and m * n <= DOT_ELEMENTS and m > 1 and n > 1 and compact:
        return np.ndarray.dot
    return np.matmul
