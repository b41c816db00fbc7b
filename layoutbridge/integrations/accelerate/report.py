"""Tally every product by the line that made it."""

from __future__ import annotations

import os
import sysconfig
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any

from layoutbridge.calls.tracing import Site, users_line
from layoutbridge.integrations.accelerate.budget import BUDGET
from layoutbridge.integrations.accelerate.calls import Tensors, describe
from layoutbridge.integrations.accelerate.choice import NOT_YET, Choice
from layoutbridge.integrations.accelerate.wording import Place, Tally, worded

# Beyond so many tallies, a line's further shapes share one.
_MOST_TALLIES = 1 << 14
_NOT_OWN = sysconfig.get_path("stdlib") + os.sep, f"{Path(__file__).parents[2]}{os.sep}", "<frozen"


class Report:
    """It holds no tensor, and prints as a summary. ``taken`` and ``declined`` count calls."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[Place, Any], Tally] = {}
        self._started, self._spent = perf_counter(), BUDGET.spent
        self._ended: tuple[float, float] | None = None

    @property
    def taken(self) -> int:
        return sum(tally.taken for tally in [*self._tallies.values()])

    @property
    def declined(self) -> int:
        return sum(tally.reasons.total() for tally in [*self._tallies.values()])

    def end(self) -> None:
        self._ended = perf_counter(), BUDGET.spent

    def __str__(self) -> str:
        now, spent = self._ended or (perf_counter(), BUDGET.spent)
        return worded([*self._tallies.values()], now - self._started, spent - self._spent)

    def _tally(self, place: Place, key: tuple[Any, ...], tensors: Tensors, out: Any) -> Tally:
        if (tally := self._tallies.get((place, key))) is not None:
            return tally
        if len(self._tallies) >= _MOST_TALLIES and tensors:
            return self._tally(place, key[:1], (), None)
        tally = Tally(place, key[0], Counter())
        # The framework will name whatever is wrong with the call.
        with suppress(Exception):
            tally.call = describe(key[0], key[1], tensors, out)
        return self._tallies.setdefault((place, key), tally)

    @staticmethod
    def follow(
        reports: Sequence[Report],
        frame: FrameType | None,
        key: tuple[Any, ...],
        tensors: Tensors,
        out: Any,
        choice: Choice | None,
        reason: str | None,
    ) -> Any:
        """A hook's answer, by which the call also enters each report."""
        place = Place(_own_line(frame), Site(*users_line(frame)))
        tallies = [report._tally(place, key, tensors, out) for report in reports]
        start, spent = perf_counter(), BUDGET.spent
        answer = None if choice is None or choice.reason else choice.serve(tensors, out)
        if choice is None or answer is None or answer is False or type(answer) is partial:
            why = reason or (NOT_YET if choice is None else choice.why_not)
            return partial(_declined, tallies, why, answer, perf_counter())
        seconds = max(perf_counter() - start - (BUDGET.spent - spent), 0.0)
        for tally in tallies:
            tally.taken, tally.choice = tally.taken + 1, choice
            tally.our_seconds += seconds
        return answer


def _declined(tallies: list[Tally], reason: str, then: Any, start: float, result: Any) -> None:
    seconds = perf_counter() - start
    if then:
        then(result)
    for tally in tallies:
        tally.reasons[reason] += 1
        tally.their_seconds += seconds


def _own_line(frame: FrameType | None) -> Site | None:
    """The innermost line that is in no installed library."""
    while frame is not None:
        if _is_own(frame.f_code.co_filename):
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


@lru_cache(maxsize=4096)
def _is_own(filename: str) -> bool:
    # Libraries give such names to the code that they generate.
    installed = f"-packages{os.sep}" in filename or filename.startswith(
        ("<eval_with", "<fx", "<string>")
    )
    return not (installed or filename.startswith(_NOT_OWN))
