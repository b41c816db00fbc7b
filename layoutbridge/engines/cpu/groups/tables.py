"""The table of pairs for a ragged or a gathered product, from its sizes or its index."""

from __future__ import annotations

from typing import Any

import numpy as np

from layoutbridge.core.memory import address_of, view
from layoutbridge.planning.groups import Grouped, Grouping, Pair
from layoutbridge.planning.product import OUT, A, B, Product

_INTEGER = np.dtype(np.int64)


def template_of(p: Product) -> Any:
    """The one column for a product's whole m, n and k, with offsets in place of addresses."""
    ((m, down),), ((n, across),), ((k, along),) = p.m, p.n, p.k
    a, b, out = (buffer.unit for buffer in p.matrices)
    column = np.zeros((Pair.WORDS, 1), np.int64)
    column[: Pair.MIRROR, 0] = (
        *(p.a.offset, p.b.offset, p.out.offset, m, n, k),
        *(down[A] * a, along[A] * a, along[B] * b, across[B] * b),
        *(down[OUT] * out, across[OUT] * out),
    )
    return column


class Tabulator:
    """The sizes or the index are compact 64-bit integers, whose values have been checked."""

    def __init__(self, step: Grouped) -> None:
        p = step.product
        self._template, self._grouping = template_of(p), step.grouping
        self._slots, self._slot = [x.slot for x in p.matrices], step.groups.slot
        ((self._count, strides),), self._rows = p.batch, p.sizes.m
        self._b_step, self._out_step = strides[B] * p.b.unit, strides[OUT] * p.out.unit

    def __call__(self, pointers: list[int]) -> tuple[Any, Any]:
        """The table, and the numbers of rows that it points to."""
        a, b, out = (pointers[slot] for slot in self._slots)
        template, grouping, order = self._template, self._grouping, None
        length = self._rows if grouping is Grouping.INDEX else self._count
        sizes = (
            view(pointers[self._slot], (length,), (8,), _INTEGER) if length else np.zeros(0, int)
        )
        if grouping is Grouping.INDEX:
            sizes, order = np.bincount(sizes, minlength=self._count), _sorted(sizes, self._count)
        if grouping is Grouping.TERMS:
            groups = np.arange(length)
        else:
            sizes = sizes[groups := sizes.nonzero()[0]]
        ends = sizes.cumsum()
        starts, used = ends - sizes, len(sizes)
        rest = self._rows - (ends.item(-1) if used else 0) if grouping is Grouping.ROWS else 0
        table = template.repeat(used + bool(rest), 1)
        table[: Pair.M] += [[a], [b], [out]]
        fields = table[:, :used]
        if grouping is Grouping.TERMS:
            fields[Pair.K] = sizes
            fields[Pair.A] += starts * template.item(Pair.A_K)
            fields[Pair.B] += starts * template.item(Pair.B_K)
            fields[Pair.OUT] += groups * self._out_step
            return table, None
        fields[Pair.M] = sizes
        fields[Pair.B] += groups * self._b_step
        if order is not None:
            fields[Pair.NUMBERS] = starts * 8 + address_of(order)
            return table, order
        fields[Pair.A] += starts * template.item(Pair.A_M)
        fields[Pair.OUT] += starts * template.item(Pair.OUT_M)
        if rest:
            # The rows after the last group are an empty sum.
            table[Pair.OUT, -1] += (self._rows - rest) * template.item(Pair.OUT_M)
            table[Pair.M, -1], table[Pair.K, -1] = rest, 0
        return table, None


def _sorted(index: Any, count: int) -> Any:
    """The rows by group. NumPy sorts 16-bit numbers in linear time, and wider ones in two turns."""
    order = index.astype(np.uint8 if count <= 1 << 8 else np.uint16).argsort(kind="stable")
    if count > 1 << 16:
        order = order[(index[order] >> 16).astype(np.uint16).argsort(kind="stable")]
    return order
