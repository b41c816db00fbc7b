"""Stream-ordered device memory, for callers whose framework offers none."""

from __future__ import annotations

import weakref
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial

from layoutbridge.cuda.driver import check, cu, entered, outside_capture
from layoutbridge.cuda.keepalive import default_stream_is_barred, postpone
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
        for peer in range(check(cu.cuDeviceGetCount())):
            _open_to(pool, index, peer)
    return pool


def _open_to(pool: object, index: int, peer: int) -> None:
    """Unlike other memory, a pool's ignores the peer access that a framework has enabled."""
    if peer != index and check(cu.cuDeviceCanAccessPeer(peer, index)):
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = peer
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        # A device may have only so many peers. Copies to the others still work, through the host.
        cu.cuMemPoolSetAccess(pool, [access], 1)


def _allocate(size: int, index: int, stream: int) -> int:
    result = cu.cuMemAllocFromPoolAsync(max(size, 1), _pool(index), stream)
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"cuda:{index} has no room for {size:,} more bytes.")
    return int(check(result))


class Scratch:
    """Memory for one call. It is freed on the call's stream, after the call's work."""

    __slots__ = ("_stream", "address")

    def __init__(self, size: int, index: int, stream: int) -> None:
        self.address = 0
        self._stream = stream
        self.address = _allocate(size, index, stream)

    def __del__(self) -> None:
        if self.address:
            cu.cuMemFreeAsync(self.address, self._stream)


class Lease:
    """Memory for a result, on a stream that outlives it. The next ``lease`` frees it.

    It may be dropped on any thread, and during any capture, so that calls no driver function.
    """

    __slots__ = ("_ended", "_stream", "address")

    def __init__(self, address: int, stream: int, ended: list[tuple[int, int]]) -> None:
        self.address, self._stream, self._ended = address, stream, ended

    def __del__(self) -> None:
        self._ended.append((self.address, self._stream))


_ended: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)


def lease(size: int, index: int, stream: int) -> Lease | None:
    """Memory, unless it would take the pool beyond what that retains anyway."""
    ended = _ended[index]
    # Another thread may empty the list first.
    with suppress(IndexError):
        while ended:
            check(cu.cuMemFreeAsync(*ended.pop()))
    if int(check(cu.cuMemPoolGetAttribute(_pool(index), _IN_USE))) + size > RETAINED_BYTES:
        return None
    try:
        return Lease(_allocate(size, index, stream), stream, ended)
    except MemoryError:
        return None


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
