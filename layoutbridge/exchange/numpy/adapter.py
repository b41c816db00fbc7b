"""NumPy: masks, byte order, strides that split an element, and types from ml_dtypes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from math import prod
from typing import Any

import numpy as np

from layoutbridge.core.dtypes import to_numpy
from layoutbridge.core.layout import CPU, Layout, TensorSpec, spec_from_bytes
from layoutbridge.core.memory import DATA_FIELD, WORDS
from layoutbridge.errors import DeviceError, ExchangeError
from layoutbridge.exchange.adapter import Adapter, Allocator, Probe, transposes
from layoutbridge.exchange.numpy import matrices
from layoutbridge.exchange.tensor import HOST_ALIGNMENT

_ndarray = np.ndarray
_BYTE = np.dtype(np.uint8)


def aligned_empty(shape: Any, dtype: Any, nbytes: int, strides: Any = None) -> Any:
    block = _ndarray(nbytes + HOST_ALIGNMENT, _BYTE)
    offset = -WORDS[(id(block) + DATA_FIELD) >> 3] % HOST_ALIGNMENT
    return _ndarray(shape, dtype, block, offset, strides)


class NumPyAdapter(Adapter):
    name = "numpy"
    # Results of this many bytes are aligned, which costs a smaller one more than it could save.
    aligned_from = 4096

    def probe(self, x: Any) -> Probe:
        if type(x) is not _ndarray:
            if isinstance(x, np.ma.MaskedArray) and x.dtype.names is None and np.ma.is_masked(x):
                raise ExchangeError(
                    "it has masked elements, and the mask would be lost. Pass x.filled(value)."
                )
            x = np.asarray(x)
        return (x.shape, x.strides, x.dtype), WORDS[(id(x) + DATA_FIELD) >> 3], x

    def table_of(self, tensors: Sequence[Any]) -> Any:
        return matrices.table_of(tensors) if set(map(type, tensors)) == {_ndarray} else None

    def describe(self, key: Any) -> TensorSpec:
        shape, strides, dtype = key
        return spec_from_bytes(shape, strides, dtype, CPU)

    def why_unwritable(self, x: Any, held: Any) -> str | None:
        return None if x.flags.writeable and isinstance(x, np.ndarray) else "it is read-only"

    def watch(self, x: Any, written: bool) -> Callable[[], bool]:
        if isinstance(x, np.generic):
            return lambda: True
        if type(x) is not _ndarray:
            return super().watch(x, written)
        shape, strides, dtype, field = x.shape, x.strides, x.dtype, (id(x) + DATA_FIELD) >> 3
        address = WORDS[field]
        return lambda: (
            WORDS[field] == address
            and x.shape == shape
            and x.strides == strides
            and (x.dtype is dtype or x.dtype == dtype)
            and (not written or x.flags.writeable)
        )

    def is_transposed(self, x: Any, layout: Layout) -> bool | None:
        base = x.base
        if isinstance(base, np.ndarray):
            return transposes(layout, Layout(base.shape, base.strides))
        # Memory borrowed from another library may have been transposed there.
        borrowed = base is not None and not isinstance(x, np.memmap)
        return None if borrowed and layout.runs_down_columns else False

    def allocator(self, spec: TensorSpec) -> Allocator:
        if spec.device != CPU:
            raise DeviceError(
                f"NumPy cannot hold a result on {spec.device}. Name another framework in like=."
            )
        shape, dtype = spec.shape, to_numpy(spec.dtype)
        itemsize = dtype.itemsize
        size, strides = prod(shape) * itemsize, [step * itemsize for step in spec.strides]
        if size < self.aligned_from:
            # Strides add half to the time that NumPy takes to allocate.
            given = None if len(shape) < 2 or not size or spec.strides == (shape[1], 1) else strides

            def allocate(stream: int) -> tuple[Any, int]:
                result = _ndarray(shape, dtype, None, 0, given)
                return result, WORDS[(id(result) + DATA_FIELD) >> 3]
        else:

            def allocate(stream: int) -> tuple[Any, int]:
                result = aligned_empty(shape, dtype, size, strides)
                return result, WORDS[(id(result) + DATA_FIELD) >> 3]

        return allocate

    def new_matrices(self, extents: Any, like: TensorSpec, stream: int) -> tuple[list[Any], Any]:
        if like.device != CPU:
            return super().new_matrices(extents, like, stream)
        made = [*map(np.empty, zip(*extents.tolist(), strict=True), repeat(to_numpy(like.dtype)))]
        return made, matrices.addresses_of(made)

    def publish_matrices(self, results: list[Any], stream: int | None) -> list[Any]:
        return results

    def publish(self, result: Any, stream: int | None) -> Any:
        return result if result.ndim else result[()]


class _ForCopies(NumPyAdapter):
    """What ``convert`` copies is always an array, and one that any framework can share."""

    aligned_from = 0

    def publish(self, result: Any, stream: int | None) -> Any:
        return result


FOR_COPIES = _ForCopies()
ADAPTER = NumPyAdapter()
