"""Read a call's tensors in full and check them, in the order that the manual promises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from layoutbridge.calls.guards import OutputGuard
from layoutbridge.calls.options import Choices, Request
from layoutbridge.core.layout import TensorSpec, alignment_of
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.adapter import Adapter, Probe
from layoutbridge.exchange.registry import adapter_of
from layoutbridge.problem.problem import Form, Problem, operand_names, pose


class Reading(NamedTuple):
    """A call whose tensors have passed every guard. Lists are in the order of the slots.

    ``result`` is the adapter of the result's framework.
    """

    problem: Problem
    choices: Choices
    tensors: tuple[Any, ...]
    adapters: list[Adapter]
    addresses: list[int]
    keepalive: list[Any]
    guard: OutputGuard | None
    result: Adapter


def read(
    form: Form,
    operands: Sequence[Any],
    out: Any,
    request: Request,
    *,
    layouts_only: bool = False,
    names: Sequence[str] = (),
    pose: Callable[..., Problem] = pose,
) -> Reading:
    """A call that is no contraction gives its operands' ``names``, and its own ``pose``."""
    choices, count = request.choices, len(operands)
    keyed = dict(zip(choices.extras, request.extras, strict=True))
    if out is not None:
        keyed["out"] = out
    named = dict(zip(names or operand_names(form, count), operands, strict=True)) | keyed
    adapters, addresses, keepalive, specs, copied = [], [], [], [], []
    for name, tensor in named.items():
        adapter = adapter_of(tensor)
        key, address, held = _probe(
            name, adapter, adapter.for_inspection(tensor) if layouts_only else tensor
        )
        adapters.append(adapter)
        addresses.append(address)
        keepalive.append(held)
        specs.append(adapter.describe(key)._replace(alignment=alignment_of(address)))
        if reason := adapter.why_copied(key):
            copied.append((name, reason))
    result = adapters[-1] if out is not None else choices.like or home_of(adapters[:count])
    settings = choices.settings
    settings = settings._replace(rules=result.rules, copied=(*settings.copied, *copied))
    keyed_specs: dict[str, TensorSpec] = dict(zip(keyed, specs[count:], strict=True))
    same_memory = count == 2 and addresses[0] == addresses[1] and specs[0].nbytes > 0
    problem = pose(form, specs[:count], keyed_specs, settings, same_memory)
    if choices.plan is not None:
        choices.plan.require_same_layouts(problem)
    guard = None if out is None else OutputGuard(problem, result)
    if guard is not None:
        guard.check(out, keepalive[-1], addresses)
    tensors = tuple(named.values())
    return Reading(problem, choices, tensors, adapters, addresses, keepalive, guard, result)


def home_of(adapters: Sequence[Adapter]) -> Adapter:
    """The result's framework: that of the first operand which belongs to one."""
    return next((x for x in adapters if x.is_framework), adapters[0] if adapters else Adapter())


def _probe(name: str, adapter: Adapter, tensor: Any) -> Probe:
    try:
        return adapter.probe(tensor)
    except ExchangeError as error:
        raise type(error)(f"Cannot use {name}: {error}") from error.__cause__
