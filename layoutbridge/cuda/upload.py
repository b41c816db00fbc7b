"""Small host-to-device copies that neither wait for the stream nor break a graph capture."""

from __future__ import annotations

import ctypes
from collections import defaultdict, deque
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core.integers import power_of_two
from layoutbridge.core.memory import OCTETS, address_of
from layoutbridge.cuda.driver import RELAXED, check, cu
from layoutbridge.cuda.streams import NO_TIMING, NOT_READY, is_capturing

# So little travels with the stream's commands, as a kernel's parameters do.
_INLINE_BYTES = 8 << 10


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


class _Staging(NamedTuple):
    """Pinned host memory, which is free again once the device has passed the event ``read``."""

    address: int
    read: Any


# By context and size, oldest first. The driver would make the host wait to free them.
_staging: defaultdict[tuple[int, int], deque[_Staging]] = defaultdict(deque)


def _free_staging(queue: deque[_Staging], size: int) -> _Staging:
    # In the default mode, these calls would invalidate a capture on any other stream.
    mode = cu.cuThreadExchangeStreamCaptureMode(RELAXED)[1]
    try:
        with suppress(IndexError):
            oldest = queue.popleft()
            if cu.cuEventQuery(oldest.read)[0] != NOT_READY:
                return oldest
            queue.append(oldest)
        return _Staging(int(check(cu.cuMemHostAlloc(size, 0))), check(cu.cuEventCreate(NO_TIMING)))
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


def upload(array: np.ndarray[Any, Any], destination: int, stream: int) -> None:
    """Copy a compact array, which the caller may then drop. A graph copies it at each replay."""
    nbytes = array.nbytes
    if is_capturing(stream):
        check(cu.cuMemcpyHtoDAsync(destination, _give_to_graph(array, stream), nbytes, stream))
        return
    if nbytes <= _INLINE_BYTES:
        check(cu.cuMemcpyHtoDAsync(destination, address_of(array), nbytes, stream))
        return
    # With more from pageable memory, the driver waits for the stream whenever its buffer is full.
    size = power_of_two(nbytes)
    queue = _staging[int(cu.cuCtxGetCurrent()[1]), size]
    source, read = staging = _free_staging(queue, size)
    start = address_of(array)
    OCTETS[source : source + nbytes] = OCTETS[start : start + nbytes]
    check(cu.cuMemcpyHtoDAsync(destination, source, nbytes, stream))
    check(cu.cuEventRecord(read, stream))
    queue.append(staging)
