"""Run a schedule on a GPU, on the caller's stream and without the host ever waiting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from layoutbridge.calls.runners import Runner, reraise
from layoutbridge.cuda import driver, keepalive, streams
from layoutbridge.engines import registry as backends
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.schedule import Schedule


def cuda_runner(
    schedule: Schedule, adapters: Sequence[Adapter], result: Adapter, has_out: bool, index: int
) -> Runner:
    allocate = None if has_out else result.allocator(schedule.problem.out)
    with driver.entered(index), driver.outside_capture():
        prepared = [backends.prepare(step, index) for step in schedule.steps]
        streamless = [i for i, x in enumerate(adapters) if x.current_stream(index) is None]
    launches = [launch.run for launch in prepared]
    # Steps run one after another, so they share one workspace, after the scratch buffers.
    offsets = (*schedule.scratch_offsets, schedule.scratch_bytes)
    size = schedule.scratch_bytes + max((launch.workspace for launch in prepared), default=0)
    frameworks = list(dict.fromkeys([result, *adapters]))
    one_stream = len(frameworks) == 1 and not streamless
    context, current_context = driver.context(index), driver.cu.cuCtxGetCurrent
    current_stream, publish, mark_written = (
        result.current_stream,
        result.publish,
        result.mark_written,
    )

    def run(
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        asked: int | None,
    ) -> Any:
        if current_context()[1] != context:
            with driver.entered(index):
                return run(tensors, addresses, held, scalars, asked)
        scratch = None
        try:
            stream = own = current_stream(index) or 0
            if asked is not None and asked != own:
                stream = asked
                with result.using_stream(stream, index):
                    out, scratch = reserve(tensors, addresses, stream)
            else:
                out, scratch = reserve(tensors, addresses, stream)
            if one_stream and stream == own:
                for launch in launches:
                    launch(addresses, scalars, stream)
            else:
                launch_among_streams(
                    tensors, (out, held), addresses, scalars, stream, asked is None
                )
            if allocate is not None:
                return publish(out, stream)
            mark_written(out, stream)
            return out
        except Exception as error:
            reraise(error)
        finally:
            # A traceback would keep it, perhaps for longer than its stream lives.
            del scratch

    def reserve(tensors: Sequence[Any], addresses: list[int], stream: int) -> tuple[Any, Any]:
        if allocate is None:
            out = tensors[-1]
        else:
            out, address = allocate(stream)
            addresses.append(address)
        if not size:
            return out, None
        scratch, base = result.scratch(size, index, stream)
        addresses += [base + offset for offset in offsets]
        return out, scratch

    def launch_among_streams(
        tensors: Sequence[Any],
        held: Any,
        addresses: list[int],
        scalars: tuple[complex, ...],
        stream: int,
        rejoin: bool,
    ) -> None:
        others = set()
        for adapter in frameworks:
            if (other := adapter.current_stream(index)) is not None and other != stream:
                others.add(other)
        for other in others:
            streams.order(other, stream)
        for i in streamless:
            adapters[i].precede(tensors[i], stream)
        for launch in launches:
            launch(addresses, scalars, stream)
        # A framework frees and overwrites memory in the order of its own stream. Making that
        # wait would serialise the streams that a caller names, so their tensors are held instead.
        if rejoin:
            for other in others:
                streams.order(stream, other)
        if streamless or (others and not rejoin):
            keepalive.hold((tensors, held), stream)

    if allocate is None or size or len(launches) != 1 or not one_stream:
        return run
    (alone,) = launches

    # One launch into a new result is the commonest small product, so it skips all the above.
    def run_alone(
        tensors: Sequence[Any],
        addresses: list[int],
        held: Any,
        scalars: tuple[complex, ...],
        asked: int | None,
    ) -> Any:
        if asked is not None or current_context()[1] != context:
            return run(tensors, addresses, held, scalars, asked)
        try:
            stream = current_stream(index) or 0
            out, address = allocate(stream)
            addresses.append(address)
            alone(addresses, scalars, stream)
            return publish(out, stream)
        except Exception as error:
            reraise(error)

    return run_alone


def fixed_kernel(
    schedule: Schedule,
    adapters: Sequence[Adapter],
    out: Any,
    addresses: Sequence[int],
    scalars: tuple[complex, ...],
    index: int,
    otherwise: Callable[[], Any],
) -> Callable[[], Any] | None:
    """Run a schedule of one kernel of ours on tensors that never move. Others give ``None``."""
    lone = [step.engine for step in schedule.steps] == ["triton"] and not schedule.scratch_bytes
    current_stream, mark_written = adapters[-1].current_stream, adapters[-1].mark_written
    if not lone or len(set(adapters)) > 1:
        return None
    from layoutbridge.engines.gpu.triton.launch import as_graph

    with driver.entered(index), driver.outside_capture():
        if current_stream(index) is None:
            return None
        graph = as_graph(schedule.steps[0], index, addresses, scalars)
    context, cu = driver.context(index), driver.cu

    def run() -> Any:
        stream = current_stream(index)
        # One graph cannot be launched into the capture of another.
        if cu.cuCtxGetCurrent()[1] != context or (stream and streams.is_capturing(stream)):
            return otherwise()
        with graph.lock:
            status = cu.cuGraphLaunch(graph.handle, stream)
        if status[0]:
            driver.check(status)
        mark_written(out, stream)
        return out

    return run
