"""The general path of a call on memory: find it prepared or prepare it, guard it, and run it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layoutbridge.calls import cache, scopes
from layoutbridge.calls.by_rule.prepare import by_rule, into_out
from layoutbridge.calls.fast import MISALIGNMENT
from layoutbridge.calls.integration import require_memory
from layoutbridge.calls.options import DEFAULTS, Request
from layoutbridge.core.imports import load
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.registry import READERS
from layoutbridge.problem.problem import Form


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
    if request is not DEFAULTS and (request.choices.plan or request.choices.settings.op):
        require_memory(tensors)
    try:
        key, addresses, keepalive = probed(tensors, key)
    except ExchangeError:
        # Reading them again, by name, raises an error that says which tensor it was.
        _read(form, operands, out, request)
        raise
    key += (len(operands) == 2 and addresses[0] == addresses[1],)
    prepared: Any = cache.PREPARED.get(key)
    if prepared is None and operands and (prepared := (by_rule if out is None else into_out)(key)):
        cache.remember(key, prepared, prepared.nbytes)
    if prepared is None:
        reading = _read(form, operands, out, request)
        # An operand that is copied when it is read has a new address each time.
        addresses, keepalive = reading.addresses, reading.keepalive
        prepared = load("layoutbridge.calls.preparing").prepare(reading)
        if key[5:-1:3] == tuple([address & MISALIGNMENT for address in addresses]):
            cache.remember(key, prepared, prepared.nbytes)
    elif prepared.guard is not None:
        prepared.guard.check(out, keepalive[-1], addresses)
    scalars = request.scalars if request.progress is None else request.reporting()
    result = prepared.run(tensors, addresses, keepalive, scalars, request.stream)
    if observe is not None:
        observe(form, request, prepared)
    return result


def probed(
    tensors: Sequence[Any], key: tuple[Any, ...]
) -> tuple[tuple[Any, ...], list[int], list[Any]]:
    """``key`` with each tensor's layout added, their addresses, and what keeps those valid."""
    addresses, keepalive = [], []
    for tensor in tensors:
        adapter, probe = READERS[type(tensor)]
        layout, address, held = probe(tensor)
        key += (adapter, layout, address & MISALIGNMENT)
        addresses.append(address)
        keepalive.append(held)
    return key, addresses, keepalive


def _read(form: Form, operands: tuple[Any, ...], out: Any, request: Request) -> Any:
    """The planner loads only now, as many programs need nothing but rules."""
    return load("layoutbridge.calls.reading").read(form, operands, out, request)
