"""A ragged or a gathered call on tensors that are nothing but memory."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from layoutbridge.calls import cache, scopes
from layoutbridge.calls.dispatch import probed
from layoutbridge.calls.fast import MISALIGNMENT
from layoutbridge.calls.guards import OutputGuard
from layoutbridge.calls.log import debugging
from layoutbridge.calls.options import DEFAULTS, Request, read_options
from layoutbridge.calls.reading import Reading, home_of, read
from layoutbridge.calls.runners import make_runner
from layoutbridge.calls.running import Runner
from layoutbridge.engines import models
from layoutbridge.engines.registry import Unavailable
from layoutbridge.errors import BackendError, ExchangeError, OutOfMemoryError
from layoutbridge.exchange.registry import adapter_of
from layoutbridge.groups import values
from layoutbridge.groups.problem import grouping_in, plan_groups, pose_groups
from layoutbridge.planning.groups import Grouping
from layoutbridge.planning.schedule import Schedule

# About what the Python objects of a prepared call take.
PREPARED_BYTES = 16 << 10
_GROUPS = 2


class _Prepared(NamedTuple):
    run: Runner
    guard: OutputGuard | None
    schedule: Schedule
    grouping: Grouping


def request_of(options: Mapping[str, Any], has_out: bool) -> Request:
    options = scopes.with_defaults(options) if scopes.LIVE else options
    return read_options(options, has_out) if options else DEFAULTS


def on_memory(gathers: bool, a: Any, b: Any, groups: Any, out: Any, options: Any) -> Any:
    observe = scopes.observer() if scopes.LIVE else None
    return call(gathers, a, b, groups, out, request_of(options, out is not None), observe)


def call(
    gathers: bool,
    a: Any,
    b: Any,
    groups: Any,
    out: Any,
    request: Request,
    observe: scopes.Observer | None,
) -> Any:
    name = "index" if gathers else "sizes"
    known = values.on_host(name, groups)
    operands = a, b, groups if known is None else known
    tensors = [*operands, *request.extras, *(() if out is None else (out,))]
    try:
        key, addresses, keepalive = probed(tensors, (name, request.choices, out is None))
    except ExchangeError:
        # Reading them again, by name, raises an error that says which tensor it was.
        key = ()
    prepared: _Prepared | None = cache.PREPARED.get(key)
    if prepared is None:
        pose = partial(pose_groups, gathers)
        # The sizes have no say in the result's framework.
        like = request.choices.like or home_of([adapter_of(a), adapter_of(b)])
        homed = request._replace(choices=request.choices._replace(like=like))
        reading = read(None, operands, out, homed, names=("a", "b", name), pose=pose)
        addresses, keepalive = reading.addresses, reading.keepalive
        prepared = _prepare(reading, known is not None)
        if key[5::3] == tuple([address & MISALIGNMENT for address in addresses]):
            cache.remember(key, prepared, PREPARED_BYTES)
    elif prepared.guard is not None:
        prepared.guard.check(out, keepalive[-1], addresses)
    if known is not None:
        values.require_in_range(
            prepared.grouping, known, prepared.schedule.problem.equation.extents
        )
        tensors[_GROUPS], keepalive[_GROUPS] = a, keepalive[0]
    result = prepared.run(tensors, addresses, keepalive, request.scalars, request.stream)
    if observe is not None:
        observe(prepared.grouping.function, request, prepared)
    return result


def _prepare(reading: Reading, groups_on_host: bool) -> _Prepared:
    problem, adapters = reading.problem, reading.adapters.copy()
    if groups_on_host:
        # No stream need wait for our own copy of them, so for the runner a stands in their place.
        adapters[_GROUPS] = adapters[0]
    steps = plan_groups(problem, models.model_of(problem.out.device))
    if (limit := problem.settings.memory_limit) is not None and steps.scratch_bytes > limit:
        raise OutOfMemoryError(
            f"A grouped product is not sliced, and this one needs {steps.scratch_bytes:,} bytes of "
            f"scratch memory, not {limit:,}. Pass memory_limit={steps.scratch_bytes}."
        )
    try:
        run, _ = make_runner(steps, adapters, reading.result)
    except Unavailable as error:
        raise BackendError(str(error)) from error
    if logger := debugging():
        logger.debug("new plan\n%s", steps)
    return _Prepared(run, reading.guard, steps, grouping_in(problem))
