"""Whether strided tensors share bytes, decided exactly within a limit on work."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from layoutbridge.core import memory
from layoutbridge.core.layout import Layout, TensorSpec

# Candidate solutions that NumPy's solver may try: some tens of milliseconds.
MAX_WORK = 1_000_000

_ORIGIN = memory.ADDRESS_LIMIT // 2


def _meet(x: Layout, x_size: int, y: Layout, y_size: int, distance: int) -> bool | None:
    # The arrays only describe addresses to the solver. They must never be read or printed.
    try:
        return np.shares_memory(
            memory.view(_ORIGIN, x.shape, x.strides, np.dtype(f"V{x_size}")),
            memory.view(_ORIGIN + distance, y.shape, y.strides, np.dtype(f"V{y_size}")),
            max_work=MAX_WORK,  # type: ignore[arg-type]
        )
    except (np.exceptions.TooHardError, OverflowError, ValueError):
        return None


@lru_cache(maxsize=1024)
def overlap(x: TensorSpec, y: TensorSpec, distance: int) -> bool | None:
    """Whether ``x`` shares a byte with ``y``, which starts ``distance`` bytes later.

    ``None`` means undecided within the work limit.
    """
    if 0 in x.shape or 0 in y.shape:
        return False
    x_layout, y_layout = x.canonical().byte_layout, y.canonical().byte_layout
    return _meet(x_layout, x.dtype.itemsize, y_layout, y.dtype.itemsize, distance)


def self_overlap(x: TensorSpec) -> bool | None:
    """Whether two indices of ``x`` share a byte. ``None`` means undecided."""
    if 0 in x.shape:
        return False
    size = reach = x.dtype.itemsize
    inner = Layout((), ())
    # Two colliding indices differ on some outermost axis. There, one lies in the first slice
    # and, after a common shift, the other in a later one.
    for stride, extent in x.byte_layout.steps:
        if stride < reach:
            later = Layout((extent - 1, *inner.shape), (stride, *inner.strides))
            verdict = _meet(inner, size, later, size, stride)
            if verdict is not False:
                return verdict
        inner = Layout((extent, *inner.shape), (stride, *inner.strides))
        reach += (extent - 1) * stride
    return False
