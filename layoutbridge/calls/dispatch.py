"""The general path of a call on memory: find it prepared or prepare it, guard it, and run it."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

from layoutbridge.calls import cache, fast, scopes
from layoutbridge.calls.by_rule.prepare import by_rule, maker_for
from layoutbridge.calls.fast import MISALIGNMENT
from layoutbridge.calls.guards import OutputGuard
from layoutbridge.calls.log import debugging
from layoutbridge.calls.options import DEFAULTS, Request
from layoutbridge.calls.reading import Reading, read
from layoutbridge.calls.runners import Runner, make_runner
from layoutbridge.core.layout import cuda_index
from layoutbridge.engines import models, rules
from layoutbridge.engines.registry import Launch, Unavailable
from layoutbridge.errors import BackendError, ExchangeError
from layoutbridge.exchange.registry import READERS
from layoutbridge.planning.schedule import Schedule
from layoutbridge.problem.problem import Form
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


def call(
    form: Form,
    operands: tuple[Any, ...],
    out: Any,
    request: Request = DEFAULTS,
    observe: scopes.Observer | None = None,
) -> Any:
    """Compute ``form`` of the operands, then tell ``observe`` what ran."""
    tensors = operands + request.extras if out is None else (*operands, *request.extras, out)
    key: tuple[Any, ...] = (form, None if request is DEFAULTS else request.choices, len(operands))
    addresses, keepalive = [], []
    try:
        for tensor in tensors:
            adapter, probe = READERS[type(tensor)]
            layout, address, held = probe(tensor)
            key += (adapter, layout, address & MISALIGNMENT)
            addresses.append(address)
            keepalive.append(held)
    except ExchangeError:
        # Reading them again, by name, raises an error that says which tensor it was.
        read(form, operands, out, request)
        raise
    key += (len(operands) == 2 and addresses[0] == addresses[1],)
    prepared: Any = cache.PREPARED.get(key)
    if prepared is None and out is None and operands and (prepared := by_rule(key)) is not None:
        cache.remember(key, prepared, prepared.nbytes)
    elif prepared is None:
        reading = read(form, operands, out, request)
        # An operand that is copied when it is read has a new address each time.
        addresses, keepalive = reading.addresses, reading.keepalive
        prepared = prepare(reading)
        if key[5:-1:3] == tuple([address & MISALIGNMENT for address in addresses]):
            cache.remember(key, prepared, prepared.nbytes)
    elif prepared.guard is not None:
        prepared.guard.check(out, held, addresses)
    result = prepared.run(tensors, addresses, keepalive, request.scalars, request.stream)
    if observe is not None:
        observe(form, request, prepared)
    return result


def schedule_for(reading: Reading) -> Schedule:
    problem, plan = reading.problem, reading.choices.plan
    model = models.model_of(problem.out.device)
    return (plan and plan.schedule_if_same(problem, model)) or rules.plan(problem, model)


def prepare(reading: Reading) -> Prepared:
    steps = schedule_for(reading)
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
    if steps.links and problem.out_is_new:
        index, scaled = cuda_index(problem.out.device), problem.settings.alpha != Factor.ONE
        maker = maker_for(tuple(reading.adapters), reading.result, problem.work, index, scaled)
        specs = [operand.spec for operand in problem.operands[:-1]]
        if maker and (quick := maker.prepared(steps.links, specs)):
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
    try:
        other = rules.plan(problem, steps.model.without(backend, str(error)))
    except BackendError as refusal:
        raise refusal from error
    if backend not in _warned and not error.quiet:
        _warned.add(backend)
        warnings.warn(f"{error} A library does this work instead.", RuntimeWarning, stacklevel=2)
    return other
