"""The process's address space as one buffer, so that raw addresses can be read and viewed."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import numpy as np

ADDRESS_LIMIT = 1 << 62
# The process that imported the package. Any other got its memory by forking.
FIRST_PROCESS = os.getpid()

# Offsets into this buffer are addresses. Wrapping it touches no memory.
BYTES: Any = (ctypes.c_char * ADDRESS_LIMIT).from_address(0)
OCTETS = memoryview(BYTES).cast("B")
WORDS = OCTETS.cast("Q")

# NumPy takes a buffer at address zero for no buffer at all, so views count from address one.
_FROM_ONE: Any = OCTETS[1:]


def view(
    address: int, shape: tuple[int, ...], byte_strides: tuple[int, ...], dtype: np.dtype[Any]
) -> np.ndarray[Any, Any]:
    """A writable array over non-empty memory that the caller keeps alive."""
    return np.ndarray(shape, dtype, _FROM_ONE, address - 1, byte_strides)
