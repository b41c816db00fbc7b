"""Ways to vectorise a product on the CPU: where the lanes run, what is packed, and the tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product as combinations
from math import prod
from typing import NamedTuple

from layoutbridge.engines.cpu.blocks import by_stride, cuts_of
from layoutbridge.engines.cpu.machine import (
    Machine,
)
from layoutbridge.engines.cpu.simd.copies import lanes_for, pack_cycles, pack_for
from layoutbridge.engines.cpu.steps import (
    GROUPS,
    REVISITED_BY,
    Cut,
    Pack,
    lane_type,
)
from layoutbridge.planning.product import Product

# Bytes in one block of an operand, which must share the second-level cache, and its steps along k.
OPERAND_BYTES = 512 << 10
K_ROWS = 384
# Rows this far apart compete for the same cache sets, and each needs a prefetch stream.
_FAR_BYTES = 2048
FAR_ROWS = 16
# The largest tiles, in rows and columns, for so many registers.
_TILES = {
    32: [(8, 3), (6, 4), (5, 5), (4, 6), (3, 7), (2, 8)],
    16: [(6, 2), (4, 3), (2, 4)],
    8: [(4, 2), (2, 3)],
}


class Shape(NamedTuple):
    """A way to vectorise a product, before its blocks are chosen. ``cycles`` is an estimate."""

    cycles: float
    product: Product
    cuts: list[Cut]
    lane: int
    lanes: int
    rows: int
    columns: int
    depth: int
    packs: tuple[Pack | None, ...]
    pack_cycles: tuple[float, ...]
    far: bool

    @property
    def hope(self) -> float:
        return self.cycles + sum(self.pack_cycles)


def shapes_of(product: Product, machine: Machine, repack: bool) -> Iterator[Shape]:
    work = lane_type(product.work)
    for p in (product, product.swapped()):
        # The last cut gives lanes of one element, with which any strides will do.
        cuts = [*cuts_of(p), Cut("n", 1, (0, 0, 0))]
        candidates = {order[0] for i in range(3) if (order := by_stride(cuts, i))}
        longest = max(range(len(cuts)), key=lambda i: (cuts[i].group == "n", cuts[i].extent))
        for lane in sorted({*candidates, longest, len(cuts) - 1}):
            along = cuts[lane].group
            if along == "m" or (along != "n" and p is not product):
                continue
            lanes = lanes_for(cuts[lane].extent, work, machine)
            options = [_packs(p, cuts, position, lane, lanes, machine) for position in (0, 1)]
            for packs in combinations(*options):
                if any(packs) == repack:
                    yield _shape(p, cuts, lane, lanes, packs, machine)


def _is_far(cuts: Sequence[Cut], position: int) -> bool:
    """Whether walking k in this operand would take more streams than the caches follow."""
    steps = [(abs(c.strides[position]), c.extent) for c in cuts if c.group == "k"]
    steps = [step for step in steps if step[0]]
    return bool(steps) and min(steps)[0] >= _FAR_BYTES and prod(n for _, n in steps) > 2 * FAR_ROWS


def _in_place_slowdown(p: Product, cuts: Sequence[Cut], position: int, lane: int) -> float:
    """Unlike a packed block, a scattered one does not stay in cache while many tiles reuse it."""
    uses = prod(cut.extent for cut in cuts if cut.group == REVISITED_BY[position])
    itemsize, order = (p.a, p.b)[position].dtype.itemsize, by_stride(cuts, position)
    if uses <= 64 or p.elements(position) * itemsize <= OPERAND_BYTES // 8:
        return 1
    if cuts[lane].strides[position]:
        return 1.15 if uses <= 256 else 1.4
    return 1 if cuts[order[0]].group == "k" or uses <= 256 else 1.25


def _packs(
    p: Product, cuts: list[Cut], position: int, lane: int, lanes: int, machine: Machine
) -> list[Pack | None]:
    """The ways to read an operand that are worth trying. ``None`` reads it in place."""
    dtype, stride = (p.a, p.b)[position].dtype, cuts[lane].strides[position]
    awkward = dtype != lane_type(p.work) or _is_far(cuts, position)
    awkward = awkward or _in_place_slowdown(p, cuts, position, lane) > 1
    if stride:
        pack = pack_for(cuts, position, lane, lanes, dtype, p.work)
        return [pack] if stride != dtype.itemsize else [None, pack] if awkward else [None]
    # An operand that is broadcast to the lanes is repacked so that k runs fastest.
    inner = [i for i in by_stride(cuts, position) if cuts[i].group == "k"]
    if not inner or not awkward or cuts[lane].group != "n" or position:
        return [None]
    lanes = lanes_for(cuts[inner[0]].extent, lane_type(p.work), machine)
    return [None, pack_for(cuts, position, inner[0], lanes, dtype, p.work)]


def _shape(
    p: Product,
    cuts: list[Cut],
    lane: int,
    lanes: int,
    packs: tuple[Pack | None, ...],
    machine: Machine,
) -> Shape:
    along, extent, strides, _ = cuts[lane]
    steps = dict(zip(GROUPS, p.sizes, strict=True))
    steps[along] = steps[along] // extent * -(-extent // lanes)
    work = lane_type(p.work)
    masking = machine.masked_cycles if extent % lanes else 0
    far = any(not pack and _is_far(cuts, i) for i, pack in enumerate(packs))
    # Cycles to read each operand: an element from the first cache, or a vector from the second.
    fetch = 0.5 + lanes * work.itemsize / 80
    x, y = (
        (fetch if stride else 0.5) + (not pack) * (masking + 1.5 * (buffer.dtype != work))
        for pack, stride, buffer in zip(packs, strides, (p.a, p.b), strict=False)
    )
    multiply = {"int32": 0.75, "int64": 2}.get(work, 1 if work.kind == "c" else 0.5)
    # A complex tile holds each column twice.
    registers = machine.registers // (2 if work.kind == "c" else 1)
    scattered = along != "k" and lanes > 1 and strides[2] != p.out.dtype.itemsize
    spread = 1.5 if abs(strides[2]) <= 64 else 3
    store = 3 if along == "k" else 4 + spread * lanes if scattered else 1.5 + masking
    store += 2 * (steps["k"] // (FAR_ROWS if far else K_ROWS))
    options = []
    for rows, columns in _tiles(steps["m"], steps["n"], registers):
        loads = 1 + rows * x + columns * y
        # A sum waits for the one before it, unless it is short enough for tiles to overlap.
        step = max(multiply * rows * columns + 0.04 * loads, loads, min(4, steps["k"] / 8))
        tile = steps["k"] * step + rows * columns * store + rows + columns + 8
        options.append((tile * -(-steps["m"] // rows) * -(-steps["n"] // columns), rows, columns))
    cycles, rows, columns = min(options)
    cycles *= prod(_in_place_slowdown(p, cuts, i, lane) for i in (0, 1) if not packs[i])
    packing = tuple(pack_cycles(cuts, i, pack) if pack else 0 for i, pack in enumerate(packs))
    return Shape(
        steps["batch"] * cycles,
        p,
        cuts,
        lane,
        lanes,
        rows,
        columns,
        steps["k"],
        packs,
        packing,
        far,
    )


def _tiles(m: int, n: int, registers: int) -> set[tuple[int, int]]:
    """Tiles that fill the registers, shrunk so that they divide the block as evenly as they can."""
    return {
        (-(-m // -(-m // rows)), -(-n // -(-n // columns))) for rows, columns in _TILES[registers]
    }
