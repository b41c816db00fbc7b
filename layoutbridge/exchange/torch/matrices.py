"""The layouts of many tensors at once."""

from __future__ import annotations

from collections.abc import Sequence
from struct import pack
from typing import Any

import numpy as np

from layoutbridge.exchange.torch.state import PLAIN_TYPES


def table_of(tensors: Sequence[Any], types: set[type]) -> Any:
    """Rows of addresses, both extents and both strides in bytes, or ``None`` to read them singly.

    The caller has probed the first tensor, and knows that torch follows none of them.
    """
    if not types <= PLAIN_TYPES:
        return None
    first, words = tensors[0], list[int]()
    dtype, is_complex, on_host = first.dtype, first.is_complex(), first.is_cpu
    device = first.device
    try:
        # One pass, as many tensors do not fit the cache.
        for x in tensors:
            if x.dtype is not dtype or not (x.is_cpu if on_host else x.device == device):
                return None
            if x.is_neg() or (is_complex and x.is_conj()):
                return None
            (rows, columns), (down, across) = x.shape, x.stride()
            words += x.data_ptr(), rows, columns, down, across, x.storage_offset()
    except (RuntimeError, ValueError):
        # It has no strided memory, or is no matrix.
        return None
    table = np.frombuffer(pack(f"{len(words)}q", *words), np.int64).reshape(-1, 6).T.copy()
    table[3:] *= first.itemsize
    addresses, rows, columns, _, _, offsets = table
    # A zero tensor, and one whose storage was freed, start at the null address.
    return None if ((addresses <= offsets) & (rows > 0) & (columns > 0)).any() else table[:-1]
