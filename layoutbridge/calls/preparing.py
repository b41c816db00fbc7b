"""Plan a call that has been read, and make its runner."""

from __future__ import annotations

import warnings
from functools import partial
from typing import NamedTuple

from layoutbridge.calls import fast
from layoutbridge.calls.by_rule.prepare import maker_for
from layoutbridge.calls.by_rule.staged import StagedCall
from layoutbridge.calls.guards import OutputGuard
from layoutbridge.calls.integration import require_memory
from layoutbridge.calls.log import debugging
from layoutbridge.calls.reading import Reading
from layoutbridge.calls.runners import make_runner
from layoutbridge.calls.running import Runner
from layoutbridge.core.layout import cuda_index
from layoutbridge.engines import models
from layoutbridge.engines.limits import plan_within
from layoutbridge.engines.registry import Launch, Unavailable
from layoutbridge.engines.rule_staging import Staging
from layoutbridge.errors import BackendError, CopyRequiredError
from layoutbridge.planning.schedule import Schedule
from layoutbridge.problem.settings import Factor

# About what the Python objects of a prepared call take: once, and for each step.
_CALL_BYTES, _STEP_BYTES = 4 << 10, 6 << 10
_warned: set[str] = set()


class Prepared(NamedTuple):
    """All that calls with the same layouts, frameworks and options have in common."""

    run: Runner
    guard: OutputGuard | None
    schedule: Schedule
    nbytes: int


def schedule_for(reading: Reading) -> Schedule:
    problem, held = reading.problem, reading.choices.plan
    model = models.model_of(problem.out.device)
    return (held and held.schedule_if_same(problem, model)) or plan_within(problem, model)


def _without_probing(reading: Reading) -> Schedule | None:
    problem = reading.problem
    model = models.hopeful_model(problem.out.device)
    if reading.choices.plan or problem.settings.backend or models.is_probed(problem.out.device):
        return None
    try:
        steps = plan_within(problem, model)
    except (BackendError, CopyRequiredError):
        return None
    # Any of a sliced step's own steps may be cuTENSOR's.
    return None if {"cutensor", "slices"} & {x.engine.name for x in steps.steps} else steps


def prepare(reading: Reading) -> Prepared:
    if reading.choices.plan:
        require_memory(reading.tensors)
    steps = _without_probing(reading) or schedule_for(reading)
    while True:
        try:
            run, launches = make_runner(steps, reading.adapters, reading.result)
            break
        except Unavailable as error:
            steps = _without_backend(steps, error)
    if logger := debugging():
        logger.debug("new plan\n%s", steps)
    nbytes = _CALL_BYTES + sum(_STEP_BYTES + launch.nbytes for launch in launches)
    return Prepared(_shortened(run, reading, steps, launches), reading.guard, steps, nbytes)


def _shortened(run: Runner, reading: Reading, steps: Schedule, launches: list[Launch]) -> Runner:
    problem = steps.problem
    index, scaled = cuda_index(problem.out.device), problem.settings.alpha != Factor.ONE
    into_out, specs = (
        index is None and not problem.out_is_new,
        [x.spec for x in problem.operands[:-1]],
    )
    if isinstance(steps.links, Staging):
        staged = StagedCall(steps.links, specs, reading.result)
        staged.general = run
        return staged.run
    if steps.links and (problem.out_is_new or into_out):
        maker = maker_for(tuple(reading.adapters), reading.result, problem.work, index, scaled)
        prepared = partial(maker.prepared, into_out=True) if into_out else maker and maker.prepared
        if prepared and (quick := prepared(steps.links, specs)):
            quick.general = run
            return quick.run
    return fast.shortened(run, reading, steps, launches)


def _without_backend(steps: Schedule, error: Unavailable) -> Schedule:
    """Let the other backends do the work of one that failed, and say so once."""
    backend, problem = error.backend, steps.problem
    if steps.model.backends[backend] is not None:
        raise BackendError(str(error)) from error
    if error.lasting:
        models.retire(problem.out.device, backend, str(error))
    model = (
        steps.model if models.is_probed(problem.out.device) else models.model_of(problem.out.device)
    )
    try:
        other = plan_within(problem, model.without(backend, str(error)))
    except BackendError as refusal:
        raise refusal from error
    if backend not in _warned and not error.quiet:
        _warned.add(backend)
        warnings.warn(f"{error} A library does this work instead.", RuntimeWarning, stacklevel=2)
    return other
