"""Other libraries' threads, which run our kernels in place of the helpers.

They spin long after each of their own operations, so helpers beside them would wait for cores.
"""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache

from layoutbridge.core.memory import FIRST_PROCESS
from layoutbridge.engines.cpu.limits import libraries
from layoutbridge.engines.cpu.simd import spinning
from layoutbridge.engines.cpu.simd.helpers import Helpers, function_address, runtime
from layoutbridge.engines.cpu.simd.records import Pool

# A job has stalled if it took this long beyond so many times its estimate.
_STALL_SECONDS, _STALL_FACTOR = 1e-3, 4
# Threads that have just woken may share a core for a while, so some lost time is borne. Each second
# without a stall makes up for a share of a second.
_MOST_LOST_SECONDS, _FORGIVEN_SHARE = 0.06, 0.1
# Stalls on a machine with more runnable threads than cores will not pass by themselves.
_CORES, _OVERLOAD_WEIGHT = os.cpu_count() or 1, 5
# This is longer than any team spins.
_REST_SECONDS = 0.3
# Our own jobs keep a borrowed team spinning. After a lease, a rest shows whether its library still
# does. If so, the next lease is twice as long.
_FIRST_LEASE_SECONDS, _LONGEST_LEASE_SECONDS = 0.5, 30.0
# So much threaded work repays a glance at the machine's load.
_GLANCE_SECONDS, _RAREST_GLANCE_SECONDS = 0.002, 0.5


class Team(Helpers):
    """It waits for all its members, so one that keeps stalling is left alone for a while."""

    def __init__(self) -> None:
        super().__init__()
        self[Pool.NAMER] = spinning.thread_namer()
        self._watch: spinning.Watch | None = None
        self.rests_until = self._lost = self._stalled_at = self._trusted_from = 0.0
        self._lease, self._leased_at = _FIRST_LEASE_SECONDS, 0.0

    def _start(self, seat: int) -> None:
        return

    def has_stalled(self, start: float, end: float, estimate: float) -> bool:
        """Take note of a job."""
        if (lost := end - start - _STALL_SECONDS - _STALL_FACTOR * estimate) <= 0:
            return False
        if spinning.runnable_count() > _CORES:
            lost *= _OVERLOAD_WEIGHT
        calm = max(start - max(self._stalled_at, self.rests_until), 0)
        self._lost, self._stalled_at = max(self._lost - _FORGIVEN_SHARE * calm, 0) + lost, end
        if self._lost >= _MOST_LOST_SECONDS:
            self._lost, self.rests_until = _MOST_LOST_SECONDS, end + _REST_SECONDS
        return True

    def spins(self, now: float) -> bool:
        """As far as is known. That takes a member which has given its number."""
        if (watch := self._watch) is None:
            if not (member := self[Pool.MEMBER]):
                return False
            watch = self._watch = spinning.Watch(member)
        try:
            if now >= self._trusted_from and watch.spins(now):
                return True
        except OSError:
            self._watch, self[Pool.MEMBER] = None, 0
        if now >= self.rests_until:
            self._lease, self._leased_at = _FIRST_LEASE_SECONDS, 0.0
        return False

    def may_be_borrowed(self, now: float) -> bool:
        """By a job for another framework than its own, given that it spins."""
        if now < self.rests_until:
            return False
        self._leased_at = self._leased_at or now
        if now - self._leased_at < self._lease:
            return True
        self._lease, self._leased_at = min(2 * self._lease, _LONGEST_LEASE_SECONDS), 0.0
        self.rests_until = now + _REST_SECONDS
        return False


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


class BlasTeam(Team):
    """The threads of NumPy's OpenBLAS."""

    def __init__(self, spread: int) -> None:
        super().__init__()
        self[Pool.SPREAD] = spread
        self._unwatched, self._patience = 0.0, _GLANCE_SECONDS

    def meet(self, seconds: float, seats: int, now: float) -> None:
        """After a job that these threads may have held up, perhaps ask one for its number.

        That wakes it, so it is done only when some threads are spinning anyway.
        """
        self._unwatched += seconds
        if self._unwatched < self._patience or self[Pool.MEMBER]:
            return
        self._unwatched = 0.0
        # In a forked child, OpenBLAS would start all its threads anew.
        if not self[Pool.NAMER] or os.getpid() != FIRST_PROCESS:
            return
        if spinning.runnable_count() <= seats:
            return
        self._patience = min(2 * self._patience, _RAREST_GLANCE_SECONDS)
        if running := spinning.running_threads():
            spread = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self[Pool.SPREAD])
            spread(2, runtime().introduce, self.address, 1)
            self._trusted_from = now if self[Pool.MEMBER] in running else now + _REST_SECONDS


@cache
def blas_team() -> BlasTeam | None:
    numpy = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
    # Only a library that ``thread_limit`` asks is sure to have a thread for each seat.
    spreads = [getattr(x, "gotoblas_pthread", 0) for x in (numpy, *[x.dynlib for x in libraries()])]
    own, *known = map(function_address, spreads)
    return BlasTeam(own) if own and own in known else None
