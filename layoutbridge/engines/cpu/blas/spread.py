"""Python threads for work that releases the GIL. They sleep whenever they are idle."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from itertools import count
from operator import call
from queue import SimpleQueue
from typing import Any

_NAME = "layoutbridge"
_LOCK, _PYTHON = ctypes.c_void_p, ctypes.pythonapi
_new_lock = ctypes.PYFUNCTYPE(_LOCK)(("PyThread_allocate_lock", _PYTHON))
_free_lock = ctypes.PYFUNCTYPE(None, _LOCK)(("PyThread_free_lock", _PYTHON))
_release = ctypes.PYFUNCTYPE(None, _LOCK)(("PyThread_release_lock", _PYTHON))
# Unlike the locks of ``threading``, this one is waited for through any signal.
_acquire = ctypes.CFUNCTYPE(ctypes.c_int, _LOCK, ctypes.c_int)(
    ctypes.cast(_PYTHON.PyThread_acquire_lock, ctypes.c_void_p).value or 0
)


class _Job:
    """Parts that threads draw in turn. Whoever ends the last releases ``lock``."""

    def __init__(self, work: Callable[[Any], object], parts: Sequence[Any]) -> None:
        self.work, self.parts, self.total = work, iter(parts), len(parts)
        self.ended, self.context, self.lock = count(1), copy_context(), _new_lock()
        self.errors: list[BaseException] = []
        _acquire(self.lock, 0)

    def serve(self) -> None:
        for part in self.parts:
            try:
                self.context.copy().run(self.work, part)
            except BaseException as error:
                self.errors.append(error)
            if next(self.ended) == self.total:
                _release(self.lock)


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked child must: it has none of its parent's threads."""
        self.jobs: SimpleQueue[_Job] = SimpleQueue()
        self.size = 0

    def grow(self, size: int) -> None:
        while self.size < size:
            try:
                threading.Thread(target=self.serve, name=_NAME, daemon=True).start()
            except RuntimeError:
                # The system allows no more threads.
                return
            self.size += 1

    def serve(self) -> None:
        while True:
            self.jobs.get().serve()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.forget)


def spread(work: Callable[[Any], object], parts: Sequence[Any], helpers: int) -> None:
    """Call ``work`` on each part, on so many other threads, or else on this one."""
    # A finalizer may make a call on a helper, which must not wait for itself.
    if sys.is_finalizing() or threading.current_thread().name == _NAME:
        helpers = 0
    _pool.grow(helpers)
    if not min(helpers, _pool.size):
        for part in parts:
            work(part)
        return
    job = _Job(work, parts)
    # Helpers write memory that the caller may free. Signal handlers run only between bytecodes, and
    # there is none from the first of these calls to the end of the last.
    calls = [partial(_pool.jobs.put, job)] * min(helpers, _pool.size)
    deque(map(call, [*calls, partial(_acquire, job.lock, 1), partial(_free_lock, job.lock)]), 0)
    if job.errors:
        raise job.errors.pop()
