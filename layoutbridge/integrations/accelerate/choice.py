"""Who serves the calls of one function on one set of layouts, and how that comes to be decided.

By default the framework serves them, and is timed, until they have cost enough to be worth a plan.
If the plan is predicted to win, its kernels are compiled in the background. From then on it serves
them, for as long as the clock agrees.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf, prod
from time import perf_counter, thread_time
from traceback import walk_tb
from typing import Any

from layoutbridge.core.imports import load
from layoutbridge.engines import kernel_cache
from layoutbridge.errors import LayoutBridgeError
from layoutbridge.integrations.accelerate import background, miniature, verdict
from layoutbridge.integrations.accelerate.budget import BUDGET, COMPILER_SECONDS
from layoutbridge.integrations.accelerate.calls import (
    Call,
    Declined,
    Function,
    Mode,
    Outline,
    Run,
    Tensors,
    describe,
)
from layoutbridge.integrations.accelerate.gate_records import PASSED_CALLS
from layoutbridge.integrations.accelerate.work import Work

TOO_SHORT = "too short to gain"
NOT_YET = "timed first, to see whether a plan is worth making"

# Timing a call shorter than this slows it down.
BRIEF_SECONDS = 5e-4
# The framework's time on one kind of call that is worth a plan, and on all that is worth loading
# the planner.
_PLAN_SECONDS, _PLANNER_SECONDS = 2e-3, 3e-2
# What a plan would have saved by now, for it to be worth compiling. The best ones go first.
_COMPILE_SECONDS = 3e-3
# A call that is predicted to take this long is planned at first sight. Only one with so many terms
# in its sums is priced for that.
_LONG_SECONDS, _LONG_TERMS = 3e-2, 1 << 23
_SAMPLES = 3
# A plan that seems far ahead serves so many calls before the framework is timed again.
_FAR_CALLS = 100
# A call that takes longer than so many times its estimate and these seconds was held up, by page
# faults or by another library's threads. A plan would not save that time.
_STALL_FACTOR, _STALL_SECONDS = 6, 2e-4
# Our calls must stay below this share of the framework's time. Their lead is remembered up to so
# many calls and seconds, and they may fall behind by a tenth of that.
_MOST_SHARE, _LEAD_CALLS, _LEAD_SECONDS = 0.95, 20, 2e-2


class Choice:
    """Once there is a ``reason``, the framework serves every call. ``run`` is our plan, if ready.

    ``theirs`` is the time of one call by the framework: measured if there are ``samples``, or else
    predicted.
    """

    reason: str | None = None
    run: Run | None = None
    call: Call | None = None
    outline: Outline | None = None
    # Makes ``run``, once there has been time to compile its kernels.
    pending: Callable[[], Run] | None = None
    # No call of ours is quicker than the first. The second is about what the first kernel costs.
    least_seconds, compiler_seconds = 2e-5, COMPILER_SECONDS
    # Once a call is known to take less than this, it is mostly counted and seldom timed.
    counted_seconds, _timed_at = 1e-4, 0
    samples: tuple[float, ...] = ()
    theirs = ours = stake = last = lead = backward = 0.0
    # The gate lets ``unseen`` calls pass before it offers the next.
    seen = served = unseen = 0
    # How much compiling there had been when ``pending`` last found a kernel missing.
    _tried_after = -1.0
    next_check, longest, _was_held_up = 2, inf, False

    def __init__(self, function: Function, detail: Any, mode: Mode) -> None:
        self.function, self.detail, self.mode = function, detail, mode

    @property
    def why_not(self) -> str:
        """Why the framework serves a call just now."""
        if self.reason or self.pending:
            return self.reason or "its kernel was not compiled yet"
        if self.run is None or self._needs_check():
            return NOT_YET
        return "its values or addresses needed the framework's own treatment"

    @property
    def _backward_seconds(self) -> float:
        return verdict.BACKWARD_SECONDS

    def _cost(self, seconds: float) -> float:
        """To the program, of a call of ours that took so long."""
        return verdict.with_aftermath(seconds) + self.backward

    def serve(self, tensors: Tensors, out: Any) -> Any:
        """A hook's answer."""
        self.seen += 1 + self.unseen
        self._count(self.unseen * self.theirs)
        if self.run is None and self.pending is None and self._is_due(tensors):
            self._attempt(self.decide, tensors, out)
        if self.pending:
            self._ask_for_kernels()
        if self.reason or (self.run is None and self._must_wait()):
            self._count(self.theirs)
            return False
        run, is_measuring = None if self._needs_check() else self.run, self.mode is Mode.MEASURING
        try:
            start = self._start() if is_measuring else None
            if run is None:
                return start and partial(self._watch, start)
            result = run(tensors, out)
        except Exception as error:
            _pass_on_from_handler(error)
            # If memory has run out, the framework will say so in its own words.
            self._decline(f"our plan failed: {error}")
            return None
        if start:
            self._stop(start, self._account if result is not None else self._account_wasted)
        elif is_measuring:
            BUDGET.saved += self.theirs - (self.last or self.ours)
        return result

    def _start(self) -> Any:
        """What ``_stop`` takes, or ``None`` to leave this call untimed."""
        return perf_counter()

    def _stop(self, start: Any, then: Callable[[float], None]) -> None:
        then(perf_counter() - start)

    def _ask_for_kernels(self) -> None:
        gain = self.theirs - self.ours
        BUDGET.missed += gain * (1 + self.unseen)
        BUDGET.most_missed = max(BUDGET.most_missed, missed := self.seen * gain)
        if background.is_busy():
            return
        if self._tried_after != BUDGET.compiling:
            # Another plan may have had the same kernels compiled.
            self._attempt(self._load)
        is_worth_it = self.pending and missed >= max(_COMPILE_SECONDS, BUDGET.most_missed / 2)
        if is_worth_it and BUDGET.may_compile(self.compiler_seconds):
            BUDGET.most_missed = 0.0
            background.attempt(self._compile)

    def _must_wait(self) -> bool:
        """While the budget allows nothing, brief calls are not worth watching."""
        if not 0 < self.theirs < BRIEF_SECONDS:
            return False
        if self.pending:
            return not BUDGET.may_compile(self.compiler_seconds)
        is_known = len(self.samples) > 1 and self.seen - self._timed_at < PASSED_CALLS
        return (is_known and self.theirs < self.counted_seconds) or not BUDGET.may_plan(self.stake)

    def _count(self, seconds: float) -> None:
        self.stake += seconds
        BUDGET.watched += seconds

    def _is_due(self, tensors: Tensors) -> bool:
        if self.mode is not Mode.MEASURING:
            return True
        if not self.samples:
            sizes = [*map(self.function.framework.size, tensors)]
            is_large = sum(sizes) >= self.function.large or len(sizes) > 2
            return is_large and BUDGET.may_plan(_LONG_SECONDS)
        enough = len(self.samples) > 1 or self.stake >= _LONG_SECONDS
        worth = self.stake >= _PLAN_SECONDS and BUDGET.watched >= _PLANNER_SECONDS
        return enough and worth and BUDGET.may_plan(self.stake)

    def _watch(self, start: Any, result: Any) -> None:
        self._stop(start, self._sample)
        self._timed_at = self.seen
        self.next_check = max(3 * self.served, 2)
        if self.outline is None and self.stake >= _PLAN_SECONDS / 8:
            self._attempt(self._note, result)

    def _sample(self, seconds: float) -> None:
        self._count(seconds)
        # The compiler's thread slows the framework down.
        if not (background.is_busy() and self.samples):
            samples = self.samples = (*self.samples[1 - _SAMPLES :], seconds)
            self.theirs = min(sorted(samples)[(len(samples) - 1) // 2], self.longest)
        if seconds < self.least_seconds:
            self._decline(TOO_SHORT)

    def _note(self, result: Any) -> None:
        self.outline = self.function.framework.outline(result)

    def _needs_check(self) -> bool:
        """The framework is raced again ever more seldom, and only while that is cheap.

        Its first calls may have been slowed by a cold start, or never have been timed.
        """
        is_due = self.mode is Mode.MEASURING and self.served >= self.next_check
        return is_due and (self.served >= _FAR_CALLS or 3 * self.last > self.theirs)

    def _account(self, seconds: float) -> None:
        self.served, self.last = self.served + 1, seconds
        BUDGET.saved += self.theirs - seconds
        # The first call starts threads and touches new memory.
        if self.served > 1:
            most = _LEAD_CALLS * self.theirs + _LEAD_SECONDS
            self.lead = min(self.lead + _MOST_SHARE * self.theirs - self._cost(seconds), most)
            if self.lead >= -most / 10:
                return
            if self._was_held_up or self.theirs >= _LONG_SECONDS:
                self._decline("our plan was tried, and was not faster")
            # A thread that is slow to wake can take longer than many brief calls.
            self.lead, self._was_held_up = 0.0, True

    def _account_wasted(self, seconds: float) -> None:
        """Our plan has left the call to the framework after all."""
        self._account(seconds + self.theirs)

    def _decline(self, reason: str) -> None:
        self.reason, self.run, self.pending = reason, None, None

    def _attempt(self, action: Any, *arguments: Any) -> None:
        """No failure of ours may reach the program. The framework names a mistake in the call."""
        try:
            action(*arguments)
        except Declined as reason:
            self._decline(str(reason))
        except Exception as error:
            _pass_on_from_handler(error)
            self._decline(f"we cannot plan it ({type(error).__name__}: {error})")

    def decide(self, tensors: Tensors, out: Any) -> None:
        start, loading = perf_counter(), BUDGET.loading
        try:
            call = self.call = self.call or describe(self.function, self.detail, tensors, out)
            verdict.require_possible(call)
            at_first_sight = self.mode is Mode.MEASURING and not self.samples
            if at_first_sight and prod(call.equation.extents) < _LONG_TERMS:
                return
            work = Work(call)
            if self.mode is not Mode.EVERYTHING:
                verdict.require_room(call, work)
            if at_first_sight and not (work.may_be_long and miniature.is_cheap(call)):
                return
            self.price(call, work)
            if at_first_sight and self.theirs < _LONG_SECONDS:
                return
            # Only a rehearsal shows what autograd saves.
            if self.outline is None or any(call.needs_gradients):
                self.outline = miniature.outline_of(call, tensors, out)
            self.backward = self._backward_seconds * any(call.needs_gradients)
            self._adopt(call, self.outline, work)
        finally:
            seconds = perf_counter() - start - (BUDGET.loading - loading)
            if self.mode is Mode.MEASURING:
                BUDGET.planning += seconds
            else:
                BUDGET.waiting += seconds

    def price(self, call: Call, work: Work) -> None:
        predicted = _planner(call).seconds_of(call, work)
        self.longest = _STALL_FACTOR * predicted + _STALL_SECONDS
        self.theirs = min(self.theirs, self.longest) if self.samples else predicted

    def _plan(self, call: Call, outline: Outline, work: Work, kernels: bool) -> Callable[[], Run]:
        replacement = _planner(call)
        steps = replacement.plan(call, outline.spec, work, kernels)
        ours = verdict.our_seconds(call, outline, steps.seconds) + self.backward
        if self.mode is not Mode.EVERYTHING:
            verdict.require_difference(call, work, steps)
            verdict.require_gain(call, self.theirs, ours, bool(self.samples))
            if work.is_plain and self.samples and call.on_host:
                # A lone call of BLAS that seems slow has usually waited for another pool's threads.
                verdict.require_gain(call, replacement.seconds_of(call, work), ours, True)
        self.ours = self.ours or ours
        return partial(replacement.prepare, call, outline, work, steps)

    def _adopt(self, call: Call, outline: Outline, work: Work) -> None:
        prepare = self._plan(call, outline, work, kernels=True)
        if self.mode is not Mode.MEASURING:
            self.run = prepare()
            return
        self.pending = prepare
        # Loading a kernel would have to wait for one that is being compiled.
        if not background.is_busy():
            self._load()
        if self.run is None and self.theirs >= _LONG_SECONDS:
            with suppress(Declined, LayoutBridgeError), _without_compiling():
                self.run = self._plan(call, outline, work, kernels=False)()

    def _prepare(self) -> None:
        if (prepare := self.pending) is not None:
            self.run, self.pending, self.lead, self.served = prepare(), None, 0.0, 0

    def _load(self) -> None:
        self._tried_after = BUDGET.compiling
        with _without_compiling():
            self._prepare()

    def _compile(self) -> None:
        start = thread_time()
        try:
            self._attempt(self._prepare)
        finally:
            BUDGET.compiling += thread_time() - start


def _pass_on_from_handler(error: BaseException | None) -> None:
    """What the program's own signal handler raises, such as a timeout, is no failure of ours."""
    handlers = {getattr(signal.getsignal(x), "__code__", None) for x in signal.valid_signals()}
    while error is not None:
        if any(frame.f_code in handlers for frame, _ in walk_tb(error.__traceback__)):
            raise error from None
        error = error.__cause__


@contextmanager
def _without_compiling() -> Iterator[None]:
    with suppress(kernel_cache.NotCompiled), kernel_cache.compiling_only_if(lambda: False):
        yield


def _planner(call: Call) -> Any:
    """Loading it happens once, and so is kept out of what limits further planning."""
    start = perf_counter()
    replacement = load(f"{__package__}.replacement")
    replacement.model_for(call)
    BUDGET.loading += perf_counter() - start
    return replacement
