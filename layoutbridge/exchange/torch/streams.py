"""torch's CUDA streams, and its allocator's own way to wait for another stream."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch

from layoutbridge.core.dtypes import UINT8, DType
from layoutbridge.core.layout import cuda_index
from layoutbridge.exchange.stream_rules import Keeper, StreamRules
from layoutbridge.exchange.torch import private


@cache
def empty_on(device: str) -> Callable[[Any, Any, Any], Any]:
    """The quickest function that makes a tensor from a shape, strides and a dtype."""
    if (index := cuda_index(device)) is None:
        return private.empty_on_host
    torch.cuda.init()

    def empty(shape: Any, strides: Any, dtype: Any) -> Any:
        if private.current_device() == index:
            return private.empty_on_cuda(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=index)

    return private.empty_on_cuda if torch.cuda.device_count() == 1 else empty


class TorchStreams(StreamRules):
    can_capture = True
    current_stream: Any = staticmethod(private.current_stream)

    @staticmethod
    def permuted(x: Any, order: tuple[int, ...]) -> tuple[Any, int]:
        copy = torch.permute_copy(x, order)
        return copy, copy.data_ptr()

    @cache  # noqa: B019
    def quick_allocator(self, dtype: DType, device: str) -> Callable[..., tuple[Any, int]]:
        native, empty = getattr(torch, dtype), empty_on(device)

        def allocate(shape: Any, strides: Any, stream: int) -> tuple[Any, int]:
            result = empty(shape, strides, native)
            return result, result.data_ptr()

        return allocate

    def using_stream(self, stream: int, index: int) -> AbstractContextManager[Any]:
        if stream == 0:
            return torch.cuda.stream(torch.cuda.default_stream(index))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, index))

    def scratch(self, size: int, index: int, stream: int) -> tuple[Any, int]:
        if stream == self.current_stream(index):
            return self.quick_allocator(UINT8, f"cuda:{index}")((size,), (1,), stream)
        with self.using_stream(stream, index):
            return self.scratch(size, index, stream)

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
