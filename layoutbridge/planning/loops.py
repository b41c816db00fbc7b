"""The memory that a step touches, and the loops that walk it."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import alignment_of


class Buffer(NamedTuple):
    """Where a step reads or writes: ``offset`` bytes past the address in ``slot``.

    ``unit`` is the bytes in one step of a stride. A ``conjugated`` buffer holds the conjugates
    of the values that are read from it or written to it. Each row of a ``padded`` one has
    spare room up to a multiple of 16 bytes. ``may_be_out`` marks an input that a call may pass as
    ``out`` too. A ``streamed`` one is a block of a large tensor, and so not in cache. An
    ``intermediate`` one holds the result of an earlier pair.
    """

    name: str
    slot: int
    dtype: DType
    unit: int
    alignment: int
    offset: int = 0
    conjugated: bool = False
    byte_swapped: bool = False
    padded: bool = False
    may_be_out: bool = False
    streamed: bool = False
    intermediate: bool = False

    @property
    def irregularity(self) -> str | None:
        """Why only a plain copy can touch this buffer, if that is so."""
        if self.byte_swapped:
            return "it is byte-swapped"
        if min(self.unit, self.alignment) < self.dtype.itemsize:
            return "its elements are not aligned to their size"
        return None

    def part(self, which: int) -> Buffer:
        """The real (0) or imaginary (1) parts as they lie in memory, with strides in parts."""
        dtype = self.dtype.component
        real = self._replace(dtype=dtype, unit=dtype.itemsize, conjugated=False)
        return real.shifted(which * dtype.itemsize)

    def shifted(self, offset: int) -> Buffer:
        alignment = alignment_of(self.alignment, offset)
        return self._replace(offset=self.offset + offset, alignment=alignment)


class Axis(NamedTuple):
    """One loop of a step, with the stride that each of the step's buffers takes along it."""

    extent: int
    strides: tuple[int, ...]


Axes = tuple[Axis, ...]


def volume(axes: Axes) -> int:
    return prod([axis.extent for axis in axes])


def reach(axes: Axes, position: int) -> int:
    """How many strides apart the furthest elements of one buffer lie."""
    return sum((axis.extent - 1) * abs(axis.strides[position]) for axis in axes)


def spelled(axes: Axes) -> str:
    return "x".join(str(axis.extent) for axis in axes) or "1"


def fold(axes: Iterable[Axis], leader: int = -1) -> Axes:
    """Merge axes that continue one another in every buffer, and order them by one buffer."""
    folded: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: [*map(abs, axis.strides[leader::-1])]):
        for i, (extent, strides) in enumerate(folded):
            if axis.strides == tuple([stride * extent for stride in strides]):
                folded[i] = Axis(extent * axis.extent, strides)
                break
        else:
            folded.append(axis)
    return tuple(reversed(folded))


def fastest_stride(axes: Axes, position: int) -> float:
    return min((abs(a.strides[position]) or 2**63 for a in axes), default=float("inf"))


def ordered_for(axes: Axes, position: int) -> Axes:
    """Slowest first in one buffer, with the axes that it lacks first of all."""
    return tuple(sorted(axes, key=lambda axis: -(abs(axis.strides[position]) or 2**63)))


def forwards(buffers: tuple[Buffer, ...], axes: Axes) -> tuple[tuple[Buffer, ...], Axes]:
    """Reverse the axes that the last buffer walks backwards. Elementwise work has no order."""
    turned = []
    for extent, strides in axes:
        if strides[-1] < 0:
            pairs = zip(buffers, strides, strict=True)
            buffers = tuple(x.shifted((extent - 1) * stride * x.unit) for x, stride in pairs)
        turned.append(Axis(extent, tuple(-s for s in strides) if strides[-1] < 0 else strides))
    return buffers, fold(turned)


class Scale(NamedTuple):
    """``sign * scalars[position]``, where a call's scalars are 1 and then its factors."""

    position: int = 0
    sign: int = 1

    def value(self, scalars: tuple[complex, ...]) -> complex:
        return self.sign * scalars[self.position]

    def negated(self, negate: bool) -> Scale:
        return Scale(self.position, -self.sign) if negate else self


ONE = Scale()
