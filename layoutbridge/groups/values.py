"""Sizes and indices that the host can see: read them as 64-bit integers, and check them."""

from __future__ import annotations

from typing import Any

import numpy as np

from layoutbridge.core import dtypes, memory
from layoutbridge.core.layout import CPU
from layoutbridge.errors import ShapeError
from layoutbridge.exchange.registry import look_at
from layoutbridge.groups.problem import require_integers
from layoutbridge.planning.groups import Grouping

_largest, _total = np.maximum.reduce, np.add.reduce


def on_host(name: str, x: Any) -> Any:
    """A compact copy of ``x``, which no other thread can change once it has been checked.

    ``None`` means that ``x`` is on a GPU.
    """
    if type(x) is np.ndarray and x.dtype.kind == "i":
        return x.astype(np.int64, order="C")
    spec, address, _held = look_at(name, x, "use")
    if spec.device != CPU:
        return None
    require_integers(name, spec)
    if 0 in spec.shape:
        return np.zeros(spec.shape, np.int64)
    dtype = dtypes.to_numpy(spec.dtype)
    stored = dtype.newbyteorder() if spec.byte_swapped else dtype
    values = memory.view(address, *spec.byte_layout, stored)
    if spec.dtype == "uint64":
        values = np.asarray(np.minimum(values, 2**63 - 1))
    return values.astype(np.int64, order="C")


def require_in_range(grouping: Grouping, values: Any, extents: tuple[int, ...]) -> None:
    """``extents`` are m, k, n and the number of groups."""
    m, k, _, count = extents
    if not len(values):
        return
    # As unsigned numbers, the negative ones are the largest.
    unsigned = values.view(np.uint64)
    if grouping is Grouping.INDEX:
        if _largest(unsigned) >= count:
            at = int(np.argmax(unsigned >= count))
            raise ShapeError(
                f"index[{at}] is {values[at]}, but b has {count:,} matrices. "
                f"Pass numbers from 0 to {count - 1}."
            )
        return
    most, what = (k, "columns") if grouping is Grouping.TERMS else (m, "rows")
    largest = int(_largest(unsigned))
    if largest <= most and largest * count < 2**63 and _total(values) <= most:
        return
    if values[at := int(values.argmin())] < 0:
        raise ShapeError(f"sizes[{at}] is {values[at]}, but no size may be negative.")
    if (total := sum(values.tolist())) > most:
        raise ShapeError(
            f"sizes adds up to {total:,}, but a has only {most:,} {what}. "
            "Pass each group's size, and not their running total."
        )
