"""What we use of tvm-ffi beyond its public names. The public route stands behind each."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tvm_ffi

from layoutbridge.core.dtypes import from_dlpack_code
from layoutbridge.core.layout import TensorSpec
from layoutbridge.core.memory import WORDS
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange import dlpack

# A tensor's last field points to its DLTensor.
_DESCRIPTOR_FIELD = tvm_ffi.core.Tensor.__basicsize__ - 8


def _has_descriptor_field() -> bool:
    """The descriptor of a tensor that TVM owns lies just after the header of its handle."""
    sample = tvm_ffi.from_dlpack(np.empty(1))
    handle = getattr(sample, "__chandle__", int)()
    return 0 < WORDS[(id(sample) + _DESCRIPTOR_FIELD) >> 3] - handle <= 64


def _read_descriptor(x: Any) -> tuple[TensorSpec, int]:
    return dlpack.read_tensor(WORDS[(id(x) + _DESCRIPTOR_FIELD) >> 3])


def _read_publicly(x: Any) -> tuple[TensorSpec, int]:
    """``__dlpack__`` crashes the process on a tensor that a module lends to a callback.

    Such a tensor has no handle, and only its attributes can describe it.
    """
    if not x.same_as(_NO_OBJECT):
        return dlpack.read_capsule(dlpack.request(x))[:2]
    try:
        dtype = from_dlpack_code(x.dtype.type_code, x.dtype.bits, x.dtype.lanes)
    except ValueError as error:
        raise ExchangeError(
            f"tvm-ffi {tvm_ffi.__version__} cannot name its type ({error}). "
            "Install apache-tvm-ffi 0.1.16, or a newer layoutbridge."
        ) from error
    device = dlpack.device_name(x.device.dlpack_device_type(), x.device.index)
    return TensorSpec(tuple(x.shape), tuple(x.strides), dtype, device), x.data_ptr()


def _public_stream(index: int) -> int:
    return tvm_ffi.get_raw_stream(tvm_ffi.device("cuda", index))


_NO_OBJECT = tvm_ffi.Object.__new__(tvm_ffi.Object)
# The spec and the address of a tensor.
read = _read_descriptor if _has_descriptor_field() else _read_publicly
# get_raw_stream takes a device object apart for this, at four times the cost.
_stream_of = getattr(tvm_ffi.core, "_env_get_current_stream", None)
current_stream: Callable[[int], int] = (
    _public_stream if _stream_of is None else partial(_stream_of, dlpack.DEVICE_CUDA)
)
