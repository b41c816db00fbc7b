"""Time a stream's work without waiting for it."""

from __future__ import annotations

from typing import Any

from layoutbridge.cuda.driver import check, cu, on_device, outside_capture
from layoutbridge.cuda.streams import NOT_READY


class Lap:
    """What a stream is given between the making of this and ``stop``.

    ``was_idle`` says whether it had run out of earlier work by then.
    """

    __slots__ = ("_events", "_index", "_stream", "was_idle")

    def __init__(self, index: int, stream: int) -> None:
        self._events: list[Any] = []
        self._index, self._stream, self.was_idle = index, stream, False
        on_device(index, self._record)

    def _record(self) -> None:
        self._events.append(check(cu.cuEventCreate(0)))
        check(cu.cuEventRecord(self._events[-1], self._stream))

    def stop(self) -> None:
        on_device(self._index, self._record)
        with outside_capture():
            self.was_idle = cu.cuEventQuery(self._events[0])[0] != NOT_READY

    def seconds(self) -> float | None:
        """``None`` while the work is still to be done."""
        with outside_capture():
            answer = cu.cuEventElapsedTime(*self._events)
        return None if answer[0] == NOT_READY else check(answer) / 1000

    def __del__(self, destroy: Any = cu.cuEventDestroy) -> None:
        for event in self._events:
            destroy(event)
