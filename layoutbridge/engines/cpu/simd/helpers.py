"""Our own threads, their workspaces, and the native code that they run."""

from __future__ import annotations

import ctypes
import sys
import threading
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core.integers import power_of_two, round_up
from layoutbridge.core.memory import WORDS, address_of
from layoutbridge.engines.cpu.simd import native
from layoutbridge.engines.cpu.simd.records import MOST_SEATS, POOL_ALIGNMENT, POOL_WORDS, Pool

_PAGE_BYTES = 4096
_WORD = ctypes.c_int64


class Runtime(NamedTuple):
    share: Any
    serve: Any
    fill: Any
    # The addresses of the functions that run a grid of blocks, and a fused step.
    run: int
    chain: int
    # That of one which has the second thread of a team give its number.
    introduce: int


@cache
def runtime() -> Runtime:
    share, serve, fill, run, chain, introduce = native.functions(None, *Runtime._fields)
    return Runtime(
        share=ctypes.CFUNCTYPE(None, _WORD, ctypes.c_char_p)(share),
        serve=ctypes.CFUNCTYPE(None, _WORD, _WORD)(serve),
        # Filling a table is too brief to be worth releasing the GIL.
        fill=ctypes.PYFUNCTYPE(None, _WORD, ctypes.c_char_p)(fill),
        run=run,
        chain=chain,
        introduce=introduce,
    )


class Spaces(NamedTuple):
    """``number`` workspaces of ``size`` bytes. Keeping them saves the page faults of new ones."""

    address: int = 0
    size: int = 0
    number: int = 0
    memory: Any = None

    def grown(self, size: int, number: int) -> Spaces:
        size, number = max(power_of_two(size), self.size), max(number, self.number)
        memory = np.empty(size * number + _PAGE_BYTES, np.uint8)
        return Spaces(round_up(address_of(memory), _PAGE_BYTES), size, number, memory)


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _python(name: str, *arguments: int) -> int:
    kind = ctypes.PYFUNCTYPE(_WORD, *[_WORD] * len(arguments))
    return kind((name, ctypes.pythonapi))(*arguments)


class Helpers:
    """Their record is never freed, as they read it until the process ends."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        memory = _python("PyMem_RawCalloc", 8 * POOL_WORDS + POOL_ALIGNMENT, 1)
        self.address = round_up(memory, POOL_ALIGNMENT)
        self.spaces, self._seats = Spaces(), count(1)
        self._last_seat = 0
        if sys.platform == "win32":
            give_way = ctypes.windll.kernel32.SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        self[Pool.YIELD] = function_address(give_way)
        self[Pool.ACQUIRE] = function_address(ctypes.pythonapi.PyThread_acquire_lock)
        self[Pool.RELEASE] = function_address(ctypes.pythonapi.PyThread_release_lock)

    def __getitem__(self, index: int) -> int:
        return WORDS[self.address // 8 + index]

    def __setitem__(self, index: int, value: int) -> None:
        WORDS[self.address // 8 + index] = value

    def room_for(self, size: int, helpers: int) -> Spaces:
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
