"""Small host-to-device copies that neither wait for the stream nor break a graph capture."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import numpy as np

from layoutbridge.cuda.driver import check, cu
from layoutbridge.cuda.streams import is_capturing


@cache
def _allocator() -> tuple[Any, int]:
    """Python's raw ``malloc``, and the address of a ``free`` that needs no GIL."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    release = ctypes.cast(ctypes.pythonapi.PyMem_RawFree, ctypes.c_void_p).value or 0
    return allocate(("PyMem_RawMalloc", ctypes.pythonapi)), release


def _give_to_graph(array: np.ndarray[Any, Any], stream: int) -> int:
    """Copy ``array`` to host memory that lives as long as the graph being captured."""
    allocate, release = _allocator()
    address: int = allocate(array.nbytes)
    if not address:
        raise MemoryError(f"The host has no room for {array.nbytes:,} more bytes.")
    ctypes.memmove(address, array.ctypes.data, array.nbytes)
    no_sync = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    owner = check(cu.cuUserObjectCreate(address, cu.CUhostFn(release), 1, no_sync))
    info = cu.cuStreamGetCaptureInfo(stream)
    check(info)
    move = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    check(cu.cuGraphRetainUserObject(info[3], owner, 1, move))
    return address


def upload(array: np.ndarray[Any, Any], destination: int, stream: int) -> None:
    """Copy a compact array. The driver stages it at once; a graph reads it at each replay."""
    source = _give_to_graph(array, stream) if is_capturing(stream) else array
    check(cu.cuMemcpyHtoDAsync(destination, source, array.nbytes, stream))
