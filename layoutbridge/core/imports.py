"""Imports in the middle of a call, which neither a signal nor a fork may leave half done."""

from __future__ import annotations

import gc
import os
import threading
from importlib import import_module
from typing import Any

_loaded: dict[str, Any] = {}
_importing = threading.RLock()
_THREAD_NAME = "layoutbridge-import"
if hasattr(os, "register_at_fork"):
    # A child would wait for ever on the lock of a module that a thread of its parent was importing.
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing._at_fork_reinit,  # type: ignore[attr-defined]
    )


def load(name: str) -> Any:
    """Import a module on a thread of its own.

    Signal handlers run only on the main thread. So Ctrl-C ends the wait and not the import, which
    many libraries could not start again.
    """
    if name in _loaded:
        return _loaded[name]
    if threading.current_thread().name == _THREAD_NAME:
        return import_module(name)
    errors: list[BaseException] = []

    def run() -> None:
        with _importing:
            # An import makes enough objects to start a full collection, which takes a tenth of a
            # second once a framework is loaded.
            collecting = gc.isenabled()
            gc.disable()
            try:
                _loaded[name] = import_module(name)
            except BaseException as error:
                errors.append(error)
            finally:
                if collecting:
                    gc.enable()

    thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=False)
    try:
        thread.start()
    except RuntimeError:
        # The interpreter is shutting down, or the system allows no more threads.
        run()
    else:
        thread.join()
    if errors:
        raise errors.pop()
    return _loaded[name]
