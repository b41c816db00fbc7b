"""CuPy: true negative strides, its current stream and its memory pool."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import cupy

from layoutbridge.core.dtypes import to_numpy
from layoutbridge.core.layout import CPU, Layout, TensorSpec, spec_from_bytes
from layoutbridge.errors import DeviceError
from layoutbridge.exchange.adapter import Adapter, Allocator, Probe, transposes
from layoutbridge.exchange.stream_rules import Keeper


class _Handle:
    """A bare stream handle, in the protocol through which CuPy takes foreign streams."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


class CuPyAdapter(Adapter):
    name = "cupy"
    can_capture = True

    def probe(self, x: Any) -> Probe:
        data = x.data
        return (x.shape, x.strides, x.dtype, data.device_id), data.ptr, data

    def describe(self, key: Any) -> TensorSpec:
        shape, strides, dtype, index = key
        return spec_from_bytes(shape, strides, dtype, f"cuda:{index}")

    def why_unwritable(self, x: Any, held: Any) -> str | None:
        return None

    def is_transposed(self, x: Any, layout: Layout) -> bool:
        return x.base is not None and transposes(layout, Layout(x.base.shape, x.base.strides))

    def allocator(self, spec: TensorSpec) -> Allocator:
        if spec.device == CPU:
            raise DeviceError("CuPy cannot hold a result on cpu. Name another framework in like=.")
        (shape, strides), dtype, size = spec.byte_layout, to_numpy(spec.dtype), spec.nbytes

        def allocate(stream: int) -> tuple[Any, int]:
            # CuPy holds float8 in memory that it is given, but will not allocate for it.
            result = cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)
            return result, result.data.ptr

        return allocate

    def publish(self, result: Any, stream: int | None) -> Any:
        return result

    def current_stream(self, index: int) -> int:
        stream: int = cupy.cuda.get_current_stream(index).ptr
        return stream

    @staticmethod
    def permuted(x: Any, order: tuple[int, ...]) -> tuple[Any, int]:
        copy = x.transpose(order).copy()
        return copy, copy.data.ptr

    def using_stream(self, stream: int, index: int) -> AbstractContextManager[Any]:
        context: AbstractContextManager[Any] = (
            cupy.cuda.Stream.from_external(_Handle(stream)) if stream else cupy.cuda.Stream.null
        )
        return context

    def scratch(self, size: int, index: int, stream: int) -> tuple[Any, int]:
        # CuPy's pools would hand the block out again while a graph still uses it, and they know a
        # stream only while its Python object lives.
        if stream != self.current_stream(index) or (
            stream and cupy.cuda.runtime.streamIsCapturing(stream)
        ):
            return super().scratch(size, index, stream)
        block = cupy.cuda.alloc(size)
        return block, block.ptr

    def lasting_memory(self, size: int, index: int, stream: int) -> tuple[Any, int]:
        block = cupy.cuda.alloc(size)
        return block, block.ptr

    def keeper(self, index: int) -> Keeper:
        from layoutbridge.cuda.keepalive import hold_or_order

        # CuPy destroys a stream with its last reference.
        own = cupy.cuda.get_current_stream(index)

        def keep(held: Any, stream: int) -> None:
            pointer = held.data if isinstance(held, cupy.ndarray) else held
            hold_or_order(held, pointer.mem.size, stream, own.ptr)

        return keep


ADAPTER = CuPyAdapter()
