"""Limits on the time that goes into planning and compiling, whatever a program calls."""

from __future__ import annotations

from time import perf_counter

# Each of the two may take these seconds, and these shares of the program's time and of what our
# plans have saved or are hoped to.
_FIRST_SECONDS, _SHARE_OF_RUN, _SHARE_OF_SAVING = 0.03, 0.01, 0.5
# About what the first CPU kernel costs. A program with less to gain never starts the compiler.
COMPILER_SECONDS = 0.25
# Timing new kinds of call on a GPU may take these seconds, and this share of the program's time.
_TIMING_SECONDS, _TIMING_SHARE = 0.01, 0.005


class Budget:
    """``watched`` is the time of the framework's calls that might have been ours.

    ``missed`` is what the plans that await their kernels would have saved so far, and
    ``most_missed`` the largest part of that. No limit applies to ``loading`` the planner, or to
    ``waiting`` that was asked for.
    """

    def __init__(self) -> None:
        self.started = perf_counter()
        self.planning = self.compiling = self.loading = self.waiting = self.timing = 0.0
        self.saved = self.watched = self.missed = self.most_missed = 0.0

    @property
    def spent(self) -> float:
        return self.loading + self.waiting + self.planning + self.compiling

    def may_plan(self, stake: float = 0.0) -> bool:
        """``stake`` is the time that the framework has taken, or will take, over this call."""
        return self.planning < self._earned(stake / 2)

    def may_compile(self, first: float = COMPILER_SECONDS) -> bool:
        """After the first kernel, the rest must be paid for by what has been saved."""
        is_worth_starting = self.missed + self.saved >= first
        return is_worth_starting and self.compiling < self._earned(0.0)

    def may_time(self) -> bool:
        return self.timing < _TIMING_SECONDS + _TIMING_SHARE * (perf_counter() - self.started)

    def _earned(self, hoped: float) -> float:
        share = _SHARE_OF_RUN * (perf_counter() - self.started)
        return _FIRST_SECONDS + share + _SHARE_OF_SAVING * (max(self.saved, 0) + hoped)


BUDGET = Budget()
