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


def capture_finder(
    result: Adapter, adapters: Iterable[Adapter], index: int
) -> Callable[[], Adapter | None] | None:
    """A way to find the framework, other than the result's, whose current stream is being captured.

    Work on another stream would be left out of its graph. torch counts even if it holds none of the
    tensors. ``None`` means that there can be no such framework.
    """
    others = [x for x in dict.fromkeys(adapters) if x.can_capture and x is not result]
    if result.name == "torch" and not others:
        return None
    asks_torch = all(x.name != "torch" for x in (result, *others))

    def find() -> Adapter | None:
        torch = asks_torch and sys.modules.get("torch")
        around = torch and getattr(torch, "cuda", None) and torch.cuda.is_initialized()
        for adapter in (*others, adapter_named("torch")) if around else others:
            if (stream := adapter.current_stream(index)) and streams.is_capturing(stream):
                return adapter
        return None

    return find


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
