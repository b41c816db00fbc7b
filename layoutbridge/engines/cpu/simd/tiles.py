"""Ways to vectorise a product on the CPU: where the lanes run, what is packed, and the tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product as combinations
from math import prod
from typing import NamedTuple

from layoutbridge.core.dtypes import BFLOAT16
from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blocks import GROUPS, REVISITED_BY, TWINS, Cut, by_stride, cuts_of
from layoutbridge.engines.cpu.machine import LINE_BYTES, Machine
from layoutbridge.engines.cpu.simd.access import (
    extra_cycles,
    lane_use,
    lanes_for,
    pack_cycles,
    pack_for,
    target_use,
)
from layoutbridge.engines.cpu.simd.bundles import bundled
from layoutbridge.engines.cpu.simd.dots import (
    FEWEST_LANES,
    has_dots,
    has_units,
    shifts_sign,
    twinned,
)
from layoutbridge.engines.cpu.simd.steps import UNIT_SIDE, Access, Pack, lane_type
from layoutbridge.planning.product import EPILOGUE, OUT, A, B, Product

_MOST_OPERAND_BYTES = 512 << 10
# The most steps along k in one block.
K_ROWS = 384
# Rows this far apart compete for the same cache sets, and each needs a prefetch stream.
_FAR_BYTES = 2048
FAR_ROWS = 16
# Stores a multiple of this apart drive one another's lines out of the first cache.
_ALIASED_BYTES = 1024
# So many twins in each of a tile's rows stay in the first cache while the matrix units work.
UNIT_ROWS = 128
_WIDE = 4
_BUNDLES = ("n", OUT), ("n", B), ("batch", OUT)
# A vector in no more pieces than this may be read where it lies.
_PIECES = 4
# The largest tiles, in rows and columns, for so many registers.
_TILES = {
    32: [(8, 3), (6, 4), (5, 5), (4, 6), (3, 7), (2, 8)],
    16: [(6, 2), (4, 3), (2, 4)],
    8: [(3, 2), (2, 3)],
}
# Each tile is a kernel to compile, so any but the first two must save this share or so many cycles.
_RARE_SHARE, _RARE_CYCLES = 0.08, 3e5


def operand_bytes(machine: Machine) -> int:
    """Bytes in one block of an operand, which must share the second-level cache."""
    return min(machine.cache_bytes // 2, _MOST_OPERAND_BYTES)


class Shape(NamedTuple):
    """A way to vectorise a product, before its blocks are chosen. ``cycles`` is an estimate."""

    cycles: float
    product: Product
    swapped: bool
    cuts: list[Cut]
    lane: int
    lanes: int
    rows: int
    columns: int
    packs: tuple[Pack | None, ...]
    pack_cycles: tuple[float, ...]
    far: bool
    bundle: tuple[str, int] | None = None

    @property
    def hope(self) -> float:
        return self.cycles + sum(self.pack_cycles)


def lane_cuts(
    product: Product, machine: Machine, bundle: tuple[str, int] | None, dots: bool = False
) -> list[Cut]:
    """The last cut is the bundle, or else has lanes of one element, which any strides allow."""
    cuts, lanes = cuts_of(product), machine.vector_bytes // lane_type(product.work).itemsize
    cuts = (dots and twinned(product, cuts, machine)) or cuts
    single = Cut("n", 1, (0,) * len(product.strided))
    return (bundle and bundled(cuts, *bundle, lanes)) or [*cuts, single]


def real_operand(p: Product) -> int | None:
    """The position of a real operand of a complex product, which halves the multiplications."""
    real = (i for i in (A, B) if p.work.kind == "c" and p.factors[i].dtype.kind != "c")
    return next(real, None)


def shapes_of(product: Product, machine: Machine) -> Iterator[Shape]:
    yield from dot_shapes(product, machine)
    for swapped, p in ((False, product), (True, product.swapped())):
        cuts = lane_cuts(p, machine, None)
        candidates = {order[0] for i in (A, B, OUT) if (order := by_stride(cuts, i))}
        longest = max(range(len(cuts)), key=lambda i: (cuts[i].group == "n", cuts[i].extent))
        for lane in sorted({*candidates, longest, len(cuts) - 1}):
            along = cuts[lane].group
            if along == "m" or (along != "n" and swapped):
                continue
            for packs in combinations(*(_packs(p, cuts, i, lane, machine) for i in (A, B))):
                yield shape_of(p, swapped, cuts, lane, packs, machine)
        seen = [cuts]
        for bundle in _BUNDLES:
            wanted = len(getattr(p, bundle[0])) > 1 and (bundle[0] == "n" or not swapped)
            if wanted and (cuts := lane_cuts(p, machine, bundle)) not in seen:
                seen.append(cuts)
                lane = len(cuts) - 1
                for packs in combinations(*(_packs(p, cuts, i, lane, machine) for i in (A, B))):
                    yield shape_of(p, swapped, cuts, lane, packs, machine)._replace(bundle=bundle)


def dot_shapes(product: Product, machine: Machine) -> Iterator[Shape]:
    """The ways with two terms of the sum in each lane."""
    for swapped, p in ((False, product), (True, product.swapped())) * has_dots(product, machine):
        cuts = lane_cuts(p, machine, None, dots=True)
        if cuts[0].group != TWINS:
            return
        inner, *_ = (i for i in by_stride(cuts, A) if cuts[i].group == "k")
        units = has_units(p, machine)
        # Beside the matrix units, dot products of bfloat16 are no faster than float32's products.
        if machine.bfloat16_units == "tiles" and not (units or p.work.is_exact):
            continue
        for lane, cut in enumerate(cuts):
            if units and target_use(p, cut, UNIT_SIDE, machine).step:
                continue
            batch = cut.group == "batch" and cut.strides[A] and not (swapped or units)
            if (batch or cut.group == "n") and cut.strides[B] and cut.extent >= FEWEST_LANES:
                lanes = UNIT_SIDE * units
                packs = [
                    pack_for(cuts, i, x, lane if cut.strides[i] else inner, p.work, machine, lanes)
                    for i, x in enumerate(p.factors)
                ]
                flips = shifts_sign(p, cuts, machine)
                packs[A] = packs[A]._replace(kernel=packs[A].kernel._replace(flips=flips))
                yield shape_of(p, swapped, cuts, lane, tuple(packs), machine)


def is_far(cuts: Sequence[Cut], position: int) -> bool:
    """Whether walking k in this operand would take more streams than the caches follow."""
    steps = [(abs(c.strides[position]), c.extent) for c in cuts if c.group == "k"]
    steps = [step for step in steps if step[0]]
    return bool(steps) and min(steps)[0] >= _FAR_BYTES and prod(n for _, n in steps) > 2 * FAR_ROWS


def _in_place_slowdown(
    p: Product, cuts: Sequence[Cut], position: int, lane: int, machine: Machine
) -> float:
    """Unlike a packed block, a scattered one does not stay in cache while many tiles reuse it."""
    uses = prod(cut.extent for cut in cuts if cut.group == REVISITED_BY[position])
    nbytes = p.elements(position) * p.factors[position].dtype.itemsize
    if uses <= 64 or nbytes <= operand_bytes(machine) // 8:
        return 1
    if cuts[lane].strides[position]:
        return costs.REREAD_SLOWDOWN if uses <= 256 else costs.OFTEN_REREAD_SLOWDOWN
    along_k = cuts[by_stride(cuts, position)[0]].group == "k"
    return 1 if along_k or uses <= 256 else costs.OFTEN_BROADCAST_SLOWDOWN


def _packs(
    p: Product, cuts: list[Cut], position: int, lane: int, machine: Machine
) -> list[Pack | None]:
    """The ways to read an operand that are worth trying. ``None`` reads it in place."""
    buffer, stride = p.factors[position], cuts[lane].strides[position]
    awkward = buffer.dtype != lane_type(p.work) or buffer.conjugated or is_far(cuts, position)
    awkward = awkward or _in_place_slowdown(p, cuts, position, lane, machine) != 1
    if stride:
        pack = pack_for(cuts, position, buffer, lane, p.work, machine)
        _, access, _, _, run, _ = lane_use(buffer, cuts[lane], position, machine)
        if access == Access.STRIDED:
            return [None, pack] if run * _PIECES >= pack.kernel.lanes else [pack]
        return [None, pack] if awkward or access == Access.STEPPED else [None]
    # An operand that is broadcast to the lanes is repacked so that k runs fastest.
    inner = [i for i in by_stride(cuts, position) if cuts[i].group == "k"]
    if not inner or not awkward or cuts[lane].group != "n" or position == B:
        return [None]
    return [None, pack_for(cuts, position, buffer, inner[0], p.work, machine)]


def shape_of(
    p: Product,
    swapped: bool,
    cuts: list[Cut],
    lane: int,
    packs: tuple[Pack | None, ...],
    machine: Machine,
) -> Shape:
    (along, extent, strides, *_), work = cuts[lane], lane_type(p.work)
    lanes, steps = lanes_for(extent, work, machine), dict(zip(GROUPS, p.sizes, strict=True))
    steps["k"] = prod([cut.extent for cut in cuts if cut.group == "k"])
    if units := cuts[0].group == TWINS and has_units(p, machine):
        lanes = UNIT_SIDE
    plain = all(s in (0, x.dtype.itemsize) for s, x in zip(strides, p.factors, strict=False))
    # A few sums would each wait for their last addition, unless a vector takes several registers.
    few = along == "k" and steps["m"] * steps["n"] <= 2 and plain and not any(packs)
    width = _WIDE if few and extent >= 2 * _WIDE * lanes else 1
    lanes *= width
    steps[along] = steps[along] // extent * ceil_div(extent, lanes)
    masking = costs.MASKED_CYCLES[machine.instructions] if extent % lanes else 0
    # Along k, only the last vector of a run is masked.
    masking /= ceil_div(extent, lanes) if along == "k" else 1
    far = any(not pack and is_far(cuts, i) for i, pack in enumerate(packs))

    def reading(position: int) -> float:
        """An element comes from the first cache, and a vector from the second."""
        buffer, stride = p.strided[position], strides[position]
        cycles = costs.LOAD_CYCLES
        cycles += bool(stride) * lanes * work.itemsize / costs.CACHE_BYTES_PER_CYCLE
        if position < OUT and packs[position]:
            return cycles
        cycles += masking + costs.WIDEN_CYCLES * (buffer.dtype != work or buffer.conjugated)
        return cycles + extra_cycles(lane_use(buffer, cuts[lane], position, machine), lanes)

    target, real = target_use(p, cuts[lane], lanes, machine), real_operand(p) is not None
    if along == "k":
        store = costs.TOTAL_CYCLES
    elif target.access == Access.STRIDED:
        near = max(map(abs, cuts[lane].listed(OUT)), default=abs(strides[OUT]) * lanes)
        each = costs.SCATTER_NEAR_CYCLES if near <= LINE_BYTES * lanes else costs.SCATTER_FAR_CYCLES
        if strides[OUT] and not (strides[OUT] % _ALIASED_BYTES or cuts[lane].listed(OUT)):
            each = costs.SCATTER_ALIASED_CYCLES
        store = 4 / (target.run or 1) + lanes / (target.run or 1) * each
    else:
        store = costs.STORE_CYCLES + masking
        store += bool(target.step) * costs.SHUFFLE_CYCLES * (target.step - 1)
    store += costs.BFLOAT16_ROUNDING_CYCLES * (p.out.dtype == BFLOAT16)
    store += costs.CARRY_CYCLES * (steps["k"] // (FAR_ROWS if far else K_ROWS))
    store += sum(reading(i) for i in range(EPILOGUE, len(strides)))
    store += costs.LOGISTIC_CYCLES * bool(p.epilogue.activation)
    multiply = costs.MULTIPLY_CYCLES * (1 if real else costs.MULTIPLY_SLOWDOWN.get(work, 1)) * width
    # A complex tile has two sums for each result.
    registers = machine.registers // (2 if work.kind == "c" and not real else 1)
    x, y, options = reading(A), reading(B), []
    tiles = _tiles(steps["m"], steps["n"], registers)
    tiles.update(usual := _TILES[registers][:2])
    if spare := shifts_sign(p, cuts, machine):
        # One more row of sums makes up for the shift.
        tiles = {(min(rows, (registers - 2) // n - 2), n) for rows, n in tiles}
        tiles = {(rows, n) for rows, n in tiles if rows > 0}
    if target.step:
        tiles = {(target.step, min(steps["n"], registers // 2 // target.step))}
    if units:
        rows, columns, tiles = 2 * UNIT_SIDE, 2, set()
        squares = ceil_div(steps["m"], UNIT_SIDE) * ceil_div(steps["k"], UNIT_SIDE)
        cycles = squares * costs.UNIT_CYCLES + steps["m"] * (store + costs.UNIT_ROW_CYCLES)
        cycles *= round_up(steps["n"], columns)
        options.append((cycles, cycles, rows, columns))
    for rows, columns in tiles:
        loads = 1 + rows * x + columns * y
        # A sum waits for the one before it, unless it is short enough for tiles to overlap.
        step = max(
            multiply * (rows + spare) * columns + 0.04 * loads, loads, min(4, steps["k"] / 8)
        )
        tile = steps["k"] * step + rows * columns * store + rows + columns + costs.TILE_CYCLES
        count = ceil_div(steps["m"], rows) * ceil_div(steps["n"], columns)
        cycles = tile * count
        handicap = min(_RARE_SHARE * cycles, _RARE_CYCLES / steps["batch"])
        options.append((cycles + handicap * ((rows, columns) not in usual), cycles, rows, columns))
    _, cycles, rows, columns = min(options)
    cycles *= prod(_in_place_slowdown(p, cuts, i, lane, machine) for i in (A, B) if not packs[i])
    packing = tuple(
        pack_cycles(cuts, i, pack) * (costs.FAR_PACK_SLOWDOWN if is_far(cuts, i) else 1)
        if pack
        else 0
        for i, pack in enumerate(packs)
    )
    cycles *= steps["batch"]
    return Shape(cycles, p, swapped, cuts, lane, lanes, rows, columns, packs, packing, far)


def _tiles(m: int, n: int, registers: int) -> set[tuple[int, int]]:
    """Tiles that fill the registers, shrunk so that they divide the block as evenly as they can."""
    return {
        (ceil_div(m, ceil_div(m, rows)), ceil_div(n, ceil_div(n, columns)))
        for rows, columns in _TILES[registers]
    }
