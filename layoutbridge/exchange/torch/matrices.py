"""Read or make many tensors at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import repeat
from struct import pack
from typing import Any

import numpy as np
import torch

from layoutbridge.core.dtypes import DType
from layoutbridge.exchange.torch import private
from layoutbridge.exchange.torch.state import PLAIN_TYPES


def table_of(tensors: Sequence[Any], types: set[type]) -> Any:
    """Rows of addresses, both extents and both strides in bytes, or ``None`` to read them singly.

    The caller has probed the first tensor, and knows that torch follows none of them.
    """
    if not types <= PLAIN_TYPES:
        return None
    first, words = tensors[0], list[int]()
    dtype, is_complex, on_host = first.dtype, first.is_complex(), first.is_cpu
    index = first.get_device()
    try:
        # One pass, as many tensors do not fit the cache.
        for x in tensors:
            if x.dtype is not dtype or not (
                x.is_cpu if on_host else x.is_cuda and x.get_device() == index
            ):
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
    return made, [*map(torch.Tensor.data_ptr, made)]
