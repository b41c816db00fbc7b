"""Compile on another thread, which lives only while it has work."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable

from layoutbridge.engines import kernel_cache

# A job stays here until it is done, so that a forked child can take it up again.
JOBS: deque[Callable[[], None]] = deque()
_running = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running._at_fork_reinit)  # type: ignore[attr-defined]


def submit(job: Callable[[], None]) -> None:
    JOBS.append(job)
    resume()


def resume() -> None:
    """Start the thread, if there is work and it is not running."""
    if JOBS and not _running.locked() and _is_wanted():
        # The interpreter waits for it at exit. It would crash if LLVM were unloaded under a daemon.
        thread = threading.Thread(target=_serve, name="layoutbridge-compiler", daemon=False)
        try:
            thread.start()
        except RuntimeError:
            # The system allows no more threads. The framework goes on serving these calls.
            return


def _is_wanted() -> bool:
    return threading.main_thread().is_alive()


def _serve() -> None:
    if not _running.acquire(blocking=False):
        return
    try:
        with kernel_cache.compiling_only_if(_is_wanted):
            while JOBS and _is_wanted():
                JOBS[0]()
                JOBS.popleft()
    except kernel_cache.NotCompiled:
        # The program has ended, and waits for no further kernel.
        return
    finally:
        _running.release()
