"""Give a tensor's memory to another framework: keep it alive and order the streams."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from layoutbridge.core.layout import CPU, TensorSpec, cuda_index
from layoutbridge.exchange import tensor
from layoutbridge.exchange.adapter import Adapter, CapsuleAdapter
from layoutbridge.exchange.consumer import Consumer, Importer

# Takes a tensor, its address, what keeps that valid, and whether it is read-only.
Sharer = Callable[[Any, int, Any, bool], Any]


def sharer(source: Adapter, spec: TensorSpec, consumer: Consumer) -> Sharer:
    """The consumer must have found no obstacle in ``spec``."""
    take, index = consumer.importer(spec), cuda_index(spec.device)
    if not spec.nbytes and index is None:
        share = _nothing(spec, take)
    elif index is not None:
        share = _between_streams(source, consumer, take, index)
    elif source.name == "torch":
        from layoutbridge.exchange.torch.source import fix_storage

        def share(x: Any, address: int, owner: Any, readonly: bool) -> Any:
            if owner.resizable():
                fix_storage(owner)
            return take(address, owner, readonly)
    else:

        def share(x: Any, address: int, owner: Any, readonly: bool) -> Any:
            return take(address, owner, readonly)

    return _consuming(share) if isinstance(source, CapsuleAdapter) else share


def _nothing(spec: TensorSpec, take: Importer) -> Sharer:
    """An empty tensor may be at NULL or misaligned, which some frameworks refuse."""
    block = tensor.empty(spec._replace(device=CPU))
    return lambda x, address, owner, readonly: take(block.address, block, readonly)


def _between_streams(source: Adapter, consumer: Consumer, take: Importer, index: int) -> Sharer:
    from layoutbridge.cuda.driver import on_device
    from layoutbridge.cuda.keepalive import Loan
    from layoutbridge.exchange.ordering import acquire

    producers, consumers = source.current_stream, consumer.entry_stream

    def share(x: Any, address: int, owner: Any, readonly: bool) -> Any:
        then = consumers(index) or 0
        if producers(index) != then:
            on_device(index, acquire, ((source, x, owner),), index, then)
            owner = Loan(owner, index, consumer.keep_stream(index), source.keeper(index))
        return take(address, owner, readonly)

    return share


def _consuming(share: Sharer) -> Sharer:
    from layoutbridge.exchange.capsules import consume

    def share_capsule(x: Any, address: int, owner: Any, readonly: bool) -> Any:
        # A refusal leaves the capsule usable, so it is consumed last.
        twins: list[Any] = []
        result = share(x, address, twins, readonly)
        twins.append(consume(x))
        return result

    return share_capsule
