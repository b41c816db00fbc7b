"""Ordering between streams.

Streams are integer handles, with 0 for the legacy default stream. The device must be current.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from layoutbridge.cuda.driver import check, context, cu, outside_capture

NO_TIMING = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
# This handle names another stream in each thread. The legacy stream waits for all of them.
PER_THREAD = 2
NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY


class Event:
    """The point that a stream has been given work up to."""

    __slots__ = ("_handle",)

    def __init__(self, stream: int) -> None:
        self._handle = None
        self._handle = check(cu.cuEventCreate(NO_TIMING))
        check(cu.cuEventRecord(self._handle, stream))

    def precede(self, stream: int) -> None:
        """Make later work on ``stream`` wait for this point. The host does not wait."""
        # Another object's destructor may call this after a collection has run ours.
        if self._handle is not None:
            check(cu.cuStreamWaitEvent(stream, self._handle, 0))

    def is_pending(self) -> bool:
        return bool(cu.cuEventQuery(self._handle)[0] == NOT_READY)

    def __del__(self, destroy: Any = cu.cuEventDestroy) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            destroy(handle)


def is_capturing(stream: int) -> bool:
    # The legacy stream cannot be captured, and asking about it can be an error.
    return stream != 0 and bool(check(cu.cuStreamIsCapturing(stream)))


# Spare events of each context. A wait takes an event as it then is, so one can be used again.
_spare: defaultdict[int, list[Any]] = defaultdict(list)


def order(first: int, then: int) -> None:
    """Make later work on ``then`` wait for the work already on ``first``."""
    # A graph cannot depend on work outside it, nor the reverse: its launch does the ordering.
    if first == then or is_capturing(first) != is_capturing(then):
        return
    spare = _spare[int(cu.cuCtxGetCurrent()[1] or 0)]
    try:
        event = spare.pop()
    except IndexError:
        event = check(cu.cuEventCreate(NO_TIMING))
    check(cu.cuEventRecord(event, first))
    check(cu.cuStreamWaitEvent(then, event, 0))
    spare.append(event)


def new_stream(index: int) -> int:
    """A stream that lasts as long as the process, and that the default stream does not wait for."""
    check(cu.cuCtxPushCurrent(context(index)))
    try:
        with outside_capture():
            return int(check(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))))
    finally:
        check(cu.cuCtxPopCurrent())
