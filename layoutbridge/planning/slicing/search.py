"""Cut a problem further and further, until its scratch memory is within a limit."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from math import inf

from layoutbridge.errors import BackendError, CopyRequiredError, OutOfMemoryError
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule, schedule
from layoutbridge.planning.slicing import cuts
from layoutbridge.planning.slicing.pieces import Planner, first_piece, sliced
from layoutbridge.planning.slicing.step import Sliced
from layoutbridge.problem.problem import Problem
from layoutbridge.problem.settings import Factor

# Progress is reported about this often, if that multiplies the work by no more than so much.
_REPORT_SECONDS, _MOST_LOSS = 0.25, 1.05
# The slices of work that takes this long repay a compiler, however small each one is.
_WORTH_COMPILING_SECONDS = 0.5


def within(whole: Schedule, plan: Planner, limit: float) -> Schedule:
    """The cuts come in an order that no limit changes, so the least that does is known exactly."""
    problem, model, settings = whole.problem, whole.model, whole.problem.settings
    # A rule makes no estimate.
    seconds = (schedule(problem, model) if whole.links else whole).seconds
    if seconds > _WORTH_COMPILING_SECONDS:
        plan = partial(_as_reused, plan)
    lengths: cuts.Lengths | None = problem.equation.extents
    if is_network := len(problem.factors) > cuts.FEW_OPERANDS:
        problem = cuts.with_order_for(problem, problem.equation.extents)
    if settings.progress and not _is_empty(problem):
        lengths = cuts.for_time(problem, seconds / _REPORT_SECONDS, _MOST_LOSS)
    for_limit = f"to stay within {limit:,} bytes"
    reason = "to report progress" if settings.progress else for_limit
    staged: Collection[int] = range(len(problem.operands))
    # Each cut so far, with what it needs at least, which is cheaper to learn than all it needs.
    tried: list[tuple[float, Callable[..., Schedule | None]]] = []
    while lengths is not None:
        attempt, bound = partial(_attempt, problem, model, plan, lengths, reason), inf
        if is_network:
            bound = cuts.largest_intermediate(problem, lengths)
        elif trial := attempt(every=False):
            bound, staged = trial.scratch_bytes, _staged(trial)
        if bound <= limit and (trial := attempt(every=True)) and trial.scratch_bytes <= limit:
            return trial._replace(problem=whole.problem)
        tried.append((bound, attempt))
        shorter = None if _is_empty(problem) else cuts.for_memory(problem, lengths, staged)
        if shorter and is_network and settings.path is None:
            problem = cuts.reconsidered(problem, lengths, shorter)
        lengths, reason = shorter, for_limit
    least = inf if settings.progress else whole.scratch_bytes
    for bound, again in sorted(tried, key=lambda item: item[0]):
        if bound < least and (trial := again(every=True)):
            least = min(least, max(bound, trial.scratch_bytes))
    which = "memory_limit" if settings.memory_limit is not None else "the default memory_limit"
    raise OutOfMemoryError(
        f"This call needs at least {least:,} bytes of scratch memory, even in up to "
        f"{cuts.MOST_SLICES:,} slices, and {which} is {limit:,}. "
        f"Pass memory_limit={least} or more."
    )


def _attempt(
    problem: Problem, model: Model, plan: Planner, lengths: cuts.Lengths, reason: str, every: bool
) -> Schedule | None:
    try:
        return sliced(problem, model, plan, lengths, reason, every)
    except (BackendError, CopyRequiredError):
        # A forced backend, or copy=False, may rule out just these lengths.
        return None


def _is_empty(problem: Problem) -> bool:
    """Whether nothing is multiplied, so that there is nothing to cut."""
    settings = problem.settings
    return 0 in problem.equation.extents or (not settings.op and settings.alpha == Factor.ZERO)


def _as_reused(plan: Planner, problem: Problem) -> Schedule:
    return plan(problem._replace(settings=problem.settings._replace(reused=True)))


def _staged(trial: Schedule) -> set[int]:
    """The slots of the call's tensors that go through scratch memory."""
    step = trial.steps[-1]
    assert isinstance(step, Sliced)
    piece, slots = first_piece(step)
    copied = {x.slot for step in piece.steps if step.copied_bytes for x in step.buffers}
    # The part of a sum has the modes of out.
    return {min(slots[slot], step.tensors - 1) for slot in copied if slot < len(slots)}
