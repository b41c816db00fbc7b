"""The values of any tensor as a NumPy array."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from layoutbridge import dtypes, memory
from layoutbridge.errors import DeviceError, DTypeError, ExchangeError
from layoutbridge.exchange.registry import adapter_of
from layoutbridge.layout import CPU, cuda_index

Array = np.ndarray[Any, Any]
PYTHON_VALUES = (bool, int, float, complex, list, tuple)


@lru_cache(maxsize=64)
def type_of(dtype: np.dtype[Any]) -> dtypes.DType:
    return dtypes.named(dtype.name)


def values_of(name: str, x: Any) -> Array:
    """An array in native byte order, which may share memory with ``x``."""
    plain = type(x) is np.ndarray or type(x) in PYTHON_VALUES
    array = np.asarray(x) if plain else _read(name, x)
    _require_numeric(name, type_of(array.dtype))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _require_numeric(name: str, dtype: dtypes.DType) -> None:
    if dtype.kind == "?":
        raise DTypeError(f"{name} is {dtype}, which is not supported. Cast it to a DLPack type.")


def _read(name: str, x: Any) -> Array:
    """Copy the bytes, so that no step of the code under test handles what is judged."""
    adapter = adapter_of(x)
    try:
        key, address, held = adapter.probe(adapter.for_inspection(x))
    except ExchangeError as error:
        raise ExchangeError(f"Cannot use {name}: {error}") from error
    spec = adapter.describe(key)
    index = cuda_index(spec.device)
    if index is None and spec.device != CPU:
        raise DeviceError(f"{name} is on {spec.device}. Move it to host or CUDA memory.")
    _require_numeric(name, spec.dtype)
    dtype, (low, high) = dtypes.to_numpy(spec.dtype), spec.span
    if not high:
        return np.empty(spec.shape, dtype)
    if index is not None:
        staged = _download(index, address + low, high - low)
        address = staged.ctypes.data - low
    stored = dtype.newbyteorder() if spec.byte_swapped else dtype
    array = memory.view(address, *spec.byte_layout, stored).astype(dtype)
    del held
    if spec.conjugated:
        np.conjugate(array, out=array)
    if spec.negated:
        np.negative(array, out=array)
    return array


def _download(index: int, address: int, size: int) -> Array:
    from layoutbridge.cuda.driver import check, cu, entered

    staged = np.empty(size, np.uint8)
    with entered(index):
        # Any stream may still be writing the values.
        check(cu.cuCtxSynchronize())
        check(cu.cuMemcpyDtoH(staged, address, size))
    return staged


def worst_index(badness: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(badness), badness.shape)))
