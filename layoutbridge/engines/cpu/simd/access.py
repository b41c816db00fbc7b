"""How vectors are read from a tensor, what that costs, and how long a whole kernel takes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from layoutbridge.core.dtypes import INT32, DType
from layoutbridge.core.integers import power_of_two, round_up
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blocks import TWINS, Cut
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd.bundles import run_length
from layoutbridge.engines.cpu.simd.dots import HALVED, carrier
from layoutbridge.engines.cpu.simd.steps import Access, Combiner, Pack, Use, lane_type
from layoutbridge.planning.loops import Buffer
from layoutbridge.planning.product import OUT, Product

# Lanes up to this many elements apart are picked from whole vectors.
_LONGEST_STEP = 4


def lanes_for(extent: int, work: DType, machine: Machine) -> int:
    return min(machine.vector_bytes // work.itemsize, power_of_two(extent))


def use_of(buffer: Buffer, stride: int, machine: Machine) -> Use:
    """How to read lanes that are so many bytes apart, one vector at a time."""
    dtype, (step, rest) = buffer.dtype, divmod(stride, buffer.dtype.itemsize)
    masks = machine.instructions == "avx512" or (
        machine.instructions == "avx2" and dtype.itemsize >= 4
    )
    if masks and not rest and 1 < step <= _LONGEST_STEP:
        return Use(dtype, Access.STEPPED, buffer.conjugated, step)
    near = {0: Access.BROADCAST, dtype.itemsize: Access.ADJACENT}
    return Use(dtype, near.get(stride, Access.STRIDED), buffer.conjugated)


def lane_use(buffer: Buffer, cut: Cut, position: int, machine: Machine) -> Use:
    """How to read the tensor at one position, with lanes along a cut."""
    if offsets := cut.listed(position):
        run = run_length(offsets, buffer.dtype.itemsize)
        return Use(buffer.dtype, Access.STRIDED, buffer.conjugated, run=run)
    return use_of(buffer, cut.strides[position], machine)


def target_use(p: Product, cut: Cut, lanes: int, machine: Machine) -> Use:
    """How to write a result. Its lanes are stepped only if a tile's rows fill the gaps."""
    if cut.group == "k" or lanes == 1:
        return Use(p.out.dtype, Access.ADJACENT)
    use = lane_use(p.out, cut, OUT, machine)
    fills = [(extent, strides[OUT]) for extent, strides in p.m] == [(use.step, 1)]
    return Use(p.out.dtype, Access.STRIDED) if use.step and not fills else use


def structure(cuts: Sequence[Cut], buffers: Sequence[Buffer]) -> list[object]:
    """All about some cuts that a kernel depends on."""
    reach = [_LONGEST_STEP * buffer.dtype.itemsize for buffer in buffers]
    runs = [
        offsets and run_length(offsets, buffer.dtype.itemsize)
        for offsets, buffer in zip(cuts[-1].lists, buffers, strict=False)
    ]
    return [
        runs and power_of_two(cuts[-1].extent),
        *runs,
        *[
            (x.group, [s if 0 <= s <= n else None for s, n in zip(x.strides, reach, strict=True)])
            for x in cuts
        ],
    ]


def uses_and_across(
    cuts: Sequence[Cut], sources: dict[int, Buffer], lane: int, lanes: int, machine: Machine
) -> tuple[tuple[Use, ...], int | None]:
    """How to read the tensors at some positions, and the cut along which any are transposed."""
    uses, across = [], None
    for position, buffer in sources.items():
        use = lane_use(buffer, cuts[lane], position, machine)
        if use.access == Access.STRIDED and use.run <= 1:
            size = buffer.dtype.itemsize
            for i, cut in enumerate(cuts):
                adjacent = cut.strides[position] == size and not cut.lists
                if adjacent and 4 * cut.extent > lanes and across in (None, i):
                    use, across = use._replace(access=Access.TRANSPOSED), i
        uses.append(use)
    return tuple(uses), across


def pack_for(
    cuts: Sequence[Cut],
    position: int,
    buffer: Buffer,
    lane: int,
    work: DType,
    machine: Machine,
    lanes: int = 0,
) -> Pack:
    """How to turn a tensor's elements along cut ``lane`` into padded vectors."""
    wide, twins, terms, access = lane_type(work), None, 1, Access.PADDED
    if cuts[0].group == TWINS:
        wide, twins, terms = INT32, buffer.dtype, cuts[0].extent
        buffer = buffer._replace(dtype=carrier(twins, cuts[0].strides[position], terms))
        # A lone last term joins the end of a row, and must not run into the next.
        access = Access.ADJACENT if lane == HALVED else access
    lanes = lanes or lanes_for(cuts[lane].extent, wide, machine)
    uses, across = uses_and_across(cuts, {position: buffer}, lane, lanes, machine)
    return Pack(
        Combiner(uses, Use(wide, access), wide, lanes, twins=twins, terms=terms), lane, across
    )


def extra_cycles(use: Use, lanes: int) -> float:
    """What it adds to the reading of a vector that its lanes are not adjacent."""
    if use.access == Access.TRANSPOSED:
        return costs.SHUFFLE_CYCLES * (lanes.bit_length() - 1)
    if use.access == Access.STRIDED:
        return costs.GATHER_CYCLES * lanes / (use.run or 1)
    return costs.SHUFFLE_CYCLES * abs(use.step)


def pack_cycles(cuts: Sequence[Cut], position: int, pack: Pack) -> float:
    """The cost of one pass over a tensor whose memory is in cache."""
    kernel = pack.kernel
    padded = (pack.lane,) if kernel.rows else (pack.lane, pack.across)
    elements = prod(
        round_up(cut.extent, kernel.lanes) if i in padded else cut.extent
        for i, cut in enumerate(cuts)
        if cut.strides[position] and cut.group != TWINS
    )
    cycles = costs.MOVE_CYCLES + sum(extra_cycles(use, kernel.lanes) for use in kernel.sources)
    cycles += costs.SHUFFLE_CYCLES * kernel.rows * (kernel.target.access == Access.WOVEN)
    if kernel.twins and kernel.twins.itemsize == kernel.sources[0].dtype.itemsize:
        cycles *= costs.PARTED_TWINS_SLOWDOWN * kernel.terms / 2
    return elements / kernel.lanes * (cycles + costs.LOGISTIC_CYCLES * bool(kernel.activation))


def threads_for(cycles: float, nbytes: float, machine: Machine) -> int:
    return machine.threads_for(cycles * costs.CYCLE_SECONDS + machine.streaming(nbytes))


def kernel_seconds(phases: Sequence[tuple[float, float]], threads: int, machine: Machine) -> float:
    """Each phase has cycles and bytes of traffic, which overlap within it but not with others'."""
    traffic = sum([nbytes for _, nbytes in phases])
    byte_seconds = costs.KERNEL_MOVING * machine.streaming(traffic, threads) / traffic
    seconds = costs.KERNEL_SECONDS + costs.WAKE_SECONDS * (threads > 1)
    for cycles, nbytes in phases:
        shorter, longer = sorted((cycles * costs.CYCLE_SECONDS / threads, nbytes * byte_seconds))
        seconds += longer + costs.UNHIDDEN_SHARE * shorter
    return seconds
