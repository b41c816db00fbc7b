"""TVM: borrowed tensors, which cannot export themselves, and its per-thread stream."""

from __future__ import annotations

from typing import Any

import tvm_ffi

from layoutbridge.core.layout import cuda_index
from layoutbridge.exchange.adapter import Adapter, Probe
from layoutbridge.exchange.tensor import Tensor
from layoutbridge.exchange.tvm import private


class TvmAdapter(Adapter):
    name = "tvm"

    def probe(self, x: Any) -> Probe:
        spec, address = private.read(x)
        return spec, address, x

    def why_unwritable(self, x: Any, held: Any) -> str | None:
        return None

    def wrap(self, result: Tensor) -> Any:
        if (index := cuda_index(result.device)) is not None:
            from layoutbridge.cuda.keepalive import Loan

            # Our pool frees on the default stream, which knows nothing of the work on TVM's.
            result.owner = Loan(result.owner, index, self.current_stream)
        # This makes the default stream wait for the result too. tvm-ffi ignores the stream that a
        # later consumer names, so nothing else would order that consumer.
        return tvm_ffi.from_dlpack(result)

    current_stream = staticmethod(private.current_stream)  # type: ignore[assignment]


ADAPTER = TvmAdapter()
