"""cuBLASLt's handles, attributes and matrix layouts."""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import cache

from nvmath.bindings import cublasLt as lt

_BATCH_COUNT = int(lt.MatrixLayoutAttribute.BATCH_COUNT)
_BATCH_STRIDE = int(lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET)
_set = lt.matrix_layout_set_attribute


@cache
def handle_of(index: int) -> int:
    return int(lt.create())


def set_attribute(
    setter: Callable[..., None], target: int, attribute: int, value: int, size: int = 4
) -> None:
    """Every attribute is a little-endian integer of 4 or 8 bytes."""
    stored = array("q", (value,))
    setter(target, attribute, stored.buffer_info()[0], size)


def set_batch(layout: int, batch: int, stride: int | None) -> None:
    """Make a matrix's layout that of a batch. Without a stride, it is a pointer array."""
    if batch > 1:
        set_attribute(_set, layout, _BATCH_COUNT, batch)
    if stride is None:
        set_attribute(_set, layout, lt.MatrixLayoutAttribute.BATCH_MODE, lt.BatchMode.POINTER_ARRAY)
    elif batch > 1:
        set_attribute(_set, layout, _BATCH_STRIDE, stride, 8)
