"""The threads that run kernels, and their workspaces.

A job is one native call, which returns only when every task is done. So no signal can end a call
while a helper still writes its result.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from functools import cache
from itertools import count
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core.integers import power_of_two, round_up
from layoutbridge.core.memory import WORDS, address_of
from layoutbridge.engines.cpu.limits import thread_limit
from layoutbridge.engines.cpu.simd import native
from layoutbridge.engines.cpu.simd.records import MOST_SEATS, POOL_WORDS, Job, Pool

_PAGE_BYTES = 4096
_WORD = ctypes.c_int64
_pack_job = Struct(f"{Job.SCALARS:d}q").pack


class Runtime(NamedTuple):
    share: Any
    serve: Any
    fill: Any


@cache
def runtime() -> Runtime:
    share, serve, fill = native.functions(None, *Runtime._fields)
    return Runtime(
        share=ctypes.CFUNCTYPE(None, _WORD, ctypes.c_char_p)(share),
        serve=ctypes.CFUNCTYPE(None, _WORD, _WORD)(serve),
        # Filling a table is too brief to be worth releasing the GIL.
        fill=ctypes.PYFUNCTYPE(None, _WORD, ctypes.c_char_p)(fill),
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
        self.address = round_up(_python("PyMem_RawCalloc", POOL_WORDS + 16, 8), 128)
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

    def grown(self, size: int, helpers: int) -> _Spaces:
        """Workspaces for so many helpers. Others do the work of a seat that gets no thread."""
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


_local, _pool = _Local(), _Pool()
if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.start_afresh)


def run(grid: int, threads: int, size: int, words: Sequence[int], scalars: bytes) -> None:
    """Run a grid with workspaces of ``size`` bytes. ``words`` are a job's, from ``C_SHIFT`` on."""
    seats = thread_limit(min(threads, MOST_SEATS)) if threads > 1 else 1
    own, spaces = _local.own, _pool.spaces
    if own.size < size:
        own = _local.own = own.grown(size, 1)
    if seats > 1 and (spaces.size < size or spaces.number < seats - 1):
        spaces = _pool.grown(size, seats - 1)
    job = _pack_job(grid, seats, own.address, spaces.address, spaces.size, *words)
    runtime().share(_pool.address, job + scalars)
