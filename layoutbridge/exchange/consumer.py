"""What each framework can import without a copy, and the cheapest way to hand it over."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from layoutbridge.core.imports import load
from layoutbridge.core.layout import TensorSpec, cuda_index
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.tensor import Tensor

# Takes an address, the owner that keeps it valid, and whether the memory is read-only.
Importer = Callable[[int, object, bool], Any]


class Consumer:
    """The defaults serve a framework that takes a DLPack tensor through its adapter's ``wrap``."""

    title: str
    # Whether the framework refuses writes to memory that it imported as read-only.
    keeps_read_only = False

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        # For a device, the stream on which imported values must be ready.
        self.entry_stream: Callable[[int], int | None] = adapter.current_stream

    def require(self, spec: TensorSpec) -> None:
        """Refuse a device or a type that the framework cannot hold, even in a copy."""

    def obstacle(self, spec: TensorSpec) -> str | None:
        """Why the framework cannot share memory of this layout and alignment, if it cannot."""
        if spec.byte_swapped:
            return "it is byte-swapped"
        if spec.byte_strides:
            return "its strides are no whole number of elements"
        return None

    def importer(self, spec: TensorSpec) -> Importer:
        """On a GPU, the values are ready in the order of ``entry_stream``."""
        adapter, index = self.adapter, cuda_index(spec.device)

        def take(address: int, owner: object, readonly: bool) -> Any:
            tensor = Tensor(spec, address, owner, readonly=readonly and self.keeps_read_only)
            if index is None:
                return adapter.publish(tensor, None)
            from layoutbridge.cuda.driver import entered

            with entered(index):
                return adapter.publish(tensor, adapter.current_stream(index) or 0)

        return take

    def address_of(self, result: Any) -> int:
        return self.adapter.probe(result)[1]

    def keep_stream(self, index: int) -> Callable[[int], int | None]:
        """A way to get the stream that is current now, when the imported memory is released."""
        stream = self.adapter.current_stream(index)
        return lambda index: stream


def misalignment(spec: TensorSpec, needed: int, title: str) -> str | None:
    if spec.alignment >= needed or not spec.nbytes:
        return None
    return f"its address is aligned to {spec.alignment} bytes, and {title} needs {needed}"


def with_tame_strides(spec: TensorSpec) -> TensorSpec:
    """The same tensor with no negative stride on an axis that is never stepped along."""
    strides = (
        abs(s) if n == 1 or not spec.nbytes else s for n, s in zip(*spec.layout, strict=True)
    )
    return spec._replace(strides=tuple(strides))


@lru_cache(maxsize=64)
def consumer_of(adapter: Adapter) -> Consumer:
    folder = f"{__package__}.{adapter.name}"
    if type(adapter).__module__ == f"{folder}.adapter":
        consumer: Consumer = load(f"{folder}.consumer").CONSUMER(adapter)
        return consumer
    consumer = Consumer(adapter)
    # Unwrapped, the result is our own Tensor.
    consumer.keeps_read_only = type(adapter).wrap is Adapter.wrap
    consumer.title = adapter.name
    return consumer
