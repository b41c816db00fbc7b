"""Stream-ordered device memory, for callers whose framework offers none."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import cache, partial

from layoutbridge.cuda.driver import check, cu, entered, on_device, outside_capture
from layoutbridge.cuda.holding import default_stream_is_barred, postpone
from layoutbridge.cuda.streams import Event, is_capturing
from layoutbridge.errors import BackendError

# Freed memory beyond this goes back to the driver at the next synchronisation.
RETAINED_BYTES = 256 << 20
_IN_USE = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT


@cache
def _pool(index: int) -> object:
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = index
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    with outside_capture():
        pool = check(cu.cuMemPoolCreate(properties))
        check(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(RETAINED_BYTES)))
    return pool


def has_room(size: int, index: int) -> bool:
    """Whether so many more bytes would keep the pool within what it retains anyway."""
    return int(check(cu.cuMemPoolGetAttribute(_pool(index), _IN_USE))) + size <= RETAINED_BYTES


def _allocate(size: int, index: int, stream: int) -> int:
    result = cu.cuMemAllocFromPoolAsync(max(size, 1), _pool(index), stream)
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"cuda:{index} has no room for {size:,} more bytes.")
    return int(check(result))


class Scratch:
    """Memory that one stream uses, and that is freed after the work then queued on it."""

    __slots__ = ("_index", "_stream", "address")

    def __init__(self, size: int, index: int, stream: int) -> None:
        self.address = 0
        self._index, self._stream = index, stream
        self.address = _allocate(size, index, stream)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.address and not is_finalizing():
            # A result may be dropped on any thread, and during the capture of another stream.
            with outside_capture():
                on_device(self._index, cu.cuMemFreeAsync, self.address, self._stream)


class Allocation:
    """Memory for a result, which may outlive the stream that wrote it.

    It is freed on the legacy default stream, after the last event given to ``mark_written``.
    """

    __slots__ = ("__weakref__", "_written", "address")

    def __init__(self, size: int, index: int, stream: int) -> None:
        if is_capturing(stream):
            raise BackendError("This framework cannot allocate during graph capture. Pass out=.")
        self.address = _allocate(size, index, stream)
        self._written: list[Event] = []
        # The finalizer holds the event. In a garbage cycle, __del__ could find it destroyed.
        # At interpreter exit the driver frees everything anyway.
        weakref.finalize(self, _free, self.address, index, self._written).atexit = False

    def mark_written(self, event: Event) -> None:
        self._written[:] = [event]


def _free(address: int, index: int, written: list[Event]) -> None:
    with entered(index), outside_capture():
        if default_stream_is_barred():
            postpone(index, partial(_free, address, index, written))
            return
        for event in written:
            event.precede(0)
        cu.cuMemFreeAsync(address, 0)
