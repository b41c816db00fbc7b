"""The cheapest callable for a plan whose tensors are fixed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from layoutbridge.calls import dispatch
from layoutbridge.calls.options import Request
from layoutbridge.calls.runners import fixed_product
from layoutbridge.errors import ExchangeError


def bound(
    reading: dispatch.Reading, prepared: dispatch.Prepared, request: Request
) -> Callable[[], Any]:
    tensors, addresses, holds = reading.tensors, reading.addresses, reading.holds
    run, scalars, stream = prepared.run, request.scalars, request.stream
    # Work that is all on the host can have its arrays made once.
    fixed = None
    if stream is None and reading.guard is not None:
        fixed = fixed_product(prepared.schedule, reading.adapters, tensors[-1], addresses)
    watched = [
        (reader, address, name)
        for name, adapter, tensor, address in zip(
            reading.problem.tensors, reading.adapters, tensors, addresses, strict=False
        )
        if (reader := adapter.address_reader(tensor)) is not None
    ]

    def call() -> Any:
        for reader, address, name in watched:
            if reader() != address:
                raise ExchangeError(
                    f"The memory of {name} has moved or been freed since bind. Bind the plan again."
                )
        return fixed() if fixed else run(tensors, addresses.copy(), holds, scalars, stream)

    return call
