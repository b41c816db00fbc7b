"""The layouts of many tensors at once, with no Python code run for any one of them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from layoutbridge.exchange.torch.state import PLAIN_TYPES

_Tensor = torch.Tensor
_on_host, _dtype, _device, _shape = map(attrgetter, ("is_cpu", "dtype", "device", "shape"))


def table_of(tensors: Sequence[Any], types: set[type]) -> Any:
    """Rows of addresses, both extents and both strides in bytes, or ``None`` to read them singly.

    The caller has probed the first tensor, and knows that torch follows none of them.
    """
    first, count = tensors[0], len(tensors)
    if not types <= PLAIN_TYPES or len({*map(_dtype, tensors)}) > 1:
        return None
    if not (all(map(_on_host, tensors)) if first.is_cpu else len({*map(_device, tensors)}) == 1):
        return None
    if any(map(_Tensor.is_neg, tensors)) or (
        first.is_complex() and any(map(_Tensor.is_conj, tensors))
    ):
        return None
    try:
        strides = [*map(_Tensor.stride, tensors)]
        if {*map(len, strides)} != {2}:
            return None
        words = chain(
            map(_Tensor.data_ptr, tensors),
            map(_Tensor.storage_offset, tensors),
            chain.from_iterable(map(_shape, tensors)),
            chain.from_iterable(strides),
        )
        flat = np.fromiter(words, np.int64, 6 * count)
    except RuntimeError:
        return None
    addresses, offsets = flat[: 2 * count].reshape(2, count)
    shapes, steps = flat[2 * count :].reshape(2, count, 2).mT
    # A zero tensor, and one whose storage was freed, start at the null address.
    if ((addresses <= offsets * first.itemsize) & shapes.all(0)).any():
        return None
    return np.array([addresses, *shapes, *steps * first.itemsize])
