"""The path of every call: read the tensors, find the prepared call, guard, and run."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from layoutbridge.calls.guards import OutputGuard
from layoutbridge.calls.options import Choices, Request
from layoutbridge.calls.runners import Runner, make_runner
from layoutbridge.core.layout import PLAN_ALIGNMENT, TensorSpec, alignment_of
from layoutbridge.engines.models import model_of
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.registry import READERS, adapter_of
from layoutbridge.planning.schedule import Schedule, schedule
from layoutbridge.problem.problem import Form, Problem, operand_names, pose

CACHE_SIZE = 2048
_MISALIGNMENT = PLAN_ALIGNMENT - 1


class Prepared(NamedTuple):
    """All that calls with the same layouts, frameworks and options have in common."""

    run: Runner
    guard: OutputGuard | None
    schedule: Schedule


# Oldest first. A hit reorders nothing, which keeps it to one look-up and free of locks.
_cache: dict[tuple[Any, ...], Prepared] = {}
_cache_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit the lock from a thread that it lacks.
    os.register_at_fork(
        before=_cache_lock.acquire,
        after_in_parent=_cache_lock.release,
        after_in_child=_cache_lock.release,
    )


def call(form: Form, operands: tuple[Any, ...], out: Any, request: Request | None) -> Any:
    """Compute ``form`` of the operands. ``request`` is ``None`` for default options."""
    scalars: tuple[complex, ...]
    key: tuple[Any, ...]
    if request is None:
        tensors, choices, scalars, stream = operands, None, (1, 1, 0), None
    else:
        choices, scalars, extras, stream = request
        tensors = operands + extras
    try:
        # Nearly every call has two tensors besides out, and a loop would cost as much as they do.
        if len(tensors) == 2:
            a, b = tensors
            a_adapter, probe = READERS[type(a)]
            a_layout, a_address, a_held = probe(a)
            b_adapter, probe = READERS[type(b)]
            b_layout, b_address, b_held = probe(b)
            addresses, keepalive = [a_address, b_address], [a_held, b_held]
            offsets = a_address & _MISALIGNMENT, b_address & _MISALIGNMENT
            key = (form, choices, a_adapter, a_layout, b_adapter, b_layout, offsets)
        else:
            key, addresses, keepalive = (form, choices, len(tensors)), [], []
            for tensor in tensors:
                adapter, probe = READERS[type(tensor)]
                layout, address, held = probe(tensor)
                key += (adapter, layout, address & _MISALIGNMENT)
                addresses.append(address)
                keepalive.append(held)
        if out is not None:
            adapter, probe = READERS[type(out)]
            layout, address, held = probe(out)
            key += (adapter, layout, address & _MISALIGNMENT)
            tensors += (out,)
            addresses.append(address)
            keepalive.append(held)
    except ExchangeError:
        # Reading them again, by name, raises an error that says which tensor it was.
        read(form, operands, out, request or Request())
        raise
    prepared = _cache.get(key)
    if prepared is None:
        prepared = prepare(read(form, operands, out, request or Request()))
        _remember(key, prepared)
    if out is not None:
        prepared.guard.check(out, held, addresses)  # type: ignore[union-attr]
    return prepared.run(tensors, addresses, keepalive, scalars, stream)


def _remember(key: tuple[Any, ...], prepared: Prepared) -> None:
    with _cache_lock:
        _cache[key] = prepared
        evicted = _cache.pop(next(iter(_cache))) if len(_cache) > CACHE_SIZE else None
    del evicted


class Reading(NamedTuple):
    """A call whose tensors have been read and have passed every guard."""

    problem: Problem
    choices: Choices
    tensors: tuple[Any, ...]
    adapters: list[Adapter]
    addresses: list[int]
    keepalive: list[Any]
    guard: OutputGuard | None

    @property
    def result_adapter(self) -> Adapter:
        return self.adapters[-1] if self.guard else self.choices.like or self.adapters[0]


def read(
    form: Form, operands: Sequence[Any], out: Any, request: Request, *, layouts_only: bool = False
) -> Reading:
    """Read and check a call in full, raising errors in the order that the manual promises."""
    choices = request.choices
    keyed = dict(zip(choices.extras, request.extras, strict=True))
    if out is not None:
        keyed["out"] = out
    named = dict(zip(operand_names(form, len(operands)), operands, strict=True)) | keyed
    adapters, addresses, keepalive, specs = [], [], [], []
    for name, tensor in named.items():
        adapter = adapter_of(tensor)
        source = adapter.for_inspection(tensor) if layouts_only else tensor
        spec, address, held = _read_tensor(name, adapter, source)
        adapters.append(adapter)
        addresses.append(address)
        keepalive.append(held)
        specs.append(spec)
    count = len(operands)
    problem = pose(
        form, specs[:count], dict(zip(keyed, specs[count:], strict=True)), choices.settings
    )
    if choices.plan is not None:
        choices.plan.require_same_layouts(problem)
    guard = None if out is None else OutputGuard(problem, adapters[-1])
    if guard is not None:
        guard.check(out, keepalive[-1], addresses)
    return Reading(problem, choices, tuple(named.values()), adapters, addresses, keepalive, guard)


def rank_of(name: str, tensor: Any) -> int:
    adapter = adapter_of(tensor)
    try:
        return int(tensor.ndim)
    except Exception:
        return len(_read_tensor(name, adapter, tensor)[0].shape)


def _read_tensor(name: str, adapter: Adapter, tensor: Any) -> tuple[TensorSpec, int, Any]:
    try:
        layout, address, held = adapter.probe(tensor)
    except ExchangeError as error:
        raise type(error)(f"Cannot use {name}: {error}") from error.__cause__
    return adapter.describe(layout)._replace(alignment=alignment_of(address)), address, held


def schedule_for(reading: Reading) -> Schedule:
    problem, plan = reading.problem, reading.choices.plan
    model = model_of(problem.out.device)
    return (plan and plan.schedule_if_same(problem, model)) or schedule(problem, model)


def prepare(reading: Reading) -> Prepared:
    import logging

    steps = schedule_for(reading)
    logging.getLogger("layoutbridge").debug("new plan on %s\n%s", steps.backend, steps)
    run = make_runner(steps, reading.adapters, reading.result_adapter, reading.guard is not None)
    return Prepared(run, reading.guard, steps)
