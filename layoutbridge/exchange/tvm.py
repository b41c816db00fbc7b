"""TVM: borrowed tensors, which cannot export themselves, and its per-thread stream."""

from __future__ import annotations

import sys
from typing import Any

import tvm_ffi

from layoutbridge.dtypes import named
from layoutbridge.exchange import dlpack
from layoutbridge.exchange.adapter import Adapter, Probe
from layoutbridge.exchange.tensor import Tensor
from layoutbridge.layout import TensorSpec


class TvmAdapter(Adapter):
    name = "tvm"

    def probe(self, x: Any) -> Probe:
        if x.__chandle__():
            reading = dlpack.read_capsule(dlpack.request(x))
            return reading.spec, reading.address, None
        # __dlpack__ crashes the process on the tensor that a compiled module lends a callback.
        return (tuple(x.shape), x.strides, x.dtype, x.__dlpack_device__()), x.data_ptr(), None

    def describe(self, key: Any) -> TensorSpec:
        if isinstance(key, TensorSpec):
            return key
        shape, strides, dtype, device = key
        return TensorSpec(shape, tuple(strides), named(str(dtype)), dlpack.device_name(*device))

    def why_unwritable(self, x: Any, held: Any) -> str | None:
        return None

    def wrap(self, result: Tensor) -> Any:
        runtime = sys.modules.get("tvm.runtime", tvm_ffi)
        return runtime.from_dlpack(result)

    def current_stream(self, index: int) -> int:
        return int(tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", index)))


ADAPTER = TvmAdapter()
