"""A choice for calls on a GPU, whose times arrive only once the device has got to them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from layoutbridge.core.imports import load
from layoutbridge.integrations.accelerate.budget import BUDGET
from layoutbridge.integrations.accelerate.calls import Function, Mode, Tensors
from layoutbridge.integrations.accelerate.choice import BRIEF_SECONDS, Choice
from layoutbridge.integrations.accelerate.verdict import BACKWARD_SECONDS

# Where the device has been waiting for the program, so much of its time passes unnoticed.
_HIDDEN_SECONDS = 3e-4
# What it costs to time a call, how many may await their times, and how many of a plan's calls are
# timed: the first few, and then one in as many.
_TIMING_SECONDS, _MOST_LAPS, _FEW_CALLS = 5e-5, 3, 16


class GpuChoice(Choice):
    least_seconds, compiler_seconds, counted_seconds = 5e-5, 0.5, BRIEF_SECONDS
    # For how many of the timed calls the device had been waiting, less those for which it had not.
    _idle = 0

    def __init__(self, function: Function, detail: Any, mode: Mode, index: int) -> None:
        super().__init__(function, detail, mode)
        self._index, self._laps = index, deque[tuple[Any, float, Callable[[float], None]]]()

    @property
    def _backward_seconds(self) -> float:
        """A busy device hides the Python of our gradients."""
        return 2 * BACKWARD_SECONDS * (self._idle >= 0)

    def _cost(self, seconds: float) -> float:
        return seconds + self.backward

    def serve(self, tensors: Tensors, out: Any) -> Any:
        if self._laps:
            self._attempt(self._read_laps)
        return super().serve(tensors, out)

    def _read_laps(self) -> None:
        # Another thread may be doing the same, so a lap is taken out while it is read.
        for _ in range(len(self._laps)):
            try:
                lap, on_host, then = entry = self._laps.popleft()
            except IndexError:
                return
            if (seconds := lap.seconds()) is None:
                self._laps.appendleft(entry)
                return
            self._idle += 1 if lap.was_idle else -1
            then(max(on_host, seconds - _HIDDEN_SECONDS * lap.was_idle))

    def _must_wait(self) -> bool:
        is_dear = not self.pending and self.theirs < BRIEF_SECONDS and not BUDGET.may_time()
        return is_dear or super()._must_wait()

    def _is_due(self, tensors: Tensors) -> bool:
        """A first call may have waited for its library to load kernels."""
        return self.mode is not Mode.MEASURING or (
            len(self.samples) > 1 and super()._is_due(tensors)
        )

    def _start(self) -> Any:
        is_known = self.served > _FEW_CALLS if self.run else self.pending and self.samples[2:]
        if len(self._laps) >= _MOST_LAPS or (is_known and self.seen % _FEW_CALLS):
            return None
        BUDGET.timing += _TIMING_SECONDS * (self.theirs < BRIEF_SECONDS and not self.run)
        stream = self.function.framework.adapter.current_stream(self._index)
        return load("layoutbridge.cuda.stopwatch").Lap(self._index, stream), perf_counter()

    def _stop(self, start: Any, then: Callable[[float], None]) -> None:
        lap, seconds = start[0], perf_counter() - start[1]
        self._attempt(lap.stop)
        self._laps.append((lap, seconds, then))

    def _watch(self, start: Any, result: Any) -> None:
        super()._watch(start, result)
        if self.outline is None:
            self._attempt(self._note, result)
