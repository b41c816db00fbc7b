"""The tables of offsets from which the kernels learn a block's extents and strides."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from struct import pack as pack_words
from typing import Any

import numpy as np

from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.core.memory import address_of
from layoutbridge.engines.cpu.blocks import GROUPS, GROUPS_OF, Cut, by_stride
from layoutbridge.engines.cpu.machine import LINE_BYTES
from layoutbridge.engines.cpu.simd.dots import HALVED
from layoutbridge.engines.cpu.simd.helpers import runtime
from layoutbridge.engines.cpu.simd.steps import UNIT_SIDE, Pack, TiledProduct, Use
from layoutbridge.planning.product import OUT, A, B

# How many steps a loop takes, then what each adds to the words of a row.
Loop = tuple[int, ...]
# A group's cuts, fastest first.
Walks = dict[str, list[int]]
_NO_CEILING = 1 << 62
# How far ahead a pass prefetches, give or take a factor.
_NEAR_VECTORS, _NEAR_SQUARES, _FARTHEST = 32, 4, 4
# About what Python takes to keep an array.
_ARRAY_BYTES = 400


def walks_of(step: TiledProduct) -> Walks:
    """Each group is walked in the order of the largest tensor that is used in place."""
    cuts, walks = step.cuts, Walks()
    ranks = [(i == OUT or not step.packs[i], step.product.elements(i)) for i in (A, B, OUT)]
    for group in GROUPS:
        members = walks[group] = [i for i, cut in enumerate(cuts) if cut.group == group]
        if len(members) > 1:
            leader = max((i for i in (A, B, OUT) if group in GROUPS_OF[i]), key=ranks.__getitem__)
            members.sort(key=lambda i: (i != step.lane, abs(cuts[i].strides[leader])))
    return walks


def packed_strides(
    step: TiledProduct, position: int, walks: Walks, extents: Sequence[int] = ()
) -> tuple[list[int], int]:
    """The stride of each cut in an operand's packed block, and the bytes of that block.

    Along the lanes, the stride is that between vectors. Then k runs fastest, so that each row or
    column of a tile reads one stream. For the matrix units, the rows of a block with these
    ``extents`` leave no gaps.
    """
    pack, cuts = step.packs[position], step.cuts
    if pack is None:
        return [], 0
    lanes = pack.kernel.lanes
    strides, size = [0] * len(cuts), lanes * pack.kernel.work.itemsize
    units, line = step.tile.units, 0
    for group in ("k", "n", "m", "batch"):
        used = size
        for i in sorted(walks[group], key=lambda i: group != "k" or i != pack.lane):
            if cuts[i].strides[position]:
                block = round_up(cuts[i].block, UNIT_SIDE if units and group == "k" else 1)
                strides[i] = used
                size *= ceil_div(block, lanes if i == pack.lane else 1)
                used = used * extents[i] if units and extents and group == "m" else size
        # Streams a multiple of 1 KiB apart would compete for a few cache sets.
        size += LINE_BYTES * (group == "k" and size % 1024 == 0)
        line = line or size
    # The units read whole squares of rows.
    return strides, size + units * UNIT_SIDE * line * (position == A)


def _parted(loops: list[Loop], wanted: int) -> tuple[list[Loop], list[Loop]]:
    """Inner loops of about so many steps, and the rest. A long loop may be parted between them."""
    steps = 1
    for i, (count, *moves) in enumerate(loops):
        if steps >= wanted:
            return loops[:i], loops[i:]
        if i and steps * count > _FARTHEST * wanted:
            least = ceil_div(wanted, steps)
            parts = [*range(least, _FARTHEST * least), *range(least - 1, least // _FARTHEST, -1)]
            if part := next((x for x in parts if not count % x), 0):
                rest = count // part, *[move * part for move in moves]
                return [*loops[:i], (part, *moves)], [rest, *loops[i + 1 :]]
        steps *= count
    return loops, []


class Tables:
    """Makes tables and headers, and keeps them alive. Equal ones are made once."""

    def __init__(self) -> None:
        self._made: dict[Any, tuple[int, int]] = {}
        self._arrays: list[Any] = []

    @property
    def nbytes(self) -> int:
        return sum([array.nbytes + _ARRAY_BYTES for array in self._arrays])

    def record(self, *words: int) -> int:
        """The address of these words."""
        if words not in self._made:
            self._arrays.append(array := np.array(words, np.int64))
            self._made[words] = address_of(array), 0
        return self._made[words][0]

    def _span(
        self,
        start: Sequence[int],
        loops: Sequence[Loop],
        multiple: int = 1,
        ceiling: int = _NO_CEILING,
    ) -> tuple[int, int]:
        """The addresses that bound a table. ``loops`` run fastest first."""
        width, rows = len(start), round_up(prod([loop[0] for loop in loops]), multiple)
        words = width, len(loops), rows + multiple, ceiling, *start, *sum(loops, ())
        recipe = pack_words(f"{len(words)}q", *words)
        if (key := (recipe, rows)) not in self._made:
            self._arrays.append(table := np.empty((rows + multiple) * width, np.int64))
            runtime().fill(address := address_of(table), recipe)
            self._made[key] = address, address + 8 * width * rows
        return self._made[key]

    def combine(
        self,
        cuts: Sequence[Cut],
        extents: Sequence[int],
        pack: Pack,
        positions: Sequence[int],
        targets: Sequence[int],
        origin: Sequence[int] = (),
        rest: Sequence[int] = (),
    ) -> int:
        """The header for a block with these extents. ``targets`` are like packed strides.

        ``origin`` has the offsets of its start in the target and the sources. ``rest`` ends it.
        """
        lanes, loops = pack.kernel.lanes, list[Loop]()
        for i, (cut, extent, target) in enumerate(zip(cuts, extents, targets, strict=True)):
            if i == pack.across and pack.kernel.rows:
                continue
            if i in (pack.lane, pack.across):
                moves = (-lanes, 0, target) if i == pack.lane else (0, -lanes, target * lanes)
                sources = [cut.strides[position] * lanes for position in positions]
                loops.append((ceil_div(extent, lanes), *moves, *sources))
            elif target and extent > 1:
                loops.append((extent, 0, 0, target, *[cut.strides[x] for x in positions]))
        # Sources are read in their own order, which is what their prefetcher can follow.
        loops.sort(key=lambda loop: sum(map(abs, loop[-len(positions) :])))
        # The inner table's span is also how far ahead the kernel prefetches.
        squares = pack.across is not None and not pack.kernel.rows
        near = _NEAR_SQUARES if squares else _NEAR_VECTORS // (pack.kernel.rows or 1)
        inner, outer = _parted(loops, near)
        across = pack.lane if pack.across is None else pack.across
        zeros = [0] * (1 + len(positions))
        return self.record(
            *self._span([extents[pack.lane], extents[across], *(origin or zeros)], outer),
            *self._span([0, 0, *zeros], inner),
            *(0, targets[across]),
            *[
                word
                for x, use in zip(positions, pack.kernel.sources, strict=True)
                for word in (self._stride(cuts[pack.lane], x, use, lanes), cuts[across].strides[x])
            ],
            *rest,
        )

    def twins(
        self,
        cuts: Sequence[Cut],
        extents: Sequence[int],
        pack: Pack,
        position: int,
        targets: Sequence[int],
        lone: int,
    ) -> int:
        """The header that packs a block as twins. Zeros fill the lane of ``lone`` last terms."""
        distance, terms = cuts[0].strides[position], cuts[0].extent
        whole, further = extents[HALVED] - bool(lone), 0

        def header(count: int, origin: Sequence[int], kept: int) -> int:
            part = [count if i == HALVED else extent for i, extent in enumerate(extents)]
            rest = distance, kept, further
            return self.combine(cuts, part, pack, [position], targets, origin, rest)

        if lone:
            # Nothing follows those terms, so they are read with earlier ones, which are masked.
            step = targets[HALVED] // (pack.kernel.lanes if pack.lane == HALVED else 1)
            spare = terms - lone
            origin = whole * step, (terms * whole - spare) * distance
            further = header(1, origin, -1 << 32 // terms * spare)
        return header(whole, (), -1) if whole else further

    def tile(
        self,
        step: TiledProduct,
        extents: Sequence[int],
        walks: Walks,
        strides: Sequence[Sequence[int]],
    ) -> int:
        """The header for a block with these extents. Along the lanes, ``strides`` step a vector."""
        tile, words, lane = step.tile, list[int](), step.lane
        multiples, origin = {"m": tile.rows, "n": tile.columns}, [0] * len(strides[lane])
        for group, cuts in walks.items():
            key = group, *[extents[i] for i in cuts]
            if key not in self._made:
                loops = [
                    (ceil_div(extents[i], tile.lanes), -tile.lanes, *strides[i])
                    if i == lane
                    else (extents[i], 0, *strides[i])
                    for i in cuts
                ]
                start = extents[lane] if lane in cuts else 0, *origin
                self._made[key] = self._span(start, loops, multiples.get(group, 1), tile.lanes)
            words += self._made[key]
        uses = enumerate((*tile.operands, tile.out, *tile.epilogue.tensors))
        along = [self._stride(step.cuts[lane], *x, tile.lanes) for x in uses]
        row_bytes = 8 * (1 + len(origin))
        tiles = prod(
            (words[2 * i + 1] - words[2 * i]) // row_bytes // multiples.get(group, 1)
            for i, group in enumerate(GROUPS[:3])
        )
        sweeps = list[int]()
        for position in tile.sweeps:
            first, end = self._lines(step, position)
            sweeps += first, end, 8 * ceil_div(end - first, 8 * tiles)
        return self.record(*words, *along, *sweeps)

    def _lines(self, step: TiledProduct, position: int) -> tuple[int, int]:
        """A table of offsets that touch each cache line of a whole block, in address order."""
        cuts, run, loops = step.cuts, step.product.matrices[position].dtype.itemsize, list[Loop]()
        for i in by_stride(cuts, position):
            stride, count = cuts[i].strides[position], cuts[i].block
            if not loops and 0 < stride <= run + LINE_BYTES:
                run += (count - 1) * stride
            elif count > 1:
                loops.append((count, stride))
        return self._span(
            [0], [(ceil_div(run, LINE_BYTES) + (run > LINE_BYTES), LINE_BYTES), *loops]
        )

    def _stride(self, cut: Cut, position: int, use: Use, lanes: int) -> int:
        """The word that tells a kernel where a vector's lanes are. Spare runs repeat the last."""
        if not use.run:
            return cut.strides[position]
        starts = cut.listed(position)[:: use.run]
        return self.record(*starts, *starts[-1:] * (lanes // use.run - len(starts)))
