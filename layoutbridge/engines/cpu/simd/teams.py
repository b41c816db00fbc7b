"""Other libraries' threads, which run our kernels in place of the helpers.

They spin long after each of their own operations, so helpers beside them would wait for cores.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from typing import Any

from layoutbridge.core.memory import FIRST_PROCESS
from layoutbridge.engines.cpu.limits import libraries
from layoutbridge.engines.cpu.simd.helpers import Helpers, function_address, runtime
from layoutbridge.engines.cpu.simd.records import Pool

# A job has stalled if it took this long beyond so many times its estimate.
_STALL_SECONDS, _STALL_FACTOR = 1e-3, 4
# Threads that have just woken may share a core for a while, so some lost time is borne. Each second
# without a stall makes up for a share of a second.
_MOST_LOST_SECONDS, _FORGIVEN_SHARE = 0.06, 0.1
# This is longer than any team spins.
_REST_SECONDS = 0.3
# Our own jobs keep OpenBLAS's threads spinning. After a lease, a rest shows whether NumPy still
# does. If so, the next lease is twice as long.
_FIRST_LEASE_SECONDS, _LONGEST_LEASE_SECONDS = 0.4, 10.0
_RECENT_SECONDS = 0.01
# So much threaded work repays a look at all the threads of the process.
_FIRST_PATIENCE_SECONDS, _LONGEST_PATIENCE_SECONDS = 0.005, 0.2


class Team(Helpers):
    """It waits for all its members, so one that keeps stalling is left alone for a while."""

    def __init__(self) -> None:
        super().__init__()
        self.rests_until = self._lost = self._stalled_at = 0.0

    def _start(self, seat: int) -> None:
        return

    def has_stalled(self, start: float, end: float, estimate: float) -> bool:
        """Take note of a job."""
        if (lost := end - start - _STALL_SECONDS - _STALL_FACTOR * estimate) <= 0:
            return False
        calm = max(start - max(self._stalled_at, self.rests_until), 0)
        self._lost, self._stalled_at = max(self._lost - _FORGIVEN_SHARE * calm, 0) + lost, end
        if self._lost >= _MOST_LOST_SECONDS:
            self._lost, self.rests_until = _MOST_LOST_SECONDS, end + _REST_SECONDS
        return True


@cache
def torch_team() -> Team | None:
    # The extension's dependencies are searched too, and OpenMP is among them where torch uses it.
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    team = Team()
    team[Pool.PARALLEL] = function_address(library.GOMP_parallel)
    team[Pool.NUMBER] = function_address(library.omp_get_thread_num)
    return team


def _running_threads() -> set[int]:
    """Those that other libraries have started, if the system tells."""
    running, own = set(), {thread.native_id for thread in threading.enumerate()}
    with suppress(OSError):
        for thread in {*map(int, os.listdir("/proc/self/task"))} - own:
            with open(f"/proc/self/task/{thread}/stat", "rb", buffering=0) as file:
                if file.read(256).rpartition(b") ")[2].startswith(b"R"):
                    running.add(thread)
    return running


class BlasTeam(Team):
    """The threads of NumPy's OpenBLAS. On Linux, the clock of one shows whether they spin."""

    def __init__(self, spread: Any) -> None:
        super().__init__()
        self[Pool.SPREAD], self._spread = function_address(spread), spread
        self._clock: int | None = None
        self._suspect_seconds, self._patience = 0.0, _FIRST_PATIENCE_SECONDS
        self._used, self._lease = 0, _FIRST_LEASE_SECONDS
        self._looked_at = self._leased_at = self._trusted_from = 0.0

    def note_crowding(self, seconds: float, now: float) -> None:
        """Count time that spinning threads may have cost, and now and then look for that clock."""
        self._suspect_seconds += seconds
        if self._clock is None and self._suspect_seconds >= self._patience:
            self._suspect_seconds = 0.0
            self._patience = min(2 * self._patience, _LONGEST_PATIENCE_SECONDS)
            # Asking wakes the thread, and in a forked child would start them all anew.
            if os.getpid() == FIRST_PROCESS and (running := _running_threads()):
                self._watch(running, now)

    def _watch(self, running: set[int], now: float) -> None:
        if not hasattr(libc := ctypes.CDLL(None), "gettid"):
            return
        words = (ctypes.c_int64 * 4)(*[0, function_address(libc.gettid)] * 2)
        self._spread(2, ctypes.c_void_p(runtime().identify), words, ctypes.sizeof(words) // 2)
        thread = ctypes.c_int(words[2]).value
        # Linux numbers the clock of a thread's processor time so.
        self._clock = ~thread << 3 | 6
        self._trusted_from = now if thread in running else now + _REST_SECONDS

    def spins(self, now: float) -> bool:
        if (clock := self._clock) is None or now < self._trusted_from:
            return False
        try:
            # The thread may be waiting for its core just now, so a recent reading tells more.
            recent = now - self._looked_at < _RECENT_SECONDS
            before = self._used if recent else time.clock_gettime_ns(clock)
            self._used, self._looked_at = time.clock_gettime_ns(clock), now
        except OSError:
            # OpenBLAS ends its threads at each fork.
            self._clock = None
            return False
        return self._used != before

    def is_on_offer(self, now: float) -> bool:
        if now < self.rests_until:
            return False
        if not self.spins(now):
            self._lease, self._leased_at = _FIRST_LEASE_SECONDS, 0.0
            return False
        self._leased_at = self._leased_at or now
        if now - self._leased_at < self._lease:
            return True
        self._lease, self._leased_at = min(2 * self._lease, _LONGEST_LEASE_SECONDS), 0.0
        self.rests_until = now + _REST_SECONDS
        return False


@cache
def blas_team() -> BlasTeam | None:
    numpy = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
    # Only a library that ``thread_limit`` asks is sure to have a thread for each seat.
    spreads = [getattr(x, "gotoblas_pthread", 0) for x in (numpy, *[x.dynlib for x in libraries()])]
    own, *known = map(function_address, spreads)
    return BlasTeam(spreads[0]) if own and own in known else None
