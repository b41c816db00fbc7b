"""DLPack's structures: read a producer's capsule, and make capsules of our own."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from layoutbridge.core import memory
from layoutbridge.core.dtypes import from_dlpack_code
from layoutbridge.core.layout import CPU, MAX_RANK, TensorSpec, compact_strides, cuda_index
from layoutbridge.errors import ExchangeError, LayoutBridgeError

VERSION = (1, 1)
DEVICE_CPU, DEVICE_CUDA, DEVICE_PINNED, DEVICE_MANAGED = 1, 2, 3, 13
NO_ORDERING, LEGACY_STREAM = -1, 1

# DLTensor: data, device, rank, type, shape, strides, offset. Every call reads these, so the
# device and the type stay packed until a new layout needs them.
_TENSOR = struct.Struct("Q8si4sQQQ")
_DEVICE = struct.Struct("ii")
# Type code, bits and lanes.
_DTYPE = struct.Struct("BBH")
# What DLManagedTensorVersioned puts before it: version, context, deleter, flags.
_HEADER = struct.Struct("IIQQQ")
_INTEGERS = {rank: struct.Struct(f"{rank}q").unpack_from for rank in range(MAX_RANK + 1)}
# Flags. COPIED means that the memory is not the producer's own.
READ_ONLY, COPIED = 1, 2
# Ours, for a capsule from before DLPack had flags. It lies beyond their 64 bits.
NO_FLAGS = 1 << 64
# No operating system maps the first page, so an address in it is NULL plus an offset.
_FIRST_PAGE = 4096
_LAST_ADDRESS = memory.ADDRESS_LIMIT // 2
_BYTES, _WORDS = memory.BYTES, memory.WORDS
_unpack_tensor, _unpack_header, _HEADER_SIZE = (
    _TENSOR.unpack_from,
    _HEADER.unpack_from,
    _HEADER.size,
)


def capsule_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """One of Python's ``PyCapsule_`` functions, with a prototype that no other library shares."""
    return ctypes.PYFUNCTYPE(result, *arguments)((f"PyCapsule_{name}", ctypes.pythonapi))


_capsule_name = capsule_function("GetName", ctypes.c_char_p, ctypes.py_object)
capsule_pointer = capsule_function("GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
CapsuleType: type = type(np.empty(0).__dlpack__())


def _pointer_field() -> int:
    """The word of a capsule that holds its pointer. Reading it costs a fifth of asking for it."""
    sample = np.empty(0).__dlpack__()
    first = id(sample) >> 3
    words = _WORDS[first : first + CapsuleType.__basicsize__ // 8].tolist()
    return words.index(capsule_pointer(sample, b"dltensor"))


_POINTER_FIELD = _pointer_field()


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
    try:
        try:
            if stream is None:
                return producer.__dlpack__(max_version=VERSION)
            return producer.__dlpack__(max_version=VERSION, stream=stream or LEGACY_STREAM)
        except TypeError:
            keywords = {} if stream is None else {"stream": stream or LEGACY_STREAM}
            return producer.__dlpack__(**keywords)
    except LayoutBridgeError:
        raise
    except Exception as error:
        name = type(producer).__name__
        raise ExchangeError(f"this {name} refused to export itself: {error}") from error


def read_capsule(capsule: Any) -> tuple[TensorSpec, int, int]:
    """A capsule's spec, address and flags. It is not consumed, and the memory lives with it."""
    if type(capsule) is not CapsuleType:
        raise ExchangeError(f"__dlpack__ returned a {type(capsule).__name__}, not a capsule.")
    name, pointer = _capsule_name(capsule), _WORDS[(id(capsule) >> 3) + _POINTER_FIELD]
    if name == b"dltensor_versioned":
        major, minor, _, _, flags = _unpack_header(_BYTES, pointer)
        if major != VERSION[0]:
            raise ExchangeError(f"the capsule holds DLPack {major}.{minor}; only 1.x can be read.")
        spec, address = read_tensor(pointer + _HEADER_SIZE)
    elif name == b"dltensor":
        flags = NO_FLAGS
        spec, address = read_tensor(pointer)
    else:
        raise ExchangeError(
            f"the capsule is named {name!r}, so it is used up or is not DLPack. Export it again."
        )
    return spec, address, flags


def read_tensor(pointer: int) -> tuple[TensorSpec, int]:
    """The spec and address in a ``DLTensor``, unless it cannot describe real memory."""
    if pointer < _FIRST_PAGE:
        raise ExchangeError("the pointer to its descriptor is NULL.")
    data, device, rank, dtype, shape_at, strides_at, offset = _unpack_tensor(_BYTES, pointer)
    if (integers := _INTEGERS.get(rank)) is None:
        raise ExchangeError(f"the descriptor's rank is {rank}; it must be 0 to {MAX_RANK}.")
    if rank == 0:
        shape = strides = ()
    elif not _FIRST_PAGE <= shape_at < _LAST_ADDRESS:
        raise ExchangeError(f"the descriptor's shape pointer is {shape_at:#x}.")
    elif not strides_at:
        shape, strides = integers(_BYTES, shape_at), None
    elif _FIRST_PAGE <= strides_at < _LAST_ADDRESS:
        shape, strides = integers(_BYTES, shape_at), integers(_BYTES, strides_at)
    else:
        raise ExchangeError(f"the descriptor's strides pointer is {strides_at:#x}.")
    spec, lowest, highest = _spec(shape, strides, dtype, device)
    address = data + offset
    if not (data and lowest <= address < highest):
        require_addressable(address if data else 0, spec)
    return spec, address


@lru_cache(maxsize=1024)
def _spec(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, packed_dtype: bytes, device: bytes
) -> tuple[TensorSpec, int, int]:
    if not is_possible(shape):
        raise ExchangeError(f"the descriptor's shape {shape} is impossible.")
    dtype = from_dlpack_code(*_DTYPE.unpack(packed_dtype))
    if strides is None:
        strides = compact_strides(shape)
    # CuPy before 14.3 divides negative byte strides as unsigned numbers, and its wrappers pass
    # them on. Wrapping the byte stride to 64 bits undoes that, as pointer arithmetic would.
    size = dtype.itemsize
    strides = tuple(s - 2**64 // size if 2**63 <= s * size < 2**64 else s for s in strides)
    spec = TensorSpec(shape, strides, dtype, device_name(*_DEVICE.unpack(device)))
    return spec, *_possible_addresses(spec)


def is_possible(shape: tuple[int, ...]) -> bool:
    return min(shape, default=0) >= 0 and prod(filter(None, shape)) < memory.ADDRESS_LIMIT


def _possible_addresses(spec: TensorSpec) -> tuple[int, int]:
    low, high = spec.span
    return _FIRST_PAGE - low, _LAST_ADDRESS - high


def require_addressable(address: int, spec: TensorSpec) -> None:
    """Refuse a non-empty tensor whose bytes would lie outside the address space."""
    lowest, highest = _possible_addresses(spec)
    if spec.nbytes and not lowest <= address < highest:
        low, high = spec.span
        raise ExchangeError(
            f"it has no memory: its elements would span bytes {low:,} to {high:,} "
            f"from address {address:#x}."
        )


class _Carrier(np.ndarray[Any, Any]):
    """An empty array that keeps alive what its capsule points to."""

    __slots__ = ("owner",)
    owner: object


@lru_cache(maxsize=1024)
def exporter(
    spec: TensorSpec,
    consume: Callable[[Any], Any] | None = None,
    readonly: bool = False,
    versioned: bool = False,
) -> Callable[..., Any]:
    """A function from an address, and the owner that keeps it valid, to a capsule.

    With ``consume``, it gives what that makes of the capsule, and serves as an ``Importer``.

    NumPy makes the capsule and we rewrite its descriptor. The deleter is then NumPy's C
    function, which is safe on any thread and at interpreter exit, as a Python one is not.
    """
    rank = len(spec.shape)
    # NumPy flags a capsule read-only if the array's buffer is.
    model = _Carrier(0, np.uint8, b"" if readonly and versioned else None)
    model.owner = integers = (ctypes.c_int64 * (2 * rank + 1))(*spec.shape, *spec.strides)
    shape_at = ctypes.addressof(integers)
    device = _DEVICE.pack(*device_code(spec.device))
    dtype = _DTYPE.pack(spec.dtype.code, spec.dtype.itemsize * 8, 1)
    fields = _TENSOR.pack(0, device, rank, dtype, shape_at, shape_at + 8 * rank, 0)[8:]
    write, header = struct.Struct(f"Q{len(fields)}s").pack_into, _HEADER_SIZE * versioned

    def export(address: int, owner: object, _: bool = False) -> Any:
        # A view is the quickest array to make. Its base is the model.
        carrier: Any = model[...]
        carrier.owner = owner
        capsule = carrier.__dlpack__(max_version=VERSION) if versioned else carrier.__dlpack__()
        write(_BYTES, _WORDS[(id(capsule) >> 3) + _POINTER_FIELD] + header, address, fields)
        return capsule if consume is None else consume(capsule)

    return export


def make_capsule(
    spec: TensorSpec, address: int, owner: object, *, readonly: bool, versioned: bool
) -> Any:
    """Export memory that ``owner`` keeps alive."""
    return exporter(spec, None, readonly, versioned)(address, owner)
