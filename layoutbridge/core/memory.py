"""The process's address space as one buffer, so that raw addresses can be read and viewed."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layoutbridge.core.dtypes import to_numpy
from layoutbridge.core.layout import TensorSpec

ADDRESS_LIMIT = 1 << 62
# The process that imported the package. Any other got its memory by forking.
FIRST_PROCESS = os.getpid()

# Offsets into this buffer are addresses. Wrapping it touches no memory.
BYTES: Any = (ctypes.c_char * ADDRESS_LIMIT).from_address(0)
OCTETS = memoryview(BYTES).cast("B")
WORDS = OCTETS.cast("Q")

# NumPy takes a buffer at address zero for no buffer at all, so views count from address one.
FROM_ONE: Any = OCTETS[1:]

# An array's data pointer follows its object header, which NumPy's C ABI fixes. Reading it there
# is ten times cheaper than any attribute that gives it.
DATA_FIELD = object.__basicsize__
# Then come words for its rank, shape, strides, base and type, and 32 bits of flags.
_SHAPE_FIELD, _STRIDES_FIELD, _FIELD_BYTES = 2, 3, 52


def address_of(array: np.ndarray[Any, Any]) -> int:
    return WORDS[(id(array) + DATA_FIELD) >> 3]


def descriptors_of(arrays: Sequence[np.ndarray[Any, Any]]) -> tuple[list[Any], list[Any]]:
    """Live views of all that describes these arrays: their fields, and their shapes and strides.

    The second are valid only while the first, which point to them, keep their bytes.
    """
    fields, axes = [], []
    for array in arrays:
        start = id(array) + DATA_FIELD
        fields.append(OCTETS[start : start + _FIELD_BYTES])
        for field in (_SHAPE_FIELD, _STRIDES_FIELD):
            address = WORDS[(start >> 3) + field]
            axes.append(OCTETS[address : address + 8 * array.ndim])
    return fields, axes


def view(
    address: int, shape: tuple[int, ...], byte_strides: tuple[int, ...], dtype: np.dtype[Any]
) -> np.ndarray[Any, Any]:
    """A writable array over non-empty memory that the caller keeps alive."""
    return np.ndarray(shape, dtype, FROM_ONE, address - 1, byte_strides)


class SharedMemory:
    """The ``base`` of an array over memory that ``owner`` keeps alive."""

    __slots__ = ("__array_interface__", "owner")
    __array_interface__: dict[str, Any]
    owner: object


def array_maker(spec: TensorSpec) -> Callable[[int, object, bool], np.ndarray[Any, Any]]:
    """A function from an address, its owner and whether it is read-only, to an array.

    NumPy's array interface, unlike its DLPack import, takes any type.
    """
    dtype, asarray = to_numpy(spec.dtype), np.asarray
    # The interface has no names for the types of ml_dtypes.
    named = dtype.isbuiltin == 1
    shape, strides = spec.byte_layout
    dtype = dtype.newbyteorder() if spec.byte_swapped else dtype
    typestr = dtype.str if named else f"u{dtype.itemsize}"
    fixed = {"version": 3, "shape": shape, "strides": strides, "typestr": typestr}

    def take(address: int, owner: object, readonly: bool) -> np.ndarray[Any, Any]:
        base = SharedMemory()
        base.owner = owner
        base.__array_interface__ = interface = fixed.copy()
        interface["data"] = address, readonly
        return asarray(base) if named else asarray(base).view(dtype)

    return take
