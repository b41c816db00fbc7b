"""Ordering between streams, and keeping objects alive until a stream has passed a point.

Streams are integer handles, with 0 for the legacy default stream. The device must be current.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from layoutbridge.cuda.driver import check, context, cu, entered, outside_capture

_NO_TIMING = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_POLL_SECONDS = 0.002


class Event:
    """The point that a stream has been given work up to."""

    __slots__ = ("_handle",)

    def __init__(self, stream: int) -> None:
        self._handle = None
        self._handle = check(cu.cuEventCreate(_NO_TIMING))
        check(cu.cuEventRecord(self._handle, stream))

    def precede(self, stream: int) -> None:
        """Make later work on ``stream`` wait for this point. The host does not wait."""
        # Another object's destructor may call this after a collection has run ours.
        if self._handle is not None:
            check(cu.cuStreamWaitEvent(stream, self._handle, 0))

    def is_pending(self) -> bool:
        return bool(cu.cuEventQuery(self._handle)[0] == _NOT_READY)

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
        event = check(cu.cuEventCreate(_NO_TIMING))
    check(cu.cuEventRecord(event, first))
    check(cu.cuStreamWaitEvent(then, event, 0))
    spare.append(event)


_held: list[tuple[Event, object]] = []
# A destructor that a collection runs under the lock may hold something too.
_held_lock = threading.RLock()


def hold(objects: object, stream: int) -> None:
    """Keep ``objects`` alive until the work now on ``stream`` has ended."""
    if is_capturing(stream):
        return
    entry = Event(stream), objects
    with _held_lock:
        _held.append(entry)
        if len(_held) > 1:
            return
    threading.Thread(target=_release_when_done, name="layoutbridge-release", daemon=True).start()


class Loan:
    """Keeps ``owner`` until the borrower's last view is gone and its stream has finished with it.

    An allocator reuses memory in the order of its own stream, blind to the borrower's.
    """

    __slots__ = ("_index", "_owner", "_stream")

    def __init__(self, owner: object, index: int, stream: Callable[[int], int | None]) -> None:
        self._owner, self._index, self._stream = owner, index, stream

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        if cu.cuCtxGetCurrent()[1] != context(self._index):
            with entered(self._index):
                return self.__del__()
        stream = self._stream(self._index) or 0
        # Work being captured has not been queued.
        if stream and is_capturing(stream):
            return
        # In the default mode, a query would invalidate a capture on any other stream.
        mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
        status = cu.cuStreamQuery(stream)[0]
        cu.cuThreadExchangeStreamCaptureMode(mode)
        if status == _NOT_READY:
            hold(self._owner, stream)


def _release_when_done() -> None:
    """Poll until nothing is held. A host callback would need the GIL on the stream's time."""
    with outside_capture():
        busy = True
        while busy:
            time.sleep(_POLL_SECONDS)
            seen = _held[:]
            pending = [entry for entry in seen if entry[0].is_pending()]
            with _held_lock:
                _held[: len(seen)] = pending
                busy = bool(_held)
            # Destructors run here, outside the lock.
            del seen, pending
