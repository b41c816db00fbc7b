"""Run a schedule on a GPU, on the caller's stream and without the host ever waiting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layoutbridge.calls.running import Runner, reraise
from layoutbridge.core.imports import load
from layoutbridge.cuda import driver
from layoutbridge.engines import registry
from layoutbridge.engines.registry import Launch
from layoutbridge.exchange import ordering
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.schedule import Schedule


def prepare(schedule: Schedule, index: int) -> list[Launch]:
    if len(kernels := [step for step in schedule.launched if step.engine.compiles]) > 1:
        load(kernels[0].engine.launcher).build_side_by_side(kernels, index)
    with driver.entered(index), driver.outside_capture():
        return [registry.prepare(step, index) for step in schedule.launched]


def has_one_stream(adapters: Sequence[Adapter], result: Adapter, index: int) -> bool:
    """Whether one framework's stream already orders everything that a call touches."""
    with driver.entered(index), driver.outside_capture():
        return {*adapters} == {result} and result.current_stream(index) is not None


def cuda_runner(
    schedule: Schedule,
    prepared: Sequence[Launch],
    adapters: Sequence[Adapter],
    result: Adapter,
    index: int,
) -> Runner:
    spec, launches = schedule.problem.out, [launch.run for launch in prepared]
    allocate = result.allocator(spec) if schedule.problem.out_is_new else None
    # Steps run one after another, so they share one workspace, after the scratch buffers.
    offsets = (*schedule.scratch_offsets, schedule.scratch_bytes)
    size = schedule.scratch_bytes + max((launch.workspace for launch in prepared), default=0)
    one_stream = has_one_stream(adapters, result, index)
    streams_of = [adapter.current_stream for adapter in dict.fromkeys(adapters)]
    find_capture = ordering.capture_finder(result, adapters, index)
    context, current_context = driver.context(index), driver.cu.cuCtxGetCurrent
    current_stream, publish = result.current_stream, result.publish
    mark_written = result.mark_written

    def run(
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        asked: int | None,
    ) -> Any:
        if current_context()[1] != context and not driver.is_current(index):
            with driver.entered(index):
                return run(tensors, addresses, held, scalars, asked)
        scratch = None
        try:
            own = current_stream(index) or 0
            stream, lender = own if asked is None else asked, result
            if find_capture and asked is None and (other := find_capture()):
                stream = other.current_stream(index) or 0
                lender = result if stream == own else other
            if allocate is None:
                out = tensors[-1]
            else:
                out, address = allocate(own) if stream == own else new_result(lender, stream)
                addresses.append(address)
            if size:
                scratch, base = lender.scratch(size, index, stream)
                addresses += [base + offset for offset in offsets]
            uses = None
            if stream != own or (not one_stream and any(x(index) != own for x in streams_of)):
                uses = [*zip(adapters, tensors, held, strict=True)]
                ordering.acquire(uses, index, stream)
                if allocate is not None and stream != own:
                    ordering.follow(result, index, stream)
            for launch in launches:
                launch(addresses, scalars, stream)
            if uses is not None:
                if (
                    allocate is not None
                    and lender is result
                    and result.current_stream(index) is not None
                ):
                    uses.append((result, out, out))
                ordering.release(uses, index, stream, rejoin=asked is None)
            if allocate is None:
                mark_written(out, stream)
                return out
            return publish(out, stream) if lender is result else out
        except Exception as error:
            reraise(error)
        finally:
            # A traceback would keep it, perhaps for longer than its stream lives.
            del scratch

    def new_result(lender: Adapter, stream: int) -> tuple[Any, int]:
        """A result for a stream that is not its framework's current one."""
        assert allocate is not None
        if lender is result:
            with result.using_stream(stream, index):
                return allocate(stream)
        return ordering.result_in_graph(spec, result, lender, index, stream)

    return run
