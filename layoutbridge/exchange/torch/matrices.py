"""Read many tensors at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from layoutbridge.exchange import dlpack_table
from layoutbridge.exchange.torch.state import LOW_ADDRESS

_Tensor = torch.Tensor


def table_of(tensors: Sequence[Any]) -> Any:
    """Rows of addresses, both extents and both strides in bytes, or ``None`` to read them singly.

    The caller has probed the first tensor, and knows that torch follows none of them.
    """
    try:
        table = dlpack_table.table_of(tensors, _Tensor)
    except (RuntimeError, BufferError):
        # One has no strided memory.
        return None
    first = tensors[0]
    if table is None or any(map(_Tensor.is_neg, tensors)):
        return None
    if first.is_complex() and any(map(_Tensor.is_conj, tensors)):
        return None
    table[3:] *= first.itemsize
    addresses, rows, columns, _, _ = table
    if addresses.min() < LOW_ADDRESS:
        # A zero tensor, and one whose storage was freed, start at the null address.
        offsets = np.fromiter(map(_Tensor.storage_offset, tensors), np.int64) * first.itemsize
        if ((addresses <= offsets) & (rows > 0) & (columns > 0)).any():
            return None
    return table
