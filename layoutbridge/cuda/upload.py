"""Small host-to-device copies that neither wait for the stream nor break a graph capture."""

from __future__ import annotations

import ctypes
from collections import defaultdict, deque
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core.integers import power_of_two
from layoutbridge.cuda.driver import check, cu, outside_capture
from layoutbridge.cuda.streams import Event, is_capturing

_PAGE = 4096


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
    """Pinned host memory, which is free again once the device has passed ``read``."""

    address: int
    read: Event


# By device and size, oldest first. The driver would make the host wait to free them.
_staging: defaultdict[tuple[int, int], deque[_Staging]] = defaultdict(deque)


def _pinned(queue: deque[_Staging], size: int) -> int:
    with outside_capture():
        with suppress(IndexError):
            oldest = queue.popleft()
            if not oldest.read.is_pending():
                return oldest.address
            queue.append(oldest)
        return int(check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE)))


def upload(array: np.ndarray[Any, Any], destination: int, index: int, stream: int) -> None:
    """Copy a compact array, which the caller may then drop. A graph copies it at each replay."""
    if is_capturing(stream):
        source = _give_to_graph(array, stream)
        check(cu.cuMemcpyHtoDAsync(destination, source, array.nbytes, stream))
        return
    # From pageable memory, the driver waits for the stream whenever its own buffer is full.
    size = max(power_of_two(array.nbytes), _PAGE)
    queue = _staging[index, size]
    source = _pinned(queue, size)
    ctypes.memmove(source, array.ctypes.data, array.nbytes)
    check(cu.cuMemcpyHtoDAsync(destination, source, array.nbytes, stream))
    queue.append(_Staging(source, Event(stream)))
