"""Tensors over memory that is known only by its address."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from itertools import islice
from numbers import Integral
from operator import index
from typing import Any

import numpy as np

from layoutbridge.core.dtypes import DType, as_dtype
from layoutbridge.core.layout import MAX_RANK, TensorSpec, compact_strides
from layoutbridge.core.memory import ADDRESS_LIMIT
from layoutbridge.errors import DTypeError, ExchangeError, ShapeError
from layoutbridge.exchange import dlpack
from layoutbridge.exchange.devices import ANY_CUDA, read_device
from layoutbridge.exchange.tensor import Tensor


def from_pointer(
    address: Any,
    shape: int | Sequence[int],
    dtype: Any,
    strides: int | Sequence[int] | None = None,
    device: Any = "cpu",
    owner: object = None,
    *,
    readonly: bool = False,
) -> Tensor:
    """A DLPack tensor over the memory at ``address``, which is that of element (0, ..., 0).

    ``strides`` count elements, and default to compact row-major. ``owner`` stays alive as long
    as the tensor or any view of it.
    """
    address, device, element = _read_address(address), read_device(device), _read_dtype(dtype)
    extents = _read_integers("shape", shape)
    if not dlpack.is_possible(extents):
        raise ShapeError(f"shape={extents} is impossible.")
    steps = compact_strides(extents) if strides is None else _read_integers("strides", strides)
    if len(steps) != len(extents) or any(abs(step) >= ADDRESS_LIMIT // 16 for step in steps):
        raise ShapeError(
            f"strides={steps} does not fit shape={extents}. Pass one stride for each axis, "
            "counted in elements."
        )
    spec = TensorSpec(extents, steps, element, device)
    try:
        dlpack.require_addressable(address, spec)
        if device == ANY_CUDA:
            from layoutbridge.cuda.pointers import index_of

            spec = spec._replace(device=f"cuda:{index_of(address)}")
    except ExchangeError as error:
        raise ExchangeError(f"Cannot make a tensor: {error}") from error
    return Tensor(spec, address, owner, readonly=bool(readonly))


def _read_dtype(dtype: Any) -> DType:
    element = as_dtype(dtype)
    try:
        # A type's name does not show its byte order.
        native = np.dtype(dtype).isnative
    except TypeError:
        native = True
    # NumPy would take None for float64.
    if dtype is None or element.kind == "?" or not native:
        raise DTypeError(f"dtype={dtype!r} has no DLPack code. Pass a native numeric type.")
    return element


def _read_address(address: Any) -> int:
    if isinstance(address, ctypes.c_void_p | ctypes._Pointer | ctypes.Array):
        return ctypes.cast(address, ctypes.c_void_p).value or 0
    if not isinstance(address, Integral) or not 0 <= int(address) < ADDRESS_LIMIT:
        raise ExchangeError(f"address={address!r} is no address. Pass an int or a ctypes pointer.")
    return int(address)


def _read_integers(name: str, value: Any) -> tuple[int, ...]:
    try:
        items = [value] if isinstance(value, Integral) else islice(value, MAX_RANK + 1)
        integers = tuple(map(index, items))
    except TypeError as error:
        raise ShapeError(f"{name}={value!r} must be a sequence of integers.") from error
    if len(integers) > MAX_RANK:
        raise ShapeError(f"{name} has more than {MAX_RANK} axes, which is the limit.")
    return integers
