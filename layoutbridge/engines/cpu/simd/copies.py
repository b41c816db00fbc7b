"""Copies by our CPU kernel: of a whole tensor, or of the blocks that a product packs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from math import prod

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import FLOAT16, DType
from layoutbridge.engines.cpu.blocks import Limits, grow
from layoutbridge.engines.cpu.machine import BYTES_PER_SECOND, CYCLE_SECONDS, Machine
from layoutbridge.engines.cpu.simd import SIMD
from layoutbridge.engines.cpu.steps import (
    GROUPS,
    Access,
    Cut,
    Mover,
    Pack,
    TiledCopy,
    lane_type,
)
from layoutbridge.planning.loops import ONE, volume
from layoutbridge.planning.step import Combine

_BLOCK_BYTES = 256 << 10


def readable(dtype: DType, machine: Machine) -> bool:
    """Whether the kernels know this type."""
    if dtype == FLOAT16:
        return machine.instructions != "plain"
    return dtype.is_exact or (dtype.kind in "fc" and dtype.itemsize > 1)


def lanes_for(extent: int, work: DType, machine: Machine) -> int:
    return min(machine.vector_bytes // work.itemsize, 1 << (extent - 1).bit_length())


def pack_for(
    cuts: Sequence[Cut], position: int, lane: int, lanes: int, dtype: DType, work: DType
) -> Pack:
    """How to turn a tensor's elements along cut ``lane`` into padded vectors."""
    access, across = Access.ADJACENT, None
    if cuts[lane].strides[position] != dtype.itemsize:
        adjacent = (i for i, cut in enumerate(cuts) if cut.strides[position] == dtype.itemsize)
        across = next((i for i in adjacent if 4 * cuts[i].extent > lanes), None)
        access = Access.STRIDED if across is None else Access.TRANSPOSED
    wide = lane_type(work)
    return Pack(Mover((dtype, access), (wide, Access.PADDED), wide, lanes), lane, across)


def pack_cycles(cuts: Sequence[Cut], position: int, pack: Pack) -> float:
    """The cost of one pass over a tensor whose memory is in cache."""
    lanes = pack.mover.lanes
    vectors = (
        prod(
            cut.extent + -cut.extent % lanes if i in (pack.lane, pack.across) else cut.extent
            for i, cut in enumerate(cuts)
            if cut.strides[position]
        )
        // lanes
    )
    cycles = {Access.ADJACENT: 4, Access.TRANSPOSED: 3 + lanes.bit_length()}
    return vectors * cycles.get(pack.mover.source[1], 4 + 1.5 * lanes)


def tiled_copy(step: Combine, machine: Machine) -> TiledCopy | None:
    """The step as our kernel would run it, if it is a copy or a cast that the kernel has."""
    source, out = step.inputs[0], step.out
    plain = step.scales == (ONE,) and step.activation is None
    if not plain or any(x.irregularity or x.conjugated for x in (source, out)):
        return None
    if not step.axes or step.axes[-1].strides[-1] != 1:
        return None
    types = source.dtype, out.dtype
    if types[0] == types[1] and out.dtype.itemsize <= 8:
        # Bits that are only moved need no type.
        types = (dtypes.named(f"uint{8 * out.dtype.itemsize}"),) * 2
    if not all(readable(dtype, machine) for dtype in types):
        return None
    work = lane_type(dtypes.promote(*types))
    if work.is_exact != types[1].is_exact or types[1].kind == "b":
        return None
    # Rounding twice, or through a library call, would not give NumPy's bits.
    if not work.is_exact and work != types[1] and (work.itemsize > 4 or types[0].is_exact):
        return None
    cuts = [Cut("m", n, (x * source.unit, 0, z * out.unit)) for n, (x, z) in step.axes]
    lane = len(cuts) - 1
    pack = pack_for(cuts, 0, lane, lanes_for(cuts[lane].extent, work, machine), types[0], work)
    pack = pack._replace(mover=pack.mover._replace(target=(types[1], Access.ADJACENT)))
    for i in (lane, pack.across):
        if i is not None:
            cuts[i] = cuts[i]._replace(block=pack.mover.lanes)
    computing = pack_cycles(cuts, 2, pack) * CYCLE_SECONDS
    nbytes = volume(step.axes) * (source.unit + out.unit)
    threads = machine.threads_for(computing + nbytes / BYTES_PER_SECOND)
    most = _BLOCK_BYTES // work.itemsize
    limits = Limits(
        (source.unit, 1, out.unit), (most,) * 3, dict.fromkeys(GROUPS, most), 4096, threads
    )
    blocks, traffic = grow(cuts, limits)
    kept = {field.name: getattr(step, field.name) for field in fields(Combine)}
    kept |= {
        "engine": SIMD,
        "seconds": machine.shared(computing, traffic, threads),
    }
    return TiledCopy(**kept, cuts=blocks, pack=pack, threads=threads)
