"""Read or make many tensors at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch

from layoutbridge.core.dtypes import DType
from layoutbridge.exchange import dlpack_table
from layoutbridge.exchange.torch import private
from layoutbridge.exchange.torch.state import LOW_ADDRESS, PLAIN_TYPES

_Tensor = torch.Tensor


def table_of(tensors: Sequence[Any], types: set[type]) -> Any:
    """Rows of addresses, both extents and both strides in bytes, or ``None`` to read them singly.

    The caller has probed the first tensor, and knows that torch follows none of them.
    """
    if not types <= PLAIN_TYPES:
        return None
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


def new_matrices(
    shapes: Iterable[Any], strides: Iterable[Any], dtype: DType, index: int | None
) -> tuple[list[Any], list[int]] | None:
    """Tensors on the host or on torch's current device, and their addresses."""
    if index is not None and not (
        torch.cuda.is_initialized() and private.current_device() == index
    ):
        return None
    empty = private.empty_on_host if index is None else private.empty_on_cuda
    made = [*map(empty, shapes, strides, repeat(getattr(torch, dtype)))]
    return made, [*map(_Tensor.data_ptr, made)]
