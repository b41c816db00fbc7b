"""Order work on one CUDA stream with the frameworks whose tensors it uses.

The device must be current. The host never waits.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

from layoutbridge.core.layout import TensorSpec
from layoutbridge.cuda import streams
from layoutbridge.errors import BackendError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.consumer import consumer_of
from layoutbridge.exchange.registry import adapter_named

# A tensor with its adapter, and what keeps its memory valid.
Use = tuple[Adapter, Any, Any]


def acquire(uses: Iterable[Use], index: int, stream: int) -> None:
    """Make ``stream`` wait for the values of these tensors."""
    awaited = {stream}
    for adapter, x, _ in uses:
        own = adapter.current_stream(index)
        if own is None:
            adapter.precede(x, stream)
        elif own not in awaited and not adapter.is_ready(x):
            awaited.add(own)
            streams.order(own, stream)


def release(uses: Iterable[Use], index: int, stream: int, rejoin: bool) -> None:
    """Keep their frameworks from reusing the memory before the work now on ``stream`` has ended.

    With ``rejoin`` each framework's stream waits, so that it may also overwrite the tensor. That
    would serialise the streams that a caller names.
    """
    joined = {stream}
    for adapter, x, held in uses:
        own = adapter.current_stream(index)
        if own is None:
            adapter.keeper(index)((x, held), stream)
        elif own not in joined:
            if rejoin:
                joined.add(own)
                streams.order(stream, own)
            else:
                adapter.keeper(index)(held, stream)


def capturer(frameworks: Iterable[Adapter], index: int) -> Adapter | None:
    """The framework whose current stream is being captured. Work on another would be left out."""
    for adapter in frameworks:
        if (stream := adapter.current_stream(index)) and streams.is_capturing(stream):
            return adapter
    return None


def may_capture(frameworks: Iterable[Adapter]) -> list[Adapter]:
    """Those of a call's frameworks that capture graphs, and torch if the program uses it."""
    torch = sys.modules.get("torch")
    around = [adapter_named("torch")] if torch and torch.cuda.is_initialized() else []
    return [x for x in dict.fromkeys([*frameworks, *around]) if x.can_capture]


def foreign_capture_test(adapter: Adapter, index: int) -> Callable[[], object] | None:
    """For a call within one framework: whether another one is capturing, if any could be."""
    others = [x for x in may_capture([]) if x is not adapter]
    return (lambda: capturer(others, index)) if others else None


def follow(adapter: Adapter, index: int, stream: int) -> None:
    """Make ``stream`` wait until memory that a framework has just allocated is free."""
    if (own := adapter.current_stream(index)) is not None:
        streams.order(own, stream)


def result_in_graph(
    spec: TensorSpec, result: Adapter, lender: Adapter, index: int, stream: int
) -> tuple[Any, int]:
    """A tensor of one framework, in memory that another keeps for the graph it captures."""
    if result.name == "jax":
        raise BackendError(
            f"{lender.name} is capturing a CUDA graph, whose replays would overwrite an immutable "
            f"JAX result. Pass like={lender.name!r}."
        )
    block, address = lender.lasting_memory(spec.nbytes, index, stream)
    return consumer_of(result).importer(spec)(address, block, False), address
