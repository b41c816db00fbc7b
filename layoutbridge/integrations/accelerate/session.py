"""Start and stop accelerating. Sessions nest and overlap, and the hooks stay while any is open."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from importlib import import_module
from typing import Any, Self

from layoutbridge.errors import OptionError
from layoutbridge.integrations.accelerate import offers
from layoutbridge.integrations.accelerate.calls import Mode
from layoutbridge.integrations.accelerate.gates import Gate
from layoutbridge.integrations.accelerate.imports import FRAMEWORKS, ImportWatcher

_open: list[accelerate] = []
_gates: dict[str, list[Gate]] = {}
_changing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_changing._at_fork_reinit)  # type: ignore[attr-defined]


class accelerate:
    """Compute the products of NumPy, torch and CuPy ourselves, where that is clearly faster.

    It holds for the whole process, in a ``with`` block or from ``start()`` to ``stop()``. With
    ``report``, a report by call site goes to standard error at the end. With ``wait``, a call waits
    for its kernel, and the choice depends on the call alone. ``everything`` is for tests: it also
    takes the calls that gain nothing.
    """

    def __init__(self, report: bool = False, wait: bool = False, everything: bool = False) -> None:
        self.mode = Mode.EVERYTHING if everything else Mode.WAITING if wait else Mode.MEASURING
        self.report: Any = import_module(f"{__package__}.report").Report() if report else None
        self._process = 0

    def start(self) -> Self:
        with _changing:
            if self in _open:
                raise OptionError("This accelerate() has started already. Make another to nest.")
            try:
                self._process = os.getpid()
                _open.append(self)
                # Hooks must be gone before the interpreter takes their modules apart.
                atexit.register(self.stop)
                _update()
            except BaseException:
                self._close()
                raise
        return self

    def stop(self) -> None:
        """Put back every function, unless another session is open. Stopping twice does nothing."""
        if self._close() and self.report is not None and self._process == os.getpid():
            self.report.end()
            print(self.report, file=sys.stderr)

    def _close(self) -> bool:
        with _changing:
            if was_open := self in _open:
                _open.remove(self)
            _update()
            atexit.unregister(self.stop)
        return was_open

    def __enter__(self) -> Self:
        return self if self in _open else self.start()

    def __exit__(self, *error: object) -> None:
        self.stop()


def _update() -> None:
    """Make the hooks those that the open sessions ask for, whatever state they were left in."""
    with _changing:
        if _open:
            _watcher.start()
            for name in FRAMEWORKS:
                # To wait for another thread's import could be to wait for ever: it ends here too.
                module = sys.modules.get(name)
                if module and name not in _gates and not _watcher.is_importing(module):
                    _gates[name] = import_module(f"{__package__}.frameworks.{name}").gates()
        else:
            _watcher.stop()
        mode = max([x.mode for x in _open], default=Mode.MEASURING)
        offers.configure(mode, reports := [x.report for x in _open if x.report is not None])
        sifts = not reports and mode is not Mode.EVERYTHING
        every = [gate for gates in _gates.values() for gate in gates]
        if _open and "torch" in _gates:
            import_module(f"{__package__}.frameworks.torch").hide([gate.hook for gate in every])
        for gate in every:
            gate.open(sifts, mode is Mode.MEASURING) if _open else gate.close()


_watcher = ImportWatcher(FRAMEWORKS, _update)
