"""Run a schedule: allocate, order streams, launch each step, and hand the result over."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutbridge.calls.running import Runner, quiet, reraise
from layoutbridge.core import pages
from layoutbridge.core.imports import load
from layoutbridge.core.layout import cuda_index
from layoutbridge.core.memory import address_of
from layoutbridge.engines import registry
from layoutbridge.engines.registry import Launch, Unavailable
from layoutbridge.errors import OptionError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.schedule import Schedule
from layoutbridge.planning.scratch import SCRATCH_ALIGNMENT


def make_runner(
    schedule: Schedule, adapters: Sequence[Adapter], result: Adapter
) -> tuple[Runner, list[Launch]]:
    """A runner for tensors with these adapters, and the launches that it runs."""
    index = cuda_index(schedule.problem.out.device)
    try:
        if index is None:
            launches = [registry.prepare(step, None) for step in schedule.launched]
            run = _host_runner(schedule, launches, result)
        else:
            cuda = load("layoutbridge.calls.cuda_runner")
            launches = cuda.prepare(schedule, index)
            run = cuda.cuda_runner(schedule, launches, adapters, result, index)
    except Unavailable:
        raise
    except Exception as error:
        reraise(error)
    return run, launches


def _host_runner(schedule: Schedule, prepared: Sequence[Launch], result: Adapter) -> Runner:
    allocate = result.allocator(schedule.problem.out) if schedule.problem.out_is_new else None
    launches = [launch.run for launch in prepared]
    size, offsets = schedule.scratch_bytes, schedule.scratch_offsets
    publish, mark_written = result.publish, result.mark_written
    advised = pages.advised_bytes(schedule.problem.out.nbytes)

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
                if advised:
                    pages.advise(address, advised)
            if offsets:
                scratch = np.empty(size + SCRATCH_ALIGNMENT, np.uint8)
                base = address_of(scratch)
                base += -base % SCRATCH_ALIGNMENT
                addresses += [base + offset for offset in offsets]
            for launch in launches:
                quiet().run(launch, addresses, scalars, 0)
            if allocate is not None:
                return publish(out, None)
            mark_written(out, None)
            return out
        except Exception as error:
            reraise(error)

    return run
