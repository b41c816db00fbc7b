"""A limit on the time that goes into planning and compiling, whatever a program calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

_FIRST_SECONDS = 0.1
_SHARE_OF_RUN = 0.015
_SHARE_OF_SAVING = 0.5


class Budget:
    """``watched`` is the time of the framework's calls that might have been ours."""

    def __init__(self) -> None:
        self.started = perf_counter()
        self.spent = self.saved = self.watched = 0.0

    def allows(self, stake: float = 0.0) -> bool:
        """``stake`` is the time that the framework has taken, or will take, over the call."""
        earned = _SHARE_OF_RUN * (perf_counter() - self.started)
        return self.spent < _FIRST_SECONDS + earned + _SHARE_OF_SAVING * (self.saved + stake / 2)

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.spent += perf_counter() - start


BUDGET = Budget()
