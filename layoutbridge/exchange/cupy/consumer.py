"""CuPy takes any CUDA layout. Its own constructors, unlike its DLPack import, take float8."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import MemoryPointer, UnownedMemory

from layoutbridge.core.dtypes import to_numpy
from layoutbridge.core.layout import CPU, TensorSpec, cuda_index
from layoutbridge.errors import DeviceError
from layoutbridge.exchange.consumer import Consumer, Importer, misalignment


class CuPyConsumer(Consumer):
    title = "CuPy"

    def require(self, spec: TensorSpec) -> None:
        if spec.device == CPU:
            raise DeviceError(
                "CuPy cannot hold a tensor on cpu. Pass device='cuda' to copy it there."
            )

    def obstacle(self, spec: TensorSpec) -> str | None:
        # A misaligned load would end the CUDA context.
        return super().obstacle(spec) or misalignment(spec, spec.dtype.itemsize, self.title)

    def importer(self, spec: TensorSpec) -> Importer:
        (shape, strides), (low, high) = spec.byte_layout, spec.span
        dtype, index, ndarray = to_numpy(spec.dtype), cuda_index(spec.device), cupy.ndarray

        def take(address: int, owner: object, readonly: bool) -> Any:
            block = UnownedMemory(address + low, high - low, owner, index)
            return ndarray(shape, dtype, MemoryPointer(block, -low), strides)

        return take

    def address_of(self, result: Any) -> int:
        return result.data.ptr

    def keep_stream(self, index: int) -> Callable[[int], int]:
        # CuPy destroys a stream with its last reference.
        stream = cupy.cuda.get_current_stream(index)
        return lambda index: stream.ptr


CONSUMER = CuPyConsumer
