"""TVM: borrowed tensors, which cannot export themselves, and its per-thread stream."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import tvm_ffi

from layoutbridge.core.layout import cuda_index
from layoutbridge.core.memory import WORDS
from layoutbridge.errors import BackendError
from layoutbridge.exchange.adapter import Adapter, Probe
from layoutbridge.exchange.dlpack import DEVICE_CUDA, read_tensor
from layoutbridge.exchange.tensor import Tensor

# A tensor's last field points to its DLTensor. __dlpack__ crashes the process on the tensor that
# a compiled module lends a callback, and the attributes are slow and cannot name complex types.
_DESCRIPTOR_FIELD = tvm_ffi.core.Tensor.__basicsize__ - 8


def _require_known_fields() -> None:
    """The descriptor of a tensor that TVM owns lies just after the header of its handle."""
    sample = tvm_ffi.from_dlpack(np.empty(1))
    if not 0 < WORDS[(id(sample) + _DESCRIPTOR_FIELD) >> 3] - sample.__chandle__() <= 64:
        raise BackendError(
            f"tvm-ffi {tvm_ffi.__version__} lays its tensors out in a way that layoutbridge does "
            "not know. Install apache-tvm-ffi 0.1.16, or a newer layoutbridge."
        )


class TvmAdapter(Adapter):
    name = "tvm"

    def probe(self, x: Any) -> Probe:
        spec, address = read_tensor(WORDS[(id(x) + _DESCRIPTOR_FIELD) >> 3])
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

    # get_raw_stream takes a device object apart for this, at four times the cost.
    current_stream = staticmethod(partial(tvm_ffi.core._env_get_current_stream, DEVICE_CUDA))


_require_known_fields()
ADAPTER = TvmAdapter()
