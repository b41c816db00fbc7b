"""The layouts of many arrays at once, from the fields that NumPy's C ABI fixes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutbridge.core import memory

# Element i is the word at address 8 * (i + 1).
_WORDS = memory.view(8, (memory.ADDRESS_LIMIT // 8 - 1,), (8,), np.dtype(np.int64))
# The words of an array that follow its data pointer.
_RANK, _SHAPE, _STRIDES, _BASE, _DTYPE = range(1, 6)


def _objects(arrays: Sequence[Any]) -> Any:
    """Where in ``_WORDS`` each array's data pointer lies."""
    ids = np.frombuffer(np.fromiter(arrays, object, len(arrays)).tobytes(), np.int64)
    return (ids >> 3) + (memory.DATA_FIELD // 8 - 1)


def addresses_of(arrays: Sequence[Any]) -> Any:
    return _WORDS[_objects(arrays)]


def table_of(arrays: Sequence[Any]) -> Any:
    """Rows of addresses, both extents and both strides, if all are matrices of one dtype object."""
    fields = _WORDS[_objects(arrays) + np.arange(_DTYPE + 1)[:, None]]
    # The rank is an int, whose padding may hold anything.
    if (fields[_RANK].view(np.intc)[::2] != 2).any() or (fields[_DTYPE] != fields[_DTYPE, 0]).any():
        return None
    shapes, strides = fields[_SHAPE : _STRIDES + 1] >> 3
    return np.array([fields[0], *_WORDS[np.array([shapes - 1, shapes, strides - 1, strides])]])
