"""The tables of offsets from which the CPU kernels learn a block's extents and strides."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from layoutbridge.engines.cpu.simd.kernels.frame import ENTRY
from layoutbridge.engines.cpu.steps import GROUPS, GROUPS_OF, Cut, Pack, TiledProduct
from layoutbridge.exchange.numpy.adapter import address_of

Array = np.ndarray[Any, Any]
# How many steps a loop takes, and what each adds to the words of a row.
Loop = tuple[int, tuple[int, ...]]


def packed_strides(step: TiledProduct, position: int) -> tuple[list[int], int]:
    """The stride of each cut in an operand's packed block, and the bytes of that block.

    Along the lanes, the stride is that between vectors. Then k runs fastest, so that each row or
    column of a tile reads one stream.
    """
    pack, cuts = step.packs[position], step.cuts
    if pack is None:
        return [cut.strides[position] for cut in cuts], 0
    lanes = pack.mover.lanes
    moving = [i for i, cut in enumerate(cuts) if cut.strides[position]]
    strides, size = [0] * len(cuts), lanes * pack.mover.work.itemsize
    depth = [i for i in walk(step, "k") if i in moving]
    if pack.lane in depth:
        depth.sort(key=lambda i: i != pack.lane)
    for i in depth:
        strides[i], size = size, size * -(-cuts[i].block // (lanes if i == pack.lane else 1))
    # Streams a multiple of 1 KiB apart would compete for a few cache sets.
    size += 64 * (size % 1024 == 0)
    for i in (i for name in ("n", "m", "batch") for i in walk(step, name) if i in moving):
        strides[i], size = size, size * -(-cuts[i].block // (lanes if i == pack.lane else 1))
    return strides, size


def walk(step: TiledProduct, group: str) -> list[int]:
    """A group's cuts, fastest first, in the order of the largest tensor that is used in place."""
    cuts = step.cuts
    holders = [i for i in range(3) if group in GROUPS_OF[i]]
    leader = max(holders, key=lambda i: (i == 2 or not step.packs[i], step.product.elements(i)))
    members = [i for i, cut in enumerate(cuts) if cut.group == group]
    return sorted(members, key=lambda i: (i != step.lane, abs(cuts[i].strides[leader])))


class Tables:
    """Makes headers, and keeps alive what they point to. Equal tables are made once."""

    def __init__(self) -> None:
        self._made: dict[Any, Array] = {}

    def _span(
        self,
        start: tuple[int, ...],
        loops: Sequence[Loop],
        multiple: int = 1,
        most: int | None = None,
    ) -> tuple[int, int]:
        """The addresses that bound a table. ``loops`` run fastest first."""
        key = start, tuple(loops), multiple, most
        if key not in self._made:
            table = np.array([start], np.int64)
            for count, steps in loops:
                if count > 1:
                    moves = np.arange(count)[:, None, None] * np.array(steps, np.int64)
                    table = (moves + table).reshape(-1, ENTRY)
            if most is not None:
                np.minimum(table[:, -1], most, out=table[:, -1])
            end = len(table) + -len(table) % multiple
            self._made[key] = table.take(np.arange(end + multiple), axis=0, mode="clip")[:end]
        table = self._made[key]
        return address_of(table), address_of(table) + table.nbytes

    def _header(self, *words: int) -> int:
        return address_of(self._made.setdefault(words, np.array(words, np.int64)))

    def copy(
        self,
        cuts: Sequence[Cut],
        extents: Sequence[int],
        position: int,
        pack: Pack,
        targets: Sequence[int],
    ) -> int:
        """The header for a block with these extents. ``targets`` are like packed strides."""
        lanes, loops = pack.mover.lanes, list[Loop]()
        for i, (cut, extent, target) in enumerate(zip(cuts, extents, targets, strict=True)):
            source, squares = cut.strides[position], -(-extent // lanes)
            if i == pack.lane:
                loops.append((squares, (source * lanes, target, -lanes, 0)))
            elif i == pack.across:
                loops.append((squares, (source * lanes, target * lanes, 0, -lanes)))
            elif target:
                loops.append((extent, (source, target, 0, 0)))
        # The source is read in its own order, which is what its prefetcher can follow.
        loops.sort(key=lambda loop: abs(loop[1][0]))
        # The inner table's span is also how far ahead the kernel prefetches.
        fewest = 32 if pack.across is None else 4
        inner = next(
            (i for i in range(1, len(loops)) if prod(count for count, _ in loops[:i]) >= fewest),
            len(loops),
        )
        rows, row_stride = (
            (0, 0) if pack.across is None else (extents[pack.across], targets[pack.across])
        )
        return self._header(
            *self._span((0, 0, extents[pack.lane], rows), loops[inner:]),
            *self._span((0,) * ENTRY, loops[:inner]),
            cuts[pack.lane].strides[position],
            row_stride,
        )

    def tile(
        self,
        step: TiledProduct,
        extents: Sequence[int],
        walks: Sequence[Sequence[int]],
        strides: Sequence[tuple[int, ...]],
    ) -> int:
        """The header for a block with these extents. Along the lanes, ``strides`` step a vector."""
        tile, words = step.tile, list[int]()
        for group, cuts in zip(GROUPS, walks, strict=True):
            loops = [
                (-(-extents[i] // tile.lanes), (*strides[i], -tile.lanes))
                if i == step.lane
                else (extents[i], (*strides[i], 0))
                for i in cuts
            ]
            start = (0, 0, 0, extents[step.lane] if step.lane in cuts else 0)
            multiple = {"m": tile.rows, "n": tile.columns}.get(group, 1)
            words += self._span(start, loops, multiple, tile.lanes)
        return self._header(*words, step.cuts[step.lane].strides[2])
