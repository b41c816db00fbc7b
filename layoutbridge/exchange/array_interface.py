"""Objects, such as Numba's device arrays, that have only ``__cuda_array_interface__``."""

from __future__ import annotations

from operator import index
from typing import Any

import numpy as np

from layoutbridge.core.layout import MAX_RANK, compact_strides, spec_from_bytes
from layoutbridge.errors import ExchangeError, NotATensorError
from layoutbridge.exchange import dlpack


def export(x: Any) -> Any:
    """A capsule that keeps ``x`` alive."""
    name = type(x).__name__
    try:
        interface = getattr(x, "__cuda_array_interface__", None)
        if interface is not None:
            shape, dtype = tuple(map(index, interface["shape"])), np.dtype(interface["typestr"])
            strides = interface.get("strides") or [
                stride * dtype.itemsize for stride in compact_strides(shape)
            ]
            pointer, readonly = interface["data"]
            address = index(pointer or 0)
            spec = spec_from_bytes(shape, tuple(map(index, strides)), dtype, "")
    except Exception as error:
        raise ExchangeError(
            f"the __cuda_array_interface__ of this {name} cannot be read: {error!r}"
        ) from error
    if interface is None and hasattr(x, "__array_interface__"):
        # Only the instance has it, so the adapter of array-likes, chosen by class, did not see it.
        return dlpack.request(np.asarray(x))
    if interface is None:
        raise NotATensorError(
            f"a {name} has no __dlpack__, __cuda_array_interface__, __array__ or buffer. "
            "Pass an array or a tensor."
        )
    if interface.get("mask") is not None:
        raise ExchangeError(f"this {name} has a mask, which would be lost. Pass it filled in.")
    whole = not (spec.byte_strides or spec.byte_swapped or spec.dtype.kind == "?")
    if not (whole and dlpack.is_possible(shape) and len(strides) == len(shape) <= MAX_RANK):
        raise ExchangeError(
            f"this {name} ({dtype.str}, shape {shape}, byte strides {tuple(strides)}) has no "
            "DLPack layout. Pass a compact copy of a native numeric type."
        )
    dlpack.require_addressable(address, spec)
    from layoutbridge.cuda.pointers import index_of

    spec = spec._replace(device=f"cuda:{index_of(address)}")
    return dlpack.make_capsule(spec, address, x, readonly=bool(readonly), versioned=True)


def _stream_of(x: Any) -> int:
    # Numba names no stream for an array whose work is on the default one.
    stream = int(x.__cuda_array_interface__.get("stream") or 0)
    return 0 if stream == dlpack.LEGACY_STREAM else stream


def precede(x: Any, stream: int) -> None:
    """Make ``stream`` wait for the values of ``x``."""
    from layoutbridge.cuda import streams

    streams.order(_stream_of(x), stream)


def follow(x: Any, stream: int) -> None:
    """Make the stream of ``x`` wait for the values that ``stream`` writes to it."""
    from layoutbridge.cuda import streams

    streams.order(stream, _stream_of(x))
