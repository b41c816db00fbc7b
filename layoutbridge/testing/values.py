"""The values of any tensor as a NumPy array."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from layoutbridge.core import dtypes, memory
from layoutbridge.core.layout import cuda_index
from layoutbridge.errors import DTypeError
from layoutbridge.exchange.registry import look_at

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
    spec, address, held = look_at(name, x, "use")
    _require_numeric(name, spec.dtype)
    dtype, (low, high) = dtypes.to_numpy(spec.dtype), spec.span
    if not high:
        return np.empty(spec.shape, dtype)
    if (index := cuda_index(spec.device)) is not None:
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
