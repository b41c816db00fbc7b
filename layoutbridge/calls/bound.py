"""A plan whose tensors are fixed, and are only checked for having changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from layoutbridge.calls import fast
from layoutbridge.calls.options import Request
from layoutbridge.calls.preparing import prepare
from layoutbridge.calls.reading import Reading
from layoutbridge.core.memory import descriptors_of
from layoutbridge.errors import ExchangeError


def bound(reading: Reading, request: Request) -> Callable[[], Any]:
    prepared, tensors, out = prepare(reading), reading.tensors, reading.tensors[-1]
    names = [operand.name for operand in reading.problem.operands]
    if copied := reading.problem.settings.copied:
        name, reason = copied[0]
        raise ExchangeError(f"Cannot bind {name}, as a call would read an old copy: {reason}.")

    def plainly() -> Any:
        addresses = reading.addresses.copy()
        return prepared.run(tensors, addresses, reading.keepalive, request.scalars, request.stream)

    run = fast.fixed(reading, prepared.schedule, request, plainly) or plainly
    watched = [
        (adapter.watch(tensor, written=name == "out" and tensor is out), name)
        for name, adapter, tensor in zip(names, reading.adapters, tensors, strict=False)
    ]

    def call() -> Any:
        for is_unchanged, name in watched:
            if not is_unchanged():
                raise _changed(reading, names.index(name))
        return run()

    if all(type(tensor) is np.ndarray for tensor in tensors):
        return _on_arrays(tensors, run, call)
    adapter, *others = {*reading.adapters}
    if others or (are_unchanged := adapter.watch_all(tensors)) is None:
        return call
    return lambda: run() if are_unchanged() else call()


def _on_arrays(
    arrays: Sequence[Any], run: Callable[[], Any], checked: Callable[[], Any]
) -> Callable[[], Any]:
    """Comparing the bytes of NumPy's descriptors takes a third as long as reading attributes."""
    (fields, axes), join = descriptors_of(arrays), b"".join
    # ``checked`` holds the arrays and their types, so nothing else can come to lie where they do.
    old_fields, old_axes = join(fields), join(axes)

    def call() -> Any:
        if join(fields) == old_fields and join(axes) == old_axes:
            return run()
        return checked()

    return call


def _changed(reading: Reading, slot: int) -> ExchangeError:
    name = reading.problem.operands[slot].name
    try:
        reading.adapters[slot].probe(reading.tensors[slot])
    except ExchangeError as error:
        cause = f" Now {error}"
    else:
        cause = ""
    return ExchangeError(
        f"{name} has moved, been freed, or changed its layout, type or writability since bind."
        f"{cause} Bind the plan again."
    )
