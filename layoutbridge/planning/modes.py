"""Tensors as strides by mode: group modes into batch, m, n and k, and fold each group."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from layoutbridge.core.layout import TensorSpec
from layoutbridge.planning.step import Axes, Axis, Buffer


class Term(NamedTuple):
    """A tensor in a plan. ``strides`` has the modes along which its extent exceeds 1.

    An ``own`` term was made by the plan, so repacking it stages nothing of the caller's.
    """

    buffer: Buffer
    strides: dict[int, int]
    negated: bool = False
    own: bool = False

    def ordered(self, modes: Iterable[int]) -> list[int]:
        """The modes from slowest to fastest in this tensor. Those it lacks come first."""
        return sorted(modes, key=lambda mode: -abs(self.strides.get(mode) or 2**63))

    @property
    def fastest(self) -> int | None:
        return self.ordered(self.strides)[-1] if self.strides else None


def as_term(name: str, slot: int, spec: TensorSpec, modes: Sequence[int]) -> Term:
    strides: dict[int, int] = {}
    for mode, extent, stride in zip(modes, spec.shape, spec.strides, strict=True):
        if extent > 1:
            # A repeated mode is a diagonal, which steps along all its axes at once.
            strides[mode] = strides.get(mode, 0) + stride
    conjugated = spec.conjugated and spec.dtype.kind == "c"
    buffer = Buffer(
        name, slot, spec.dtype, spec.unit, spec.alignment, 0, conjugated, spec.byte_swapped
    )
    return Term(buffer, strides, spec.negated)


class Groups(NamedTuple):
    batch: list[int]
    m: list[int]
    n: list[int]
    k: list[int]


def group(a: Term, b: Term, out: Iterable[int]) -> Groups:
    """Sort modes by which operand moves along them, so a zero stride counts as a broadcast."""
    groups = Groups([], [], [], [])
    kept = list(out)
    for mode in kept:
        in_a, in_b = bool(a.strides.get(mode)), bool(b.strides.get(mode))
        if not in_a and not in_b:
            in_a, in_b = mode in a.strides, mode in b.strides
        (groups.batch if in_a == in_b else groups.m if in_a else groups.n).append(mode)
    groups.k.extend(mode for mode in a.strides | b.strides if mode not in kept)
    return groups


def axes_of(modes: Iterable[int], terms: Sequence[Term], extents: Mapping[int, int]) -> Axes:
    """The fewest loops that visit these modes in all the terms together."""
    return fold(
        Axis(extents[mode], tuple(term.strides.get(mode, 0) for term in terms)) for mode in modes
    )


def fold(axes: Iterable[Axis]) -> Axes:
    """Merge axes that continue one another in every buffer; order them by the last buffer."""
    folded: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: [abs(s) for s in reversed(axis.strides)]):
        for i, (extent, strides) in enumerate(folded):
            if axis.strides == tuple(stride * extent for stride in strides):
                folded[i] = Axis(extent * axis.extent, strides)
                break
        else:
            folded.append(axis)
    return tuple(reversed(folded))
