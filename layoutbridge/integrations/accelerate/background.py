"""Compile on another thread, one job at a time. The thread lives only as long as its job."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from layoutbridge.engines import kernel_cache

_busy = threading.Lock()
is_busy = _busy.locked
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_busy._at_fork_reinit)  # type: ignore[attr-defined]


def attempt(job: Callable[[], None]) -> None:
    """Start a job. It may be dropped, so whoever wants it asks until it has been done."""
    # The interpreter waits for this thread at exit. LLVM must not be unloaded under a daemon.
    thread = threading.Thread(None, _serve, "layoutbridge-compiler", (job,), daemon=False)
    with suppress(RuntimeError):
        if _is_wanted():
            thread.start()


def _is_wanted() -> bool:
    """A program that has ended waits for no further kernel."""
    return threading.main_thread().is_alive()


def _serve(job: Callable[[], None]) -> None:
    if _busy.acquire(blocking=False):
        try:
            with suppress(kernel_cache.NotCompiled), kernel_cache.compiling_only_if(_is_wanted):
                job()
        finally:
            _busy.release()
