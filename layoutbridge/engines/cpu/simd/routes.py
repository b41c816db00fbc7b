"""Routes through our CPU kernels: the split of k, the blocks and loops, and what they cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from layoutbridge.core.dtypes import FLOAT64, DType
from layoutbridge.engines.cpu.blas import NUMPY
from layoutbridge.engines.cpu.blas.routes import add_strided
from layoutbridge.engines.cpu.blocks import Limits, by_stride, grow, tensor_bytes
from layoutbridge.engines.cpu.machine import (
    BYTES_PER_SECOND,
    CYCLE_SECONDS,
    STEP_SECONDS,
    Machine,
)
from layoutbridge.engines.cpu.simd import SIMD
from layoutbridge.engines.cpu.simd.copies import readable
from layoutbridge.engines.cpu.simd.tiles import FAR_ROWS, K_ROWS, OPERAND_BYTES, Shape, shapes_of
from layoutbridge.engines.cpu.steps import (
    GROUPS,
    GROUPS_OF,
    REVISITED_BY,
    Access,
    Ahead,
    Cut,
    Tile,
    TiledProduct,
    block_count,
    lane_type,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE, Axis
from layoutbridge.planning.modes import Contraction, axes_of, group
from layoutbridge.planning.product import Product
from layoutbridge.planning.routes import NotApplicable, Route, refusal
from layoutbridge.planning.step import Reduce

# Bytes in one block of the result, and rows in one of a kernel's tables.
_RESULT_BYTES = 2 << 20
_TABLE_ROWS = 2048
# A sum of up to this many steps is unrolled.
_UNROLLED = 4
_BLOCK_OVERHEAD = 4096
_TASKS_PER_THREAD = 4
# A split of k is limited by the room for its partial sums, and by the least depth of a share.
_PARTIALS_BYTES = 8 << 20
_SHARE_DEPTH = 1024


def unknown_type(contraction: Contraction, machine: Machine) -> DType | None:
    types = contraction.work, contraction.a.buffer.dtype, contraction.b.buffer.dtype
    return next((dtype for dtype in types if not readable(dtype, machine)), None)


def kernel_routes(contraction: Contraction, machine: Machine) -> Iterator[Route]:
    """The fastest route with no repack, and the fastest with one."""
    work = lane_type(contraction.work)
    if unknown := unknown_type(contraction, machine):
        yield refusal("simd", f"the CPU kernels have no {unknown} product")
        return
    out = contraction.out.buffer.dtype
    # Few processors round float64 to a half type in one step.
    halved = work == FLOAT64 and out.itemsize == 2
    writable = out if readable(out, machine) and not halved else contraction.work
    for name, repack in (("simd", False), ("simd on packed blocks", True)):
        yield Route(name, partial(_route, machine=machine, writable=writable, repack=repack))


def _route(
    builder: PlanBuilder, contraction: Contraction, machine: Machine, writable: DType, repack: bool
) -> None:
    a, b = (
        builder.pack(x, x.buffer.dtype, reason, x.ordered(x.strides))
        if (reason := "it is a conjugated view" if x.buffer.conjugated else x.buffer.irregularity)
        else x
        for x in contraction.factors
    )
    contraction, groups = contraction._replace(a=a, b=b), group(a, b, contraction.out.strides)
    wide, modes = contraction.work.accumulator, contraction.out.ordered(contraction.out.strides)
    count = builder.volume(modes)
    shares = _shares([builder.volume(modes) for modes in groups], wide, machine)
    if shares > 1:
        total = builder.temporary("total", wide, modes)
        sums = total._replace(buffer=builder.reserve("partial sums", wide, shares * count))
        product = builder.product(Contraction(a, b, sums, contraction.work), groups)
        step = _best(product, machine, repack, shares)
        shares = min(shares, block_count(step.cuts, "k"))
        builder.steps.append(replace(step, shares=shares, share_bytes=count * wide.itemsize))
        kept = axes_of(modes, [sums, total], builder.extents)
        seconds = 4 * STEP_SECONDS + 3 * shares * count * wide.itemsize / BYTES_PER_SECOND
        summed = (Axis(shares, (count, 0)),)
        builder.steps.append(
            Reduce(
                sums.buffer, total.buffer, kept, summed, ONE, wide, engine=NUMPY, seconds=seconds
            )
        )
        addend = [] if contraction.c is None else [(contraction.c, contraction.beta)]
        builder.combine([(total, contraction.alpha), *addend], contraction.out, wide)
    else:
        add_strided(
            builder, contraction, writable, partial(_best, machine=machine, repack=repack, shares=1)
        )


def _shares(sizes: Sequence[int], wide: DType, machine: Machine) -> int:
    """Into how many parts to split k, where the result is too small to keep the cores busy."""
    count, m, n, k = sizes
    tasks = _TASKS_PER_THREAD * machine.cores
    if machine.cores == 1 or count * max(m, n) >= 64 * tasks:
        return 1
    room = _PARTIALS_BYTES // (count * m * n * wide.itemsize)
    return max(1, min(2 * tasks // count, k * (m + n) // (16 * m * n), k // _SHARE_DEPTH, room))


def _best(product: Product, machine: Machine, repack: bool, shares: int) -> TiledProduct:
    shapes = sorted(shapes_of(product, machine, repack), key=lambda shape: shape.hope)
    if not shapes:
        raise NotApplicable("there is nothing to gain from a repack")
    # Choosing blocks is the slow part of planning, so only the likely winners get it.
    likely = [shape for shape in shapes[:2] if shape.hope < 1.5 * shapes[0].hope]
    return min((_step(shape, machine, shares) for shape in likely), key=lambda step: step.seconds)


def _step(shape: Shape, machine: Machine, shares: int) -> TiledProduct:
    p, cuts, lane, lanes, packs = (
        shape.product,
        list(shape.cuts),
        shape.lane,
        shape.lanes,
        shape.packs,
    )
    work, along = lane_type(p.work), cuts[lane].group
    buffers = p.a, p.b, p.out
    sizes = [tensor_bytes(cuts, i, buffer.dtype.itemsize) for i, buffer in enumerate(buffers)]
    threads = machine.threads_for(shape.hope * CYCLE_SECONDS + sum(sizes) / BYTES_PER_SECOND)
    _seed_blocks(cuts, shape, sizes)
    entries = dict.fromkeys(GROUPS, _TABLE_ROWS)
    entries["k"] = FAR_ROWS if shape.far else K_ROWS
    entries[along] *= min(lanes, cuts[lane].extent)
    # Spare lanes take room as well.
    room = work.itemsize * lanes // min(lanes, cuts[lane].extent)
    limits = Limits(
        tuple(buffer.dtype.itemsize for buffer in buffers),
        (OPERAND_BYTES // work.itemsize, OPERAND_BYTES // room, _RESULT_BYTES // room),
        entries,
        _BLOCK_OVERHEAD,
        1 if threads == 1 else -(-_TASKS_PER_THREAD * threads // shares),
    )
    blocks, traffic = grow(cuts, limits)
    depth, tasks = block_count(blocks, "k"), block_count(blocks, "batch", "m", "n")
    threads = min(threads, tasks * min(shares, depth))
    # A block that stays the same from one task to the next is packed once by each thread.
    repeats = [
        min(threads, block_count(blocks, REVISITED_BY[i]))
        if block_count(blocks, *GROUPS_OF[i]) == 1
        else block_count(blocks, REVISITED_BY[i])
        for i in (0, 1)
    ]
    cycles = shape.cycles + sum(x * n for x, n in zip(shape.pack_cycles, repeats, strict=True))
    copied = [
        sizes[i] // buffers[i].dtype.itemsize * work.itemsize * repeats[i]
        for i in (0, 1)
        if packs[i]
    ]
    names = " and ".join(buffers[i].name for i in (0, 1) if packs[i])
    strides = cuts[lane].strides
    leader = max((i for i in range(3) if i == 2 or not packs[i]), key=sizes.__getitem__)
    adjacent = along == "k" or lanes == 1 or strides[2] == p.out.dtype.itemsize
    tile = Tile(
        operands=tuple(
            (
                work if pack else buffer.dtype,
                Access.BROADCAST if not stride else Access.PADDED if pack else Access.ADJACENT,
            )
            for pack, buffer, stride in zip(packs, buffers, strides, strict=False)
        ),
        out=(p.out.dtype, Access.ADJACENT if adjacent else Access.STRIDED),
        work=p.work if p.work.kind == "b" else work,
        lanes=lanes,
        along=along,
        ragged=cuts[lane].extent % lanes != 0,
        rows=shape.rows,
        columns=shape.columns,
        order=_loop_order(blocks, shape, leader),
        depth=shape.depth if depth == 1 and shape.depth <= _UNROLLED else 0,
        partial=depth > 1,
        scaled=p.alpha != ONE,
        adds=p.c is not None,
        prefetch=along != "k" and depth == 1 and p.sizes[3] >= 8 and p.sizes[1] > 8,
        ahead=(_ahead(shape, blocks, 0), _ahead(shape, blocks, 1)),
    )
    return TiledProduct(
        *(p, blocks, lane, tile, packs, threads),
        engine=SIMD,
        seconds=machine.shared(cycles * CYCLE_SECONDS, traffic, threads),
        copied_bytes=sum(copied),
        reason=names and f"vectors load faster from packed blocks of {names}",
    )


def _ahead(shape: Shape, cuts: Sequence[Cut], position: int) -> Ahead:
    """Rows read side by side defeat the processor's own prefetcher, unless they are used long."""
    p = shape.product
    size = (p.a, p.b)[position].dtype.itemsize
    cached = p.elements(position) * size <= 4 * OPERAND_BYTES
    if shape.packs[position] or cached or p.sizes[2 - position] > 64:
        return Ahead.NOTHING
    for i in by_stride(cuts, position):
        if cuts[i].block > 1 and cuts[i].strides[position] != size:
            along_n = position == 1 and cuts[shape.lane].group == "n"
            return Ahead.NEXT_TILE if along_n else Ahead.NOTHING
        size *= cuts[i].block
    return Ahead.STREAM


def _seed_blocks(cuts: list[Cut], shape: Shape, sizes: list[int]) -> None:
    """Give the cuts the smallest blocks that hold whole vectors, squares and tiles."""

    def at_least(i: int, size: int) -> None:
        cuts[i] = cuts[i]._replace(block=max(cuts[i].block, size))

    at_least(shape.lane, shape.lanes)
    for pack in filter(None, shape.packs):
        for i in (pack.lane, pack.across):
            if i is not None:
                at_least(i, pack.mover.lanes)
    for name, position, needed in (("m", 0, shape.rows), ("n", 1, shape.columns)):
        for i in _inner_first(
            cuts, name, position if sizes[position] > sizes[2] else 2, shape.lane
        ):
            unit = shape.lanes if i == shape.lane else 1
            if needed > 1:
                at_least(i, needed * unit)
            needed = -(-needed // -(-cuts[i].extent // unit))


def _inner_first(cuts: Sequence[Cut], name: str, position: int, lane: int) -> list[int]:
    members = [i for i, cut in enumerate(cuts) if cut.group == name]
    return sorted(members, key=lambda i: (i != lane, abs(cuts[i].strides[position])))


def _loop_order(cuts: Sequence[Cut], shape: Shape, leader: int) -> tuple[str, ...]:
    """Tiles follow one another through the memory of the largest tensor that is not packed."""

    def stride_between_tiles(name: str) -> float:
        needed = {"m": shape.rows, "n": shape.columns}.get(name, 1)
        for i in _inner_first(cuts, name, leader, shape.lane):
            unit = shape.lanes if i == shape.lane else 1
            steps = -(-cuts[i].block // unit)
            if steps > needed:
                return abs(cuts[i].strides[leader]) * unit * needed
            needed //= steps
        return float("inf")

    return tuple(sorted(GROUPS[:3], key=stride_between_tiles, reverse=True))
