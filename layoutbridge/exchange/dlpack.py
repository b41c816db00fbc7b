"""DLPack's structures: read a producer's capsule, and make capsules of our own."""

from __future__ import annotations

import ctypes
import struct
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutbridge import memory
from layoutbridge.dtypes import from_dlpack_code
from layoutbridge.errors import ExchangeError, LayoutBridgeError
from layoutbridge.layout import CPU, MAX_RANK, TensorSpec, compact_strides, cuda_index

VERSION = (1, 1)
DEVICE_CPU, DEVICE_CUDA, DEVICE_PINNED, DEVICE_MANAGED = 1, 2, 3, 13
NO_ORDERING, LEGACY_STREAM = -1, 1

# DLTensor: data, device type and id, rank, type code, bits and lanes, shape, strides, offset.
_TENSOR = struct.Struct("QiiiBBHQQQ")
# What DLManagedTensorVersioned puts before it: version, context, deleter, flags.
_HEADER = struct.Struct("IIQQQ")
_INTEGERS = [struct.Struct(f"{rank}q") for rank in range(MAX_RANK + 1)]
_READ_ONLY, _COPIED = 1, 2
# No operating system maps the first page, so an address in it is NULL plus an offset.
_FIRST_PAGE = 4096

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
CapsuleType: type = type(np.empty(0).__dlpack__())


class Reading(NamedTuple):
    """What a capsule says. ``copied`` means that the memory is not the producer's own."""

    spec: TensorSpec
    address: int
    readonly: bool = False
    copied: bool = False


def device_name(device_type: int, device_id: int) -> str:
    if device_type in (DEVICE_CPU, DEVICE_PINNED):
        return CPU
    if device_type in (DEVICE_CUDA, DEVICE_MANAGED):
        return f"cuda:{device_id}"
    return f"DLPack device type {device_type}"


def device_code(device: str) -> tuple[int, int]:
    index = cuda_index(device)
    return (DEVICE_CPU, 0) if index is None else (DEVICE_CUDA, index)


def request(producer: Any, stream: int | None = None) -> Any:
    """Ask for a capsule: versioned if the producer can, and ordered before ``stream``."""
    keywords = {} if stream is None else {"stream": stream or LEGACY_STREAM}
    try:
        try:
            return producer.__dlpack__(max_version=VERSION, **keywords)
        except TypeError:
            return producer.__dlpack__(**keywords)
    except LayoutBridgeError:
        raise
    except Exception as error:
        name = type(producer).__name__
        raise ExchangeError(f"this {name} refused to export itself: {error}") from error


def read_capsule(capsule: Any) -> Reading:
    """Read a capsule without consuming it. The memory lives as long as the capsule does."""
    if type(capsule) is not CapsuleType:
        raise ExchangeError(f"__dlpack__ returned a {type(capsule).__name__}, not a capsule.")
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return read_tensor(_capsule_pointer(capsule, name))
    if name != b"dltensor_versioned":
        raise ExchangeError(
            f"the capsule is named {name!r}, so it is used up or is not DLPack. Export it again."
        )
    pointer = _capsule_pointer(capsule, name)
    major, minor, _, _, flags = _HEADER.unpack_from(memory.BYTES, pointer)
    if major != VERSION[0]:
        raise ExchangeError(f"the capsule holds DLPack {major}.{minor}; only 1.x can be read.")
    spec, address, _, _ = read_tensor(pointer + _HEADER.size)
    return Reading(spec, address, bool(flags & _READ_ONLY), bool(flags & _COPIED))


def read_tensor(pointer: int) -> Reading:
    """Read the ``DLTensor`` at an address, refusing one that cannot describe real memory."""
    data, device_type, device_id, rank, code, bits, lanes, shape_at, strides_at, offset = (
        _TENSOR.unpack_from(memory.BYTES, pointer)
    )
    if not 0 <= rank <= MAX_RANK:
        raise ExchangeError(f"the descriptor's rank is {rank}; it must be 0 to {MAX_RANK}.")
    shape = _read_integers(shape_at, rank, "shape")
    strides = _read_integers(strides_at, rank, "strides") if strides_at else None
    spec, span = _spec(shape, strides, code, bits, lanes, device_type, device_id)
    require_addressable(data + offset if data else 0, span)
    return Reading(spec, data + offset)


def _read_integers(address: int, count: int, field: str) -> tuple[int, ...]:
    if count == 0:
        return ()
    if not _FIRST_PAGE <= address < memory.ADDRESS_LIMIT // 2:
        raise ExchangeError(f"the descriptor's {field} pointer is {address:#x}.")
    return _INTEGERS[count].unpack_from(memory.BYTES, address)


@lru_cache(maxsize=1024)
def _spec(
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    code: int,
    bits: int,
    lanes: int,
    device_type: int,
    device_id: int,
) -> tuple[TensorSpec, tuple[int, int]]:
    if min(shape, default=0) < 0 or prod(filter(None, shape)) >= memory.ADDRESS_LIMIT:
        raise ExchangeError(f"the descriptor's shape {shape} is impossible.")
    dtype = from_dlpack_code(code, bits, lanes)
    if strides is None:
        strides = compact_strides(shape)
    # CuPy before 14.3 divides negative byte strides as unsigned numbers, and its wrappers pass
    # them on. Wrapping the byte stride to 64 bits undoes that, as pointer arithmetic would.
    size = dtype.itemsize
    strides = tuple(s - 2**64 // size if 2**63 <= s * size < 2**64 else s for s in strides)
    spec = TensorSpec(shape, strides, dtype, device_name(device_type, device_id))
    return spec, spec.span


def require_addressable(address: int, span: tuple[int, int]) -> None:
    """Refuse a non-empty tensor whose bytes would lie outside the address space."""
    low, high = span
    if high and not (address + low >= _FIRST_PAGE and address + high < memory.ADDRESS_LIMIT // 2):
        raise ExchangeError(
            f"it has no memory: its elements would span bytes {low:,} to {high:,} "
            f"from address {address:#x}."
        )


class _Carrier(np.ndarray[Any, Any]):
    """An empty array that keeps alive what its capsule points to."""

    held: object


def make_capsule(
    spec: TensorSpec, address: int, owner: object, *, readonly: bool, versioned: bool
) -> Any:
    """Export memory that ``owner`` keeps alive.

    NumPy makes the capsule and we rewrite its descriptor. The deleter is then NumPy's C
    function, which is safe on any thread and at interpreter exit, as a Python one is not.
    """
    rank = len(spec.shape)
    integers = (ctypes.c_int64 * (2 * rank + 1))(*spec.shape, *spec.strides)
    carrier = _Carrier(0, np.uint8)
    carrier.held = owner, integers
    if versioned:
        carrier.flags.writeable = not readonly
        capsule = carrier.__dlpack__(max_version=VERSION)
        pointer = _capsule_pointer(capsule, b"dltensor_versioned") + _HEADER.size
    else:
        capsule = carrier.__dlpack__()
        pointer = _capsule_pointer(capsule, b"dltensor")
    shape_at = ctypes.addressof(integers)
    dtype = spec.dtype.code, spec.dtype.itemsize * 8, 1
    fields = address, *device_code(spec.device), rank, *dtype, shape_at, shape_at + 8 * rank, 0
    _TENSOR.pack_into(memory.BYTES, pointer, *fields)
    return capsule
