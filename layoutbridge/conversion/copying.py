"""Copy a tensor, bit for bit, into compact memory of a framework's own, on any device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core import memory
from layoutbridge.core.dtypes import named, to_numpy
from layoutbridge.core.layout import CPU, TensorSpec, alignment_of, compact_strides, cuda_index
from layoutbridge.exchange import tensor
from layoutbridge.exchange.adapter import Adapter

# From this size on, a copy on the host is worth planning.
_THREADED_BYTES = 256 << 10


class Source(NamedTuple):
    """A tensor as its adapter read it."""

    x: Any
    adapter: Adapter
    spec: TensorSpec
    address: int
    held: Any

    @property
    def uses(self) -> tuple[tuple[Adapter, Any, Any]]:
        return ((self.adapter, self.x, self.held),)


def compact(spec: TensorSpec, device: str) -> TensorSpec:
    return TensorSpec(spec.shape, compact_strides(spec.shape), spec.dtype, device)


def copy(source: Source, target: Adapter, device: str) -> Any:
    """A copy on one GPU is queued on the target's stream. One between devices is waited for."""
    spec, index = compact(source.spec, device), cuda_index(device)
    allocate = target.allocator(spec)
    with _entered(index):
        stream = None if index is None else target.current_stream(index) or 0
        if index is not None and device == source.spec.device:
            from layoutbridge.exchange import ordering

            find_capture = ordering.capture_finder(target, [source.adapter], index)
            lender = find_capture() if find_capture else None
            if lender is not None and (captured := lender.current_stream(index) or 0) != stream:
                result, address = ordering.result_in_graph(spec, target, lender, index, captured)
                if spec.nbytes:
                    _pack(source, address, captured)
                return result
        result, address = allocate(stream or 0)
        if spec.nbytes:
            (_pack if device == source.spec.device else _move)(source, address, stream)
        return target.publish(result, stream)


def _entered(index: int | None) -> AbstractContextManager[Any]:
    if index is None:
        return nullcontext()
    from layoutbridge.cuda.driver import entered

    return entered(index)


def _is_compact(spec: TensorSpec) -> bool:
    plain = not (spec.conjugated or spec.negated or spec.byte_swapped or spec.byte_strides)
    return plain and spec.layout.is_compact


def _pack(source: Source, address: int, stream: int | None) -> None:
    """Write the elements in row-major order at an address on their own device."""
    spec = source.spec
    if stream is None and spec.nbytes >= _THREADED_BYTES and not spec.byte_swapped:
        _gather(source, address, None)
        return
    if stream is None:
        dtype = to_numpy(spec.dtype)
        stored = dtype.newbyteorder() if spec.byte_swapped else dtype
        values = memory.view(source.address, *spec.byte_layout, stored)
        np.copyto(memory.view(address, *compact(spec, CPU).byte_layout, dtype), values)
        return
    from layoutbridge.cuda import driver, streams
    from layoutbridge.exchange import ordering

    index = cuda_index(spec.device) or 0
    ordering.acquire(source.uses, index, stream)
    if _is_compact(spec):
        driver.check(driver.cu.cuMemcpyAsync(address, source.address, spec.nbytes, stream))
    else:
        _gather(source, address, stream)
    ordering.release(source.uses, index, stream, rejoin=True)
    if source.adapter.current_stream(index) is None:
        # A producer that names no stream overwrites its tensor on the default one.
        streams.order(stream, 0)


def _gather(source: Source, address: int, stream: int | None) -> None:
    """Repack by a plan. Moving integers keeps every bit, whatever the type or the alignment."""
    from layoutbridge.calls import dispatch
    from layoutbridge.calls.options import Request

    spec = source.spec
    shape, strides = spec.canonical().byte_layout
    size = alignment_of(source.address, spec.dtype.itemsize, *strides, limit=8)
    axes = [(n, stride // size) for n, stride in zip(shape, strides, strict=True) if n > 1]
    shape, strides = zip(*axes, (spec.dtype.itemsize // size, 1), strict=True)
    words = TensorSpec(shape, strides, named(f"int{8 * size}"), spec.device)
    x = tensor.Tensor(words, source.address, None)
    out = tensor.Tensor(compact(words, spec.device), address, None)
    # Going below einsum keeps the caller's default options away from this copy.
    dispatch.call("...->...", (x,), out, Request(stream=stream))


def _move(source: Source, address: int, stream: int | None) -> None:
    """Copy to another device. ``stream`` is the destination's, if that is a GPU."""
    from layoutbridge.cuda.driver import check, cu
    from layoutbridge.exchange.ordering import acquire

    spec, index = source.spec, cuda_index(source.spec.device)
    with _entered(index):
        own = None if index is None else source.adapter.current_stream(index) or 0
        start = source.address
        if not _is_compact(spec):
            staged = tensor.empty(compact(spec, spec.device), own or 0)
            start = staged.address
            _pack(source, start, own)
        elif own is not None:
            acquire(source.uses, index or 0, own)
        if stream is None:
            check(cu.cuMemcpyAsync(address, start, spec.nbytes, own))
        if own is not None:
            check(cu.cuStreamSynchronize(own))
    if stream is not None:
        check(cu.cuMemcpyAsync(address, start, spec.nbytes, stream))
        # The caller is free to overwrite or drop the source once this returns.
        check(cu.cuStreamSynchronize(stream))
