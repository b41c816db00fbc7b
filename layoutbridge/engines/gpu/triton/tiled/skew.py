"""Whole vectors in narrow rows of odd length: a tile takes rows that are misaligned alike."""

from __future__ import annotations

from typing import NamedTuple

from layoutbridge.core.integers import round_up
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu.triton.access import vector_width
from layoutbridge.planning.loops import Axes, volume
from layoutbridge.planning.product import OUT, A, Product

# Rows must be so long, and their tiles may have room for so many times their number.
_LONG, _ROOM = 512, 1.35
# With longer sums, writing the result takes little of the time.
_SHORT_K = 128
Ways = tuple[tuple[bool, int], ...]


class Skew(NamedTuple):
    """A tile's rows lie ``apart``, for the sake of a's vectors or else of out's."""

    apart: int = 1
    of_out: bool = False

    @property
    def of_a(self) -> bool:
        return self.apart > 1 and not self.of_out

    def ways(self, usual: Ways) -> Ways:
        """No other vector runs along m, or along the side that is shifted."""
        if self.apart == 1:
            return usual
        (a_by_k, a), (b_by_n, b), (out_by_n, out) = usual
        if self.of_out:
            return (a_by_k, a if a_by_k else 1), (b_by_n, 1 if b_by_n else b), (True, self.apart)
        return (True, self.apart), (b_by_n, b if b_by_n else 1), (out_by_n, out if out_by_n else 1)


def _apart(p: Product, position: int, along: Axes, rows: int) -> int:
    buffer = p.matrices[position]
    width = PLAN_ALIGNMENT // buffer.dtype.itemsize
    if len(p.m) != 1 or len(along) != 1 or width < 8 or p.work.kind == "c":
        return 1
    long = along[0].strides[position] == 1 and along[0].extent >= _LONG
    enough = (
        round_up(p.m[0].extent, width * rows) <= _ROOM * p.m[0].extent
        and buffer.alignment == PLAN_ALIGNMENT
    )
    return width if long and enough and vector_width(buffer, position, p.axes, along) < width else 1


def writes_odd_rows(p: Product, rows: int) -> bool:
    """Whether the time goes to writing a result whose rows are misaligned."""
    plain = p.c is None and volume(p.k) <= _SHORT_K and p.along_k(A)
    return plain and _apart(p, OUT, p.n, rows) > 1


def skew_of(p: Product, rows: int, columns: int, depth: int) -> Skew:
    if columns > 64:
        return Skew()
    if writes_odd_rows(p, rows):
        return Skew(_apart(p, OUT, p.n, rows), of_out=True)
    return Skew(_apart(p, A, p.k, rows) if depth >= 64 else 1)
