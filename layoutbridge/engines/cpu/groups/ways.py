"""Which kernels multiply a pair with given traits, and in what blocks."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import mode
from typing import NamedTuple

from layoutbridge.core.dtypes import BFLOAT16, INT32, DType, named
from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.cpu.groups.records import HEIGHTS, TABLE_ROWS, Lying, Trait
from layoutbridge.engines.cpu.machine import LINE_BYTES, Machine
from layoutbridge.engines.cpu.simd.access import lanes_for
from layoutbridge.engines.cpu.simd.dots import FEWEST_LANES, carrier, has_dots, has_units
from layoutbridge.engines.cpu.simd.steps import (
    UNIT_SIDE,
    Access,
    Ahead,
    Carry,
    Combiner,
    Tile,
    Use,
    lane_type,
)
from layoutbridge.engines.cpu.simd.tiles import FAR_ROWS, operand_bytes
from layoutbridge.planning.groups import Pairs
from layoutbridge.planning.loops import ONE, Buffer
from layoutbridge.problem.epilogue import Epilogue

# Tiles that fill so many registers.
_TILES = {32: [(6, 4), (8, 3), (5, 5)], 16: [(6, 2), (4, 3)], 8: [(3, 2), (2, 3)]}
_WIDEST = 8
# All wider results are alike, as a tile's spare columns are then few.
_WIDE = 512
_HEIGHT, _DEPTH, _UNIT_DEPTH = 384, 512, 256
# With more rows, the matrix units repay the packing of b.
_UNIT_FEWEST_ROWS = 4
_PARTIAL_BYTES = 1 << 20
# From this many terms on, the sums of blocks are added with their errors.
LONG_SUM = 1 << 16


class Kind(NamedTuple):
    """All that the pairs of a step have in common.

    ``columns`` is their usual n, or 0 if they have none. With ``ragged``, some may end in a vector
    that is not full.
    """

    a: Use
    b: Use
    out: DType
    work: DType
    scaled: bool
    adds: bool
    activation: str | None
    packs: bool
    columns: int
    ragged: bool
    long: bool
    # Whether packed blocks hold two bfloat16 terms in each lane.
    twins: bool
    # Whether the matrix units multiply those.
    units: bool
    machine: Machine
    # For symmetric results, whether their mirror image is conjugated.
    mirror: bool | None = None


class Choice(NamedTuple):
    """``copiers`` pack a, pack b and write the mirror image. The rest bound a block, as in Way."""

    tile: Tile
    copiers: tuple[Combiner | None, ...]
    height: int
    depth: int
    area: int
    width: int


def kind_of(step: Pairs, machine: Machine, widths: Sequence[int], terms: int) -> Kind:
    p = step.product
    a, b = (Use(x.dtype, Access.ADJACENT, x.conjugated) for x in p.factors)
    # Only truth values and activations can tell a narrow integer from its lanes.
    narrow = p.work.kind == "b" or (p.epilogue.activation and p.work.is_exact)
    columns = min(mode(widths), _WIDE) if widths else 0
    lanes = lanes_for(columns, lane_type(p.work), machine)
    return Kind(
        *(a, b, p.out.dtype, p.work if narrow else lane_type(p.work)),
        scaled=p.alpha != ONE,
        adds=p.c is not None,
        activation=p.epilogue.activation,
        packs=step.packs,
        columns=columns,
        ragged=not widths or any(n % lanes for n in widths),
        long=terms > LONG_SUM and not p.work.is_exact,
        twins=p.a.dtype == BFLOAT16 and has_dots(p, machine),
        units=p.a.dtype == BFLOAT16 and has_units(p, machine),
        machine=machine,
    )


def room_bytes(machine: Machine) -> int:
    """Enough for a packed block of either operand, with the spaces between its lines."""
    return 2 * operand_bytes(machine) + 2 * TABLE_ROWS * LINE_BYTES + (256 << 10)


def workspace_bytes(machine: Machine) -> int:
    # A compensated sum takes twice the room.
    return 2 * room_bytes(machine) + 2 * _PARTIAL_BYTES


def is_plain(buffer: Buffer, work: DType) -> bool:
    """Whether the kernels compute on its elements as they are."""
    return buffer.dtype == lane_type(work) and not buffer.conjugated


def choose(kind: Kind, traits: int) -> Choice:
    machine, wide = kind.machine, lane_type(kind.work)
    a_lying, b_lying = (Lying(traits >> bit & 3) for bit in (Trait.A_LYING, Trait.B_LYING))
    strided, height = traits >> Trait.OUT_IS_STRIDED & 1, traits >> Trait.HEIGHT & 7
    full, n = machine.vector_bytes // wide.itemsize, kind.columns
    registers = machine.registers // (2 if wide.kind == "c" else 1)
    # The halves of a symmetric result agree only if one kind of kernel adds all their terms.
    few = HEIGHTS[height - 1] if 0 < height <= len(HEIGHTS) and kind.mirror is None else 0
    if kind.units and kind.packs and few > _UNIT_FEWEST_ROWS:
        few = 0
    along_k = (a_lying, b_lying) == (Lying.ALONG_ROWS, Lying.ALONG_COLUMNS)
    dots = along_k and bool(few or 0 < 4 * n <= full or not kind.packs) and kind.mirror is None
    in_place = b_lying == Lying.ALONG_ROWS and bool(few or not height or not kind.packs)
    if not (few or not kind.packs) and (kind.b.dtype != wide or kind.b.conjugated):
        in_place = False
    lanes = full if dots else lanes_for(n or full, wide, machine) if in_place or kind.packs else 1
    rows, columns = _tile(registers, few, n if dots else ceil_div(n, lanes))
    awkward = kind.a.dtype != wide or kind.a.conjugated or traits >> Trait.A_IS_FAR & 1
    pack_a = _packer(kind.a, a_lying, wide, full) if kind.packs and awkward and not dots else None
    pack_b = (
        _packer(kind.b, b_lying, wide, lanes) if kind.packs and not (in_place or dots) else None
    )
    twins = kind.twins and bool(pack_b) and lanes >= FEWEST_LANES
    twins = twins and not traits >> Trait.ONE_TERM & 1
    if units := twins and kind.units:
        lanes, rows, columns = UNIT_SIDE, 2 * UNIT_SIDE, 2
    if twins:
        # An odd term joins the end of a row, and must not run into the next.
        pack_a = _twinner(a_lying, Lying.ALONG_ROWS, full)
        pack_a = pack_a._replace(target=Use(INT32, Access.ADJACENT))
        pack_b = _twinner(b_lying, Lying.ALONG_COLUMNS, lanes)
    a = kind.a._replace(access=Access.ADJACENT if dots else Access.BROADCAST)
    # With few rows, the time goes on reading b, which is quickest a few whole rows at a time.
    streams = bool(few) and in_place
    tile = Tile(
        operands=(
            Use(wide, Access.BROADCAST) if pack_a else a,
            Use(wide, Access.PADDED) if pack_b else kind.b,
        ),
        out=Use(kind.out, Access.STRIDED if strided and not dots else Access.ADJACENT),
        epilogue=Epilogue(activation=kind.activation),
        work=kind.work,
        lanes=lanes,
        along="k" if dots else "n",
        ragged=lanes > 1 and (dots or kind.ragged or (units and kind.columns < lanes)),
        rows=rows,
        columns=columns,
        order=("batch", "n", "m") if few else ("batch", "m", "n"),
        depth=0,
        carry=Carry.COMPENSATED if kind.long else Carry.PLAIN,
        scaled=kind.scaled,
        adds=kind.adds,
        prefetch=not (few or dots),
        ahead=(Ahead.NOTHING, Ahead.NEXT_TILE if streams or (dots and few) else Ahead.NOTHING),
        dots=twins,
        units=units,
    )
    area = operand_bytes(machine) // wide.itemsize
    depth = (
        TABLE_ROWS * lanes if dots else FAR_ROWS if streams else _DEPTH * 4 // max(wide.itemsize, 4)
    )
    depth = _UNIT_DEPTH if units else depth
    tall = round_up(few, rows) if few else _HEIGHT
    if pack_a:
        tall = max(min(tall, area * 2 // round_up(depth, full)), rows)
    if twins:
        depth, area = 2 * depth, 2 * area
    width = min(TABLE_ROWS * (1 if dots else lanes), _PARTIAL_BYTES // (tall * wide.itemsize))
    mirror = None
    if kind.mirror is not None:
        mirror = _mirrorer(kind, full)
        width = min(width, TABLE_ROWS)
    if dots:
        # Each tile's sums take whole vectors, and b is not packed.
        width, area = width // 4, 1 << 40
    return Choice(tile, (pack_a, pack_b, mirror), tall, depth, area, width)


def _tile(registers: int, few: int, vectors: int) -> tuple[int, int]:
    """Its rows and columns, for a pair with at most ``few`` rows and so many vectors in each."""
    tiles = _TILES[registers]
    if 0 < few < tiles[0][0]:
        return few, min(vectors or _WIDEST, _WIDEST, (registers - 2) // (few + 1))
    if not vectors:
        return min(tiles, key=lambda tile: tile[1])
    fitted = [(rows, ceil_div(vectors, ceil_div(vectors, columns))) for rows, columns in tiles]
    # Spare columns are wasted, and each load takes a little from the multiplications.
    return min(fitted, key=lambda x: round_up(vectors, x[1]) * (1 + (1 / x[0] + 1 / x[1]) / 2))


def _packer(source: Use, lying: Lying, wide: DType, lanes: int) -> Combiner:
    """A kernel that turns a matrix's rows into padded vectors."""
    access = (Access.ADJACENT, Access.TRANSPOSED, Access.STRIDED)[lying if lanes > 1 else 0]
    return Combiner((source._replace(access=access),), Use(wide, Access.PADDED), wide, lanes)


def _mirrorer(kind: Kind, lanes: int) -> Combiner:
    """Half types are moved as their bits, which spares their rounding."""
    halves = kind.out.itemsize == 2 and kind.work.itemsize == INT32.itemsize
    dtype, work = (named("uint16"), INT32) if halves else (kind.out, lane_type(kind.work))
    source = Use(dtype, Access.TRANSPOSED, bool(kind.mirror) and not halves)
    return Combiner((source,), Use(dtype, Access.ADJACENT), work, lanes)


def _twinner(lying: Lying, along_k: Lying, lanes: int) -> Combiner:
    """A packer of twins. They are adjacent in a matrix that lies ``along_k``."""
    bits = carrier(BFLOAT16, BFLOAT16.itemsize * (lying == along_k))
    return _packer(Use(bits, Access.ADJACENT), lying, INT32, lanes)._replace(
        twins=BFLOAT16, terms=2
    )
