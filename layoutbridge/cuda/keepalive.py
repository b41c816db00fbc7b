"""Keep memory alive until a stream has finished with it. The host never waits for that."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from layoutbridge.cuda.driver import RELAXED, context, cu, entered, is_current, outside_capture
from layoutbridge.cuda.streams import NOT_READY, PER_THREAD, Event, is_capturing, order

_BARRED = cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
_POLL_SECONDS = 0.002
_MOST_HELD_BYTES = 256 << 20
_held_bytes: dict[int, int] = {}

# Each entry is a test of whether to wait longer, and what to keep meanwhile.
_held: list[tuple[Callable[[], bool], object]] = []
# A destructor that a collection runs under the lock may hold something too.
_held_lock = threading.RLock()


def hold(objects: object, stream: int) -> None:
    """Keep ``objects`` alive until the work now on ``stream`` has ended."""
    if not is_capturing(stream):
        _hold_while(Event(stream).is_pending, objects)


def hold_or_order(objects: object, nbytes: int, stream: int, own: int) -> None:
    """Hold memory that is reused in the order of stream ``own``, or else make that one wait.

    A host that runs far ahead of the device would otherwise hold without bound.
    """
    if sum(_held_bytes.copy().values()) + nbytes > _MOST_HELD_BYTES:
        order(stream, own)
    else:
        hold(_Counted(objects, nbytes), stream)


class _Counted:
    __slots__ = ("objects",)

    def __init__(self, objects: object, nbytes: int) -> None:
        self.objects, _held_bytes[id(self)] = objects, nbytes

    def __del__(self, held: dict[int, int] = _held_bytes) -> None:
        held.pop(id(self), None)


def default_stream_is_barred() -> bool:
    """While a blocking stream is captured, any use of the default one invalidates the capture."""
    return bool(cu.cuStreamIsCapturing(0)[0] == _BARRED)


def postpone(index: int, release: Callable[[], object]) -> None:
    """Call ``release``, with the device current, once the default stream is no longer barred."""

    def must_wait() -> bool:
        with entered(index):
            if not (barred := default_stream_is_barred()):
                release()
        return barred

    _hold_while(must_wait, None)


class Loan:
    """Keeps ``owner`` until the borrower's last view is gone and its stream has finished with it.

    An allocator reuses memory in the order of its own stream, blind to the borrower's.
    """

    __slots__ = ("_index", "_keep", "_owner", "_stream")

    def __init__(
        self,
        owner: object,
        index: int,
        stream: Callable[[int], int | None],
        keep: Callable[[object, int], None] = hold,
    ) -> None:
        self._owner, self._index, self._stream, self._keep = owner, index, stream, keep

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Most conversions end here, so this spells out what the context managers would do slowly.
        if is_finalizing():
            return None
        if cu.cuCtxGetCurrent()[1] != context(self._index) and not is_current(self._index):
            with entered(self._index):
                return self.__del__()
        borrowers = self._stream(self._index) or 0
        # This need not be the thread that borrowed.
        stream = 0 if borrowers == PER_THREAD else borrowers
        status, capturing = cu.cuStreamIsCapturing(stream)
        if status == _BARRED:
            return postpone(self._index, partial(hold, self._owner, stream))
        # Work being captured has not been queued.
        if capturing:
            return None
        # In the default mode, a query would invalidate a capture on any other stream.
        mode = cu.cuThreadExchangeStreamCaptureMode(RELAXED)[1]
        try:
            if borrowers == PER_THREAD or cu.cuStreamQuery(stream)[0] == NOT_READY:
                self._keep(self._owner, stream)
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
        return None


def _hold_while(must_wait: Callable[[], bool], objects: object) -> None:
    with _held_lock:
        _held.append((must_wait, objects))
        if len(_held) > 1:
            return
    threading.Thread(target=_release_when_done, name="layoutbridge-release", daemon=True).start()


def _release_when_done() -> None:
    """Poll until nothing is held. A host callback would need the GIL on the stream's time."""
    with outside_capture():
        busy = True
        while busy:
            time.sleep(_POLL_SECONDS)
            seen = _held[:]
            pending = [entry for entry in seen if entry[0]()]
            with _held_lock:
                _held[: len(seen)] = pending
                busy = bool(_held)
            # Destructors run here, outside the lock.
            del seen, pending
