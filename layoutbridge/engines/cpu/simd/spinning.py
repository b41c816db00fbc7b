"""What Linux tells of other libraries' threads. Elsewhere, none is ever seen to spin."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from contextlib import suppress

_RECENT_SECONDS = 0.01


def thread_namer() -> int:
    """The address of the function that gives a thread its number, or 0."""
    if sys.platform != "linux":
        return 0
    return ctypes.cast(getattr(ctypes.CDLL(None), "gettid", 0), ctypes.c_void_p).value or 0


def _start_of(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(256)


def runnable_count() -> int:
    """Of all the machine's threads. This is far cheaper than ``running_threads``."""
    with suppress(OSError, ValueError, IndexError):
        return int(_start_of("/proc/loadavg").split()[3].partition(b"/")[0])
    return 0


def running_threads() -> set[int]:
    """Those of this process that Python did not start."""
    running, own = set(), {thread.native_id for thread in threading.enumerate()}
    with suppress(OSError):
        for thread in {*map(int, os.listdir("/proc/self/task"))} - own:
            if _start_of(f"/proc/self/task/{thread}/stat").rpartition(b") ")[2][:1] == b"R":
                running.add(thread)
    return running


class Watch:
    """A thread spins if its processor time grows. Raises ``OSError`` once it has ended."""

    def __init__(self, thread: int) -> None:
        # Linux numbers the clocks of threads so.
        self._clock, self._used, self._looked_at = ~thread << 3 | 6, 0, 0.0

    def spins(self, now: float) -> bool:
        # It may be waiting for its core just now, so a recent reading tells more than a new one.
        recent = now - self._looked_at < _RECENT_SECONDS
        before = self._used if recent else time.clock_gettime_ns(self._clock)
        self._used, self._looked_at = time.clock_gettime_ns(self._clock), now
        return self._used != before
