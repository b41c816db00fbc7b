"""Strides as integers: classify them and measure what they span."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core.dtypes import DType, named
from layoutbridge.errors import DeviceError

CPU = "cpu"
MAX_RANK = 64

# No backend gains from an address aligned further, so plans tell no more apart.
PLAN_ALIGNMENT = 16
# A GPU fetches a row that starts on a line of its cache with fewer requests.
GPU_LINE_BYTES = 128


class Order(StrEnum):
    """How BLAS can read the last two axes of a tensor in place."""

    ROW_MAJOR = "row-major"
    COLUMN_MAJOR = "column-major"
    BOTH = "both"
    STRIDED = "strided"


class Layout(NamedTuple):
    """Element ``index`` lies ``sum(index * strides)`` elements from the first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def T(self) -> Layout:
        return Layout(self.shape[::-1], self.strides[::-1])

    @property
    def matrix(self) -> Layout:
        """The last two axes. A vector is one row."""
        return Layout((1, 1, *self.shape)[-2:], (0, 0, *self.strides)[-2:])

    @property
    def steps(self) -> list[tuple[int, int]]:
        """``(|stride|, extent)`` of the axes that are stepped along, fastest first."""
        return sorted((abs(s), n) for n, s in zip(self.shape, self.strides, strict=True) if n > 1)

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements fill a block of memory, each once, in any axis order."""
        filled = 1
        for stride, extent in self.steps:
            if stride != filled:
                return 0 in self.shape
            filled *= extent
        return True

    @property
    def is_compact(self) -> bool:
        """Whether it is row-major with no gaps."""
        axes = zip(self.shape, self.strides, compact_strides(self.shape), strict=True)
        return 0 in self.shape or all(n == 1 or stride == wanted for n, stride, wanted in axes)

    @property
    def runs_down_columns(self) -> bool:
        """Whether the last two axes both exceed 1 and rows lie closer together than columns."""
        shape, (down, across) = self.matrix
        return min(shape) > 1 and abs(down) < abs(across)


class TensorSpec(NamedTuple):
    """All that planning may know of a tensor: everything but its address.

    ``conjugated`` and ``negated`` say that the values are those in memory with that operation
    applied. NumPy alone makes ``byte_swapped`` tensors, and ones whose strides are no whole
    number of elements; those have ``byte_strides`` set, and their strides count bytes.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    device: str
    conjugated: bool = False
    negated: bool = False
    byte_swapped: bool = False
    byte_strides: bool = False
    alignment: int = PLAN_ALIGNMENT

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.strides)

    @property
    def unit(self) -> int:
        """Bytes in one step of a stride."""
        return 1 if self.byte_strides else self.dtype.itemsize

    @property
    def byte_layout(self) -> Layout:
        return Layout(self.shape, tuple(stride * self.unit for stride in self.strides))

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The half-open range of bytes that holds the elements, counted from the first."""
        if 0 in self.shape:
            return 0, 0
        reach = [(n - 1) * s for n, s in zip(*self.byte_layout, strict=True)]
        return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + self.dtype.itemsize

    def canonical(self) -> TensorSpec:
        """The same tensor with its meaningless strides zeroed, so that equal views are equal."""
        empty = 0 in self.shape
        strides = (0 if empty or n == 1 else s for n, s in zip(*self.layout, strict=True))
        return self._replace(strides=tuple(strides))

    def __str__(self) -> str:
        notes = [
            note
            for note, applies in (
                ("strides in bytes", self.byte_strides),
                ("byte-swapped", self.byte_swapped),
                ("conjugated", self.conjugated),
                ("negated", self.negated),
            )
            if applies
        ]
        head = f"{self.dtype} {self.shape} on {self.device}, strides {self.strides}"
        return ", ".join([head, classify(self)[0], *notes])


def spec_from_bytes(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any], device: str
) -> TensorSpec:
    """Describe an array whose strides count bytes, as NumPy's and CuPy's do."""
    element, swapped = _element_of(dtype)
    size, steps = element.itemsize, []
    for stride in strides:
        if stride % size and _splits_elements(shape, strides, size):
            return TensorSpec(shape, strides, element, device, False, False, swapped, True)
        steps.append(stride // size)
    # This runs for each new shape, and the class's own constructor takes as long as the rest.
    fields = shape, tuple(steps), element, device, False, False, swapped, False, PLAN_ALIGNMENT
    return tuple.__new__(TensorSpec, fields)


@lru_cache(maxsize=64)
def _element_of(dtype: np.dtype[Any]) -> tuple[DType, bool]:
    return named(dtype.name), not dtype.isnative


def _splits_elements(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> bool:
    return 0 not in shape and any(s % size for n, s in zip(shape, strides, strict=True) if n > 1)


def compact_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a row-major tensor with no gaps."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent or 1
    strides.reverse()
    return tuple(strides)


def alignment_of(*byte_counts: int, limit: int = PLAN_ALIGNMENT) -> int:
    """The largest power of two, up to ``limit``, that divides every count."""
    bits = limit
    for count in byte_counts:
        bits |= count
    return bits & -bits


def leading_dimension(matrix: Layout) -> int | None:
    """Return ``ld`` if BLAS can read this matrix as column-major.

    >>> leading_dimension(Layout((3, 4), (1, 8)))
    8
    """
    rows, columns = matrix.shape
    down, across = matrix.strides
    if rows == 0 or columns == 0:
        return max(rows, 1)
    # An axis of extent 1 is never stepped along, so its stride means nothing.
    if rows > 1 and down != 1:
        return None
    if columns == 1:
        return rows
    return across if across >= rows else None


def classify(spec: TensorSpec) -> tuple[Order, int | None]:
    """The order of the last two axes, and the leading dimension that goes with it."""
    if spec.byte_swapped or spec.byte_strides:
        return Order.STRIDED, None
    matrix = spec.layout.matrix
    by_rows, by_columns = leading_dimension(matrix.T), leading_dimension(matrix)
    if by_rows is not None:
        return (Order.ROW_MAJOR if by_columns is None else Order.BOTH), by_rows
    return (Order.STRIDED if by_columns is None else Order.COLUMN_MAJOR), by_columns


def cuda_index(device: str) -> int | None:
    """The ordinal of a CUDA device, or ``None`` for any other device."""
    kind, _, index = device.partition(":")
    return int(index) if kind == "cuda" else None


def require_supported_device(name: str, device: str) -> None:
    if device != CPU and cuda_index(device) is None:
        raise DeviceError(f"{name} is on {device}. Move it to host or CUDA memory.")
