"""Products of many matrices whose sizes are known only when they run, as steps for any device."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any

import numpy as np

from layoutbridge.core.memory import view
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axis, Buffer
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.product import Product
from layoutbridge.planning.step import ProductStep
from layoutbridge.problem.settings import Settings

MOST_GROUPS = 1 << 24


class Grouping(StrEnum):
    """What a vector of integers says."""

    # How many rows of a and of the result each group has, or how many terms of the sum.
    ROWS = "rows"
    TERMS = "terms"
    # The group of each row.
    INDEX = "index"

    @property
    def function(self) -> str:
        return "gather_matmul" if self is Grouping.INDEX else "ragged_matmul"

    @property
    def argument(self) -> str:
        return "index" if self is Grouping.INDEX else "sizes"


class Pair(IntEnum):
    """The rows of a table of 64-bit integers that has a column for each product. Strides are bytes.

    Unless ``MIRROR`` is 0, the result's transpose is written there too. Unless ``NUMBERS`` is 0, it
    lists which rows of a and out take part, in rising order. The rest are the engine's to fill.
    """

    A = 0
    B = 1
    OUT = 2
    M = 3
    N = 4
    K = 5
    A_M = 6
    A_K = 7
    B_K = 8
    B_N = 9
    OUT_M = 10
    OUT_N = 11
    MIRROR = 12
    NUMBERS = 13
    WAY = 14
    START = 15
    COST = 16
    WORDS = 17


@dataclass(frozen=True, slots=True)
class Pairs(ProductStep):
    """Products that have the types, scalars and activation of ``product``, and their own extents.

    Each of its m, n and k is one axis, and its ``c`` is ``out`` or nothing. The rest of the choice
    of kernels waits for the extents, so the step keeps the device's ``model`` and the ``settings``.
    """

    model: Any
    settings: Settings

    @property
    def on_torch(self) -> bool:
        """Whether they come between torch's own operations."""
        return self.settings.rules == "torch"

    @property
    def packs(self) -> bool:
        """Whether blocks of the operands may be copied."""
        return self.settings.copy

    def remarks(self) -> str:
        copies = f"; copies about {self.copied_bytes:,} bytes block by block: {self.reason}"
        return copies * bool(self.reason)


@dataclass(frozen=True, slots=True)
class Listed(Pairs):
    """It runs on the host address of a table of ``Pair``, and that table's number of columns."""

    def __str__(self) -> str:
        a, b, out = (buffer.dtype for buffer in self.product.matrices)
        return f"multiply each pair of {a} and {b} into {out}: {self.product}{self.remarks()}"


@dataclass(frozen=True, slots=True)
class Grouped(Pairs):
    """One product for each index of the one batch axis. ``groups`` holds the sizes or the index."""

    grouping: Grouping
    groups: Buffer
    # The stride of those, and whether they lie on the host. They are then compact 64-bit integers.
    groups_step: int
    groups_on_host: bool

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.product.buffers, self.groups)

    def __str__(self) -> str:
        count, m, n, k = self.product.sizes
        cut = "k" if self.grouping is Grouping.TERMS else "m"
        return (
            f"contract {self.product}: m={m}, n={n}, k={k}, with {cut} in {count:,} groups by "
            f"{self.grouping.argument}{self.remarks()}"
        )


def table_at(address: int, count: int) -> Any:
    """The table of so many pairs at an address on the host."""
    return view(address, (Pair.WORDS, count), (8 * count, 8), np.dtype(np.int64))


def product_of(
    builder: PlanBuilder, work: Contraction, batch: tuple[int, ...], m: int, n: int, k: int
) -> Product:
    """A contraction with one axis for each of these modes, even if its extent is 1.

    Any ``c`` must be in ``out`` already.
    """
    a, b, out = terms = work.matrices
    *stacked, rows, columns, summed = (
        Axis(builder.extents[mode], tuple([term.strides.get(mode, 0) for term in terms]))
        for mode in (*batch, m, n, k)
    )
    return Product(
        *(a.buffer, b.buffer, out.buffer, None if work.c is None else out.buffer),
        *(tuple(stacked), (rows,), (columns,), (summed,)),
        *(work.alpha.negated(a.negated ^ b.negated ^ out.negated), work.beta, work.work),
        builder.settings.precision,
        work.epilogue.map(lambda term: term.buffer),
    )


def on_average(product: Product, grouping: Grouping) -> tuple[int, int, int]:
    """The m, n and k of a group of average size."""
    count, m, n, k = product.sizes
    share = max((k if grouping is Grouping.TERMS else m) // max(count, 1), 1)
    return (m, n, share) if grouping is Grouping.TERMS else (share, n, k)
