"""Run a schedule: allocate, order streams, launch each step, and hand the result over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from layoutbridge import backends
from layoutbridge.errors import BackendError, LayoutBridgeError, OptionError, OutOfMemoryError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.numpy import address_of
from layoutbridge.layout import cuda_index
from layoutbridge.planning.planner import SCRATCH_ALIGNMENT, Schedule

# Takes the tensors, their addresses (a list that it extends), what keeps those valid, the
# scalars, and a stream or None. Returns the result.
Runner = Callable[[Sequence[Any], list[int], Any, tuple[complex, ...], int | None], Any]


def make_runner(
    schedule: Schedule, adapters: Sequence[Adapter], result: Adapter, has_out: bool
) -> Runner:
    """``adapters`` are those of the tensors, of which ``out`` is the last if there is one."""
    index = cuda_index(schedule.problem.out.device)
    try:
        if index is None:
            return _host_runner(schedule, result, has_out)
        from layoutbridge.calls.cuda_runner import cuda_runner

        return cuda_runner(schedule, adapters, result, has_out, index)
    except Exception as error:
        reraise(error)


def reraise(error: Exception) -> NoReturn:
    """Raise a library's failure as one of our errors."""
    if isinstance(error, LayoutBridgeError | Warning | FloatingPointError):
        raise error
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or any(
        sign in text.lower() for sign in ("out of memory", "outofmemory", "allocate memory")
    ):
        raise OutOfMemoryError(f"Memory for this call ran out. {text}") from error
    raise BackendError(f"A library failed during this call. {text}") from error


def _host_runner(schedule: Schedule, result: Adapter, has_out: bool) -> Runner:
    allocate = None if has_out else result.allocator(schedule.problem.out)
    launches = [backends.prepare(step, None).run for step in schedule.steps]
    size, offsets = schedule.scratch_bytes, schedule.scratch_offsets

    def run(
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        stream: int | None,
    ) -> Any:
        if stream is not None:
            raise OptionError("stream= applies to CUDA tensors, but these are on cpu. Omit it.")
        try:
            if allocate is None:
                out = tensors[-1]
            else:
                out, address = allocate(0)
                addresses.append(address)
            if offsets:
                scratch = np.empty(size + SCRATCH_ALIGNMENT, np.uint8)
                base = address_of(scratch)
                base += -base % SCRATCH_ALIGNMENT
                addresses += [base + offset for offset in offsets]
            # NaN and infinity are results like any other, on every backend.
            with np.errstate(all="ignore"):
                for launch in launches:
                    launch(addresses, scalars, 0)
            if allocate is not None:
                return result.publish(out, None)
            result.mark_written(out, None)
            return out
        except Exception as error:
            reraise(error)

    return run
