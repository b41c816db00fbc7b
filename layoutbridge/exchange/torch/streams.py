"""torch's CUDA streams, and its allocator's own way to wait for another stream."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from layoutbridge.exchange.stream_rules import Keeper, StreamRules


def _current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


class TorchStreams(StreamRules):
    can_capture = True
    # The public route builds a Stream object, at twenty times the cost.
    current_stream = staticmethod(getattr(torch._C, "_cuda_getCurrentRawStream", _current_stream))

    def using_stream(self, stream: int, index: int) -> AbstractContextManager[Any]:
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(index))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, index))

    def scratch(self, size: int, index: int, stream: int) -> tuple[Any, int]:
        own = stream == self.current_stream(index)
        with nullcontext() if own else self.using_stream(stream, index):
            block = torch.empty(size, dtype=torch.uint8, device=index)
        return block, block.data_ptr()

    def keeper(self, index: int) -> Keeper:
        return partial(_record, index)


@cache
def _relay(index: int) -> Any:
    from layoutbridge.cuda import streams

    return torch.cuda.ExternalStream(streams.new_stream(index), index)


def _record(index: int, held: Any, stream: int) -> None:
    """``record_stream``, through a stream of ours: the caller's may be gone when torch frees."""
    from layoutbridge.cuda import keepalive, streams

    if streams.is_capturing(stream):
        return
    storage = held.untyped_storage() if isinstance(held, torch.Tensor) else held
    # Only memory that torch allocated can be resized, and it ignores a record on any other.
    if not (isinstance(storage, torch.UntypedStorage) and storage.resizable()):
        keepalive.hold(held, stream)
        return
    relay = _relay(index)
    streams.order(stream, relay.cuda_stream)
    torch.empty(0, dtype=torch.uint8, device=index).set_(storage).record_stream(relay)
