"""The steps of grouped products on a GPU, and their kernels' arguments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from layoutbridge.core.dtypes import INT64
from layoutbridge.core.integers import ceil_div
from layoutbridge.engines.gpu.triton.call import Indexing, Integer, KernelCall
from layoutbridge.engines.gpu.triton.products import result_arguments, ways_of
from layoutbridge.engines.gpu.triton.tiled.tiles import Tile
from layoutbridge.planning.groups import Grouped, Grouping, Listed, Pair
from layoutbridge.planning.loops import Buffer
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.step import Step

# A program narrows the search for its group by this factor with each round of loads.
FAN_OUT = 256
_BLOCK = 1024
# The slots of a listed product: the table on the device, and the null address.
TABLE, NULL = range(2)


def reach_for(count: int) -> int:
    """The stride of the first round of a search among so many numbers."""
    reach = 1
    while reach * FAN_OUT < count:
        reach *= FAN_OUT
    return reach


def indexing_of(p: Product, tile: Tile) -> Indexing:
    count, m, n, k = p.sizes
    # Each group may end in a tile that is nearly empty.
    rows = m + min(count + 1, m) * tile.rows
    return Indexing(p.strided, p.axes, (rows, n, k, 2 * p.elements(OUT)))


def grouped_ways(p: Product, grouping: Grouping, tile: Tile) -> tuple[tuple[bool, int], ...]:
    """A group may start anywhere along the axis that is cut, so no vector runs along that."""
    ways = ways_of(p, indexing_of(p, tile), p.m, (), (tile.rows, 1, tile.columns, tile.depth))
    # For each tensor that has that axis, whether it runs along the rows.
    cut = {A: True, B: False} if grouping is Grouping.TERMS else {A: False, OUT: False}
    return tuple((way, 1 if cut.get(i) == way else width) for i, (way, width) in enumerate(ways))


def _arguments(p: Product, tile: Tile, ways: Any) -> tuple[Any, Any]:
    """``result`` and ``HOW``."""
    tensors, factors, kinds, steps = result_arguments(p, p.m, p.n)
    return (tensors, factors), (kinds, steps, tile.how(p, ways))


@dataclass(frozen=True, slots=True)
class Upload(Step):
    """Copy ``count`` 64-bit integers from the host."""

    source: Buffer
    target: Buffer
    count: int

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.source, self.target

    def __str__(self) -> str:
        return f"send {self.source.name} to the device"


@dataclass(frozen=True, slots=True)
class Tabulation(Step):
    """``tensors`` start with ``count`` sizes, or an index of ``total`` rows, ``step`` apart."""

    tensors: tuple[Buffer, ...]
    step: int
    count: int
    total: int
    wide: bool

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.tensors

    def _leading(self) -> tuple[Any, ...]:
        numbers = Integer(self.step, True), Integer(self.count, False)
        return self.tensors, *numbers, Integer(self.total, self.wide)


@dataclass(frozen=True, slots=True)
class RunningTotals(Tabulation):
    rows: int
    indexed: bool

    def call(self) -> KernelCall:
        arguments = *self._leading(), self.rows, self.indexed, _BLOCK
        return KernelCall("groups.tables:running_totals", arguments, 1)

    def __str__(self) -> str:
        return f"check {self.tensors[0].name}, and find where each group starts"


@dataclass(frozen=True, slots=True)
class SortRows(Tabulation):
    places: bool

    def call(self) -> KernelCall:
        arguments = *self._leading(), self.places, _BLOCK, self.wide
        return KernelCall("groups.tables:sort_rows", arguments, ceil_div(self.total, _BLOCK))

    def __str__(self) -> str:
        return "list the rows by group" if self.places else "count the rows of each group"


@dataclass(frozen=True, slots=True)
class GroupedTiles(Grouped):
    """``tables`` hold first rows, first tiles, the number of sound groups, and perhaps an order."""

    tile: Tile
    tables: tuple[Buffer, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.product.buffers, *self.tables)

    def call(self) -> KernelCall:
        p, tile, by_terms = self.product, self.tile, self.grouping is Grouping.TERMS
        (count, m, n, _), indexing = p.sizes, indexing_of(p, tile)
        result, how = _arguments(p, tile, grouped_ways(p, self.grouping, tile))
        across, down = ceil_div(n, tile.columns), ceil_div(m, tile.rows)
        arguments = (
            *(self.tables, result, tuple(map(indexing.group, (p.batch, p.m, p.n, p.k)))),
            tuple(map(indexing.divisor, (across, down))),
            *(Integer(reach_for(count + 1), False), how, tile.rows, tile.columns, indexing.wide),
        )
        kernel = f"groups.kernel:by_{'terms' if by_terms else 'rows'}"
        programs = across * (count * down if by_terms else min(down + count, m))
        return KernelCall(kernel, arguments, programs, tile.warps, tile.stages)

    def __str__(self) -> str:
        return f"{Grouped.__str__(self)}, in tiles of {self.tile.rows}x{self.tile.columns}"


@dataclass(frozen=True, slots=True)
class ListedTiles(Listed):
    """``by_rows`` says how most matrices lie in a, b and out."""

    tile: Tile
    by_rows: tuple[bool, ...]

    def arranged(self, pairs: Any) -> tuple[Any, int]:
        """The kernel's table, in which addresses and strides count real parts, and its programs."""
        a, b, out = (x.dtype.component.itemsize.bit_length() - 1 for x in self.product.matrices)
        shifts = np.array([a, b, out, 0, 0, 0, a, a, b, b, out, out, 0])
        table = pairs[: Pair.MIRROR + 1] >> shifts[:, None]
        tiles = table[Pair.M] // -self.tile.rows * (table[Pair.N] // -self.tile.columns)
        ends = tiles.cumsum()
        table[-1] = ends - tiles
        return table, int(ends[-1])

    def integers(self, count: int) -> tuple[int, int]:
        return count, reach_for(count)

    def call(self, count: int = 1, programs: int = 1) -> KernelCall:
        p, tile = self.product, self.tile
        a, b, out = (buffer._replace(slot=NULL) for buffer in p.matrices)
        p = p._replace(a=a, b=b, out=out, c=p.c and out)
        result, how = _arguments(p, tile, tuple((x, 1) for x in self.by_rows))
        integers = (Integer(value, False) for value in self.integers(count))
        table = Buffer("pairs", TABLE, INT64, 8, 8)
        arguments = table, result, *integers, how, tile.rows, tile.columns
        return KernelCall("groups.kernel:listed", arguments, programs, tile.warps, tile.stages)
