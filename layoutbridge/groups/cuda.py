"""Run a table of pairs on a GPU, on the caller's stream and without the host ever waiting."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from layoutbridge.calls.options import Request
from layoutbridge.core.memory import address_of
from layoutbridge.cuda import driver
from layoutbridge.engines import registry
from layoutbridge.exchange import ordering
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.step import Step


def prepare(step: Step, index: int) -> registry.Run:
    with driver.entered(index), driver.outside_capture():
        return registry.prepare(step, index).run


def is_captured_by_another(result: Adapter, adapters: Iterable[Adapter], index: int) -> bool:
    """Results in another framework's graph need its memory, which only single calls arrange."""
    if (find := ordering.capture_finder(result, adapters, index)) is None:
        return False
    with driver.entered(index):
        return bool(find())


def run(
    launch: registry.Run,
    table: Any,
    result: Adapter,
    adapters: set[Adapter],
    uses: Callable[[], list[ordering.Use]],
    allocate: Callable[[int], list[Any]],
    hand_over: Callable[[list[Any], int], Any],
    request: Request,
    index: int,
) -> Any:
    """``uses`` lists the given tensors. It is called only if their streams need ordering."""
    with driver.entered(index):
        own = result.current_stream(index)
        stream = (own or 0) if request.stream is None else request.stream
        if stream == (own or 0):
            made = allocate(stream)
        else:
            with result.using_stream(stream, index):
                made = allocate(stream)
        _scratch, room = result.scratch(table.nbytes, index, stream)
        used = uses() if any(x.current_stream(index) != stream for x in {result, *adapters}) else []
        ordering.acquire(used, index, stream)
        if made and stream != (own or 0):
            ordering.follow(result, index, stream)
        launch([address_of(table), table.shape[1], room], request.scalars, stream)
        if used and own is not None:
            used += [(result, x, x) for x in made]
        ordering.release(used, index, stream, rejoin=request.stream is None)
        return hand_over(made, stream)
