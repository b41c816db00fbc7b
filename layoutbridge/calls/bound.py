"""The cheapest callable for a plan whose tensors are fixed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from layoutbridge.calls import dispatch
from layoutbridge.calls.options import Request
from layoutbridge.calls.runners import fixed_product
from layoutbridge.core.layout import cuda_index
from layoutbridge.errors import ExchangeError


def bound(
    reading: dispatch.Reading, prepared: dispatch.Prepared, request: Request
) -> Callable[[], Any]:
    tensors, addresses, keepalive = reading.tensors, reading.addresses, reading.keepalive
    schedule, adapters, scalars = prepared.schedule, reading.adapters, request.scalars
    out = tensors[-1]

    def plainly() -> Any:
        return prepared.run(tensors, addresses.copy(), keepalive, scalars, request.stream)

    fixed = None
    # With every address known, a lone step can have its arguments made once.
    if request.stream is None and reading.guard is not None:
        if (index := cuda_index(schedule.problem.out.device)) is None:
            fixed = fixed_product(schedule, adapters, out, addresses)
        else:
            from layoutbridge.calls.cuda_runner import fixed_kernel

            fixed = fixed_kernel(schedule, adapters, out, addresses, scalars, index, plainly)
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
        return fixed() if fixed else plainly()

    return call
