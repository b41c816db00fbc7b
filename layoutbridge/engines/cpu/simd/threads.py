"""The threads that run kernels, and their workspaces.

A job is one native call, which returns only when every task is done. So no signal can end a call
while a helper still writes its result.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from struct import Struct
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core.integers import power_of_two, round_up
from layoutbridge.core.memory import FIRST_PROCESS, WORDS, address_of
from layoutbridge.engines.cpu.limits import libraries, thread_limit
from layoutbridge.engines.cpu.simd import native
from layoutbridge.engines.cpu.simd.records import MOST_SEATS, POOL_ALIGNMENT, POOL_WORDS, Job, Pool

_PAGE_BYTES = 4096
# A job has stalled if it took this long beyond so many times its estimate.
_STALL_SECONDS, _STALL_FACTOR = 1e-3, 4
_REST_SECONDS = 0.5
_WORD = ctypes.c_int64
pack_job = Struct(f"{Job.SCALARS:d}q").pack


class Runtime(NamedTuple):
    share: Any
    serve: Any
    fill: Any
    # The addresses of the functions that run a grid of blocks, and a fused step.
    run: int
    chain: int


@cache
def runtime() -> Runtime:
    share, serve, fill, run, chain = native.functions(None, *Runtime._fields)
    return Runtime(
        share=ctypes.CFUNCTYPE(None, _WORD, ctypes.c_char_p)(share),
        serve=ctypes.CFUNCTYPE(None, _WORD, _WORD)(serve),
        # Filling a table is too brief to be worth releasing the GIL.
        fill=ctypes.PYFUNCTYPE(None, _WORD, ctypes.c_char_p)(fill),
        run=run,
        chain=chain,
    )


class _Spaces(NamedTuple):
    """``number`` workspaces of ``size`` bytes. Keeping them saves the page faults of new ones."""

    address: int = 0
    size: int = 0
    number: int = 0
    memory: Any = None

    def grown(self, size: int, number: int) -> _Spaces:
        size, number = max(power_of_two(size), self.size), max(number, self.number)
        memory = np.empty(size * number + _PAGE_BYTES, np.uint8)
        return _Spaces(round_up(address_of(memory), _PAGE_BYTES), size, number, memory)


class _Local(threading.local):
    own = _Spaces()
    joins_blas = False


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python(name: str, *arguments: int) -> int:
    kind = ctypes.PYFUNCTYPE(_WORD, *[_WORD] * len(arguments))
    return kind((name, ctypes.pythonapi))(*arguments)


class _Pool:
    """The helpers. Their record is never freed, as they read it until the process ends."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        memory = _python("PyMem_RawCalloc", 8 * POOL_WORDS + POOL_ALIGNMENT, 1)
        self.address = round_up(memory, POOL_ALIGNMENT)
        self.spaces, self._seats = _Spaces(), count(1)
        self._last_seat = 0
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self[Pool.YIELD] = _address(give_way)
        self[Pool.ACQUIRE] = _address(ctypes.pythonapi.PyThread_acquire_lock)
        self[Pool.RELEASE] = _address(ctypes.pythonapi.PyThread_release_lock)

    def __setitem__(self, index: int, value: int) -> None:
        WORDS[self.address // 8 + index] = value

    def room_for(self, size: int, helpers: int) -> _Spaces:
        """Workspaces for so many helpers. Others do the work of a seat that gets no thread."""
        spaces = self.spaces
        if not helpers or (spaces.size >= size and spaces.number >= helpers):
            return spaces
        while self._last_seat < helpers and (seat := next(self._seats)) < MOST_SEATS:
            self._last_seat = seat
            self._start(seat)
        spaces = self.spaces = self.spaces.grown(size, helpers)
        return spaces

    def _start(self, seat: int) -> None:
        lock = self[Pool.LOCKS + seat] = _python("PyThread_allocate_lock")
        _python("PyThread_acquire_lock", lock, 0)
        arguments = self.address, seat
        helper = threading.Thread(None, runtime().serve, "layoutbridge", arguments, daemon=True)
        try:
            # A thread that starts during shutdown would never report back.
            if not sys.is_finalizing():
                helper.start()
        except RuntimeError:
            return


class _Team(_Pool):
    """The OpenMP threads of torch's own operations, which spin long after each of those.

    Helpers beside them would wait for cores. But a team waits for all its members, so after it has
    stalled, as it does beside another busy pool, it is left alone until ``rests_until``.
    """

    def __init__(self, openmp: Any) -> None:
        super().__init__()
        self[Pool.PARALLEL] = _address(openmp.GOMP_parallel)
        self[Pool.NUMBER] = _address(openmp.omp_get_thread_num)
        self.rests_until = 0.0

    def _start(self, seat: int) -> None:
        return


@cache
def _team() -> _Team | None:
    # The extension's dependencies are searched too, and OpenMP is among them where torch uses it.
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    return _Team(library) if hasattr(library, "GOMP_parallel") else None


class _BlasTeam(_Pool):
    """The threads of NumPy's OpenBLAS, which spin for milliseconds after each of its products."""

    def __init__(self, spread: int) -> None:
        super().__init__()
        self[Pool.SPREAD] = spread

    def _start(self, seat: int) -> None:
        return


@cache
def _blas_team() -> _BlasTeam | None:
    numpy = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
    # Only a library that ``thread_limit`` asks is sure to have a thread for each seat.
    spreads = [getattr(x, "gotoblas_pthread", 0) for x in (numpy, *[x.dynlib for x in libraries()])]
    own, *known = map(_address, spreads)
    return _BlasTeam(own) if own and own in known else None


def on_blas_team(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function whose kernels stand in for a product that NumPy's threads would have run."""
    try:
        _local.joins_blas = True
        return function(*arguments)
    finally:
        _local.joins_blas = False


_local, _pool = _Local(), _Pool()
if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.start_afresh)


class Work(NamedTuple):
    """A grid of blocks, with what it needs and the ``seconds`` that it should take."""

    grid: int
    threads: int
    workspace_bytes: int
    seconds: float
    on_torch: bool


def seated(work: Work) -> tuple[int, int, _Spaces]:
    """The helpers' pool, the seats and the workspaces for a job that native code will start."""
    seats = thread_limit(min(work.threads, MOST_SEATS))
    return _pool.address, seats, _pool.room_for(work.workspace_bytes, seats - 1)


def run(work: Work, words: Sequence[int], scalars: bytes) -> None:
    """``words`` are a job's, from ``C_SHIFT`` on. Which threads run it changes no bit."""
    grid, threads, size, seconds, on_torch = work
    seats = thread_limit(min(threads, MOST_SEATS)) if threads > 1 else 1
    # In a forked child, OpenMP would wait for the parent's threads.
    joins = on_torch and seats > 1 and "torch" in sys.modules and os.getpid() == FIRST_PROCESS
    team, start = _team() if joins else None, perf_counter()
    pool = team if team and start >= team.rests_until else _pool
    if 1 < seats <= POOL_ALIGNMENT and _local.joins_blas:
        pool = _blas_team() or pool
    own, spaces = _local.own, pool.room_for(size, seats - 1)
    if own.size < size:
        own = _local.own = own.grown(size, 1)
    job = pack_job(grid, seats, own.address, spaces.address, spaces.size, *words)
    runtime().share(pool.address, job + scalars)
    if team is pool and (end := perf_counter()) - start > _STALL_SECONDS + _STALL_FACTOR * seconds:
        team.rests_until = end + _REST_SECONDS
