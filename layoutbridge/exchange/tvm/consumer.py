"""TVM holds any layout, but its compiled code crashes on memory that is not aligned."""

from __future__ import annotations

from collections.abc import Callable

import tvm_ffi

from layoutbridge.core.layout import TensorSpec
from layoutbridge.exchange import dlpack
from layoutbridge.exchange.consumer import Consumer, Importer, misalignment
from layoutbridge.exchange.tensor import HOST_ALIGNMENT


class TvmConsumer(Consumer):
    title = "TVM"
    address_of = staticmethod(tvm_ffi.Tensor.data_ptr)

    def obstacle(self, spec: TensorSpec) -> str | None:
        # A compiled module checks the strides of its arguments, and trusts their addresses.
        return super().obstacle(spec) or misalignment(spec, HOST_ALIGNMENT, self.title)

    def importer(self, spec: TensorSpec) -> Importer:
        return dlpack.exporter(spec, tvm_ffi.from_dlpack)

    def keep_stream(self, index: int) -> Callable[[int], int | None]:
        # TVM has only a handle, whose stream may be destroyed once it is no longer current.
        return self.adapter.current_stream


CONSUMER = TvmConsumer
