"""Routes through our CPU kernels: where the lanes run, what is repacked, and what that costs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product as combinations
from math import prod
from typing import NamedTuple

from layoutbridge.dtypes import FLOAT64, DType
from layoutbridge.errors import BackendError
from layoutbridge.planning.draft import Draft, Job, Route
from layoutbridge.planning.host_blas import add_product
from layoutbridge.planning.host_blocks import Limits, by_stride, cuts_of, grow, tensor_bytes
from layoutbridge.planning.host_copies import lanes_for, pack_cycles, pack_for, readable
from layoutbridge.planning.host_machine import (
    BYTES_PER_SECOND,
    CYCLE_SECONDS,
    STEP_SECONDS,
    Machine,
)
from layoutbridge.planning.host_steps import (
    GROUPS,
    GROUPS_OF,
    REVISITED_BY,
    Access,
    Ahead,
    Cut,
    Pack,
    Tile,
    TiledProduct,
    block_count,
    lane_type,
)
from layoutbridge.planning.modes import axes_of, group
from layoutbridge.planning.steps import ONE, Axis, Product, Reduce

# Bytes in one block of an operand, which must share the second-level cache, and of the result.
_OPERAND_BYTES = 512 << 10
_RESULT_BYTES = 2 << 20
_TABLE_ROWS = 2048
_K_ROWS = 384
# Rows this far apart compete for the same cache sets, and each needs a prefetch stream.
_FAR_BYTES = 2048
_FAR_ROWS = 16
# The largest tiles, in rows and columns, for so many registers.
_TILES = {
    32: [(8, 3), (6, 4), (5, 5), (4, 6), (3, 7), (2, 8)],
    16: [(6, 2), (4, 3), (2, 4)],
    8: [(4, 2), (2, 3)],
}
_UNROLLED = 4
_BLOCK_OVERHEAD = 4096
_TASKS_PER_THREAD = 4
_PARTIALS_BYTES = 8 << 20
_SHARE_DEPTH = 1024


def unknown_type(job: Job, machine: Machine) -> DType | None:
    types = job.work, job.a.buffer.dtype, job.b.buffer.dtype
    return next((dtype for dtype in types if not readable(dtype, machine)), None)


def kernel_routes(draft: Draft, job: Job, machine: Machine) -> Iterator[Route]:
    """The fastest route with no repack, and the fastest with one."""
    work = lane_type(job.work)
    if unknown := unknown_type(job, machine):
        yield partial(_refuse, dtype=unknown)
        return
    out = job.out.buffer.dtype
    # Few processors round float64 to a half type in one step.
    halved = work == FLOAT64 and out.itemsize == 2
    writable = out if readable(out, machine) and not halved else job.work
    for repack in (False, True):
        yield partial(_route, job=job, machine=machine, writable=writable, repack=repack)


def _refuse(draft: Draft, dtype: DType) -> None:
    raise BackendError(f"The CPU kernels have no {dtype} product. Omit backend=.")


def _route(draft: Draft, job: Job, machine: Machine, writable: DType, repack: bool) -> None:
    a, b = (
        draft.pack(x, x.buffer.dtype, reason, x.ordered(x.strides))
        if (reason := "it is a conjugated view" if x.buffer.conjugated else x.buffer.irregularity)
        else x
        for x in job[:2]
    )
    job, groups = job._replace(a=a, b=b), group(a, b, job.out.strides)
    wide, modes = job.work.accumulator, job.out.ordered(job.out.strides)
    count = draft.volume(modes)
    shares = _shares([draft.volume(modes) for modes in groups], wide, machine)
    if shares > 1:
        total = draft.temporary("total", wide, modes)
        sums = total._replace(buffer=draft.reserve("partial sums", wide, shares * count))
        product = draft.product(Job(a, b, sums, job.work), groups)
        step = _best(product, machine, repack, shares)
        shares = min(shares, block_count(step.cuts, "k"))
        draft.steps.append(replace(step, shares=shares, share_bytes=count * wide.itemsize))
        kept = axes_of(modes, [sums, total], draft.extents)
        seconds = 4 * STEP_SECONDS + 3 * shares * count * wide.itemsize / BYTES_PER_SECOND
        summed = (Axis(shares, (count, 0)),)
        draft.steps.append(
            Reduce(
                sums.buffer, total.buffer, kept, summed, ONE, wide, engine="numpy", seconds=seconds
            )
        )
        addend = [] if job.c is None else [(job.c, job.beta)]
        draft.combine([(total, job.alpha), *addend], job.out, wide)
    else:
        add_product(draft, job, writable, partial(_best, machine=machine, repack=repack, shares=1))


def _shares(sizes: Sequence[int], wide: DType, machine: Machine) -> int:
    """Into how many parts to split k, where the result is too small to keep the cores busy."""
    count, m, n, k = sizes
    tasks = _TASKS_PER_THREAD * machine.cores
    if machine.cores == 1 or count * max(m, n) >= 64 * tasks:
        return 1
    room = _PARTIALS_BYTES // (count * m * n * wide.itemsize)
    return max(1, min(2 * tasks // count, k * (m + n) // (16 * m * n), k // _SHARE_DEPTH, room))


class _Shape(NamedTuple):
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


def _best(product: Product, machine: Machine, repack: bool, shares: int) -> TiledProduct:
    shapes = sorted(_shapes(product, machine, repack), key=lambda shape: shape.hope)
    if not shapes:
        raise BackendError("The CPU kernels have nothing to gain from a repack here.")
    # Choosing blocks is the slow part of planning, so only the likely winners get it.
    likely = [shape for shape in shapes[:2] if shape.hope < 1.5 * shapes[0].hope]
    return min((_step(shape, machine, shares) for shape in likely), key=lambda step: step.seconds)


def _swapped(p: Product) -> Product:
    batch, m, n, k = (
        tuple(Axis(extent, (y, x, z)) for extent, (x, y, z) in axes)
        for axes in (p.batch, p.m, p.n, p.k)
    )
    return p._replace(a=p.b, b=p.a, batch=batch, m=n, n=m, k=k)


def _shapes(product: Product, machine: Machine, repack: bool) -> Iterator[_Shape]:
    work = lane_type(product.work)
    for p in (product, _swapped(product)):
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
    return bool(steps) and min(steps)[0] >= _FAR_BYTES and prod(n for _, n in steps) > 2 * _FAR_ROWS


def _in_place_slowdown(p: Product, cuts: Sequence[Cut], position: int, lane: int) -> float:
    """Unlike a packed block, a scattered one does not stay in cache while many tiles reuse it."""
    uses = prod(cut.extent for cut in cuts if cut.group == REVISITED_BY[position])
    itemsize, order = (p.a, p.b)[position].dtype.itemsize, by_stride(cuts, position)
    if uses <= 64 or p.elements(position) * itemsize <= _OPERAND_BYTES // 8:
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
) -> _Shape:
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
    store += 2 * (steps["k"] // (_FAR_ROWS if far else _K_ROWS))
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
    return _Shape(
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


def _step(shape: _Shape, machine: Machine, shares: int) -> TiledProduct:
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
    entries = {"batch": _TABLE_ROWS, "m": _TABLE_ROWS, "n": _TABLE_ROWS, "k": _K_ROWS}
    entries["k"] = _FAR_ROWS if shape.far else _K_ROWS
    entries[along] *= min(lanes, cuts[lane].extent)
    # Spare lanes take room as well.
    room = work.itemsize * lanes // min(lanes, cuts[lane].extent)
    limits = Limits(
        tuple(buffer.dtype.itemsize for buffer in buffers),
        (_OPERAND_BYTES // work.itemsize, _OPERAND_BYTES // room, _RESULT_BYTES // room),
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
        engine="numba",
        seconds=machine.shared(cycles * CYCLE_SECONDS, traffic, threads),
        copied_bytes=sum(copied),
        reason=names and f"vectors load faster from packed blocks of {names}",
    )


def _ahead(shape: _Shape, cuts: Sequence[Cut], position: int) -> Ahead:
    """Rows read side by side defeat the processor's own prefetcher, unless they are used long."""
    p = shape.product
    size = (p.a, p.b)[position].dtype.itemsize
    cached = p.elements(position) * size <= 4 * _OPERAND_BYTES
    if shape.packs[position] or cached or p.sizes[2 - position] > 64:
        return Ahead.NOTHING
    for i in by_stride(cuts, position):
        if cuts[i].block > 1 and cuts[i].strides[position] != size:
            along_n = position == 1 and cuts[shape.lane].group == "n"
            return Ahead.NEXT_TILE if along_n else Ahead.NOTHING
        size *= cuts[i].block
    return Ahead.STREAM


def _seed_blocks(cuts: list[Cut], shape: _Shape, sizes: list[int]) -> None:
    """Give the cuts the smallest blocks that hold whole vectors, squares and tiles."""

    def at_least(i: int, size: int) -> None:
        cuts[i] = cuts[i]._replace(block=max(cuts[i].block, size))

    at_least(shape.lane, shape.lanes)
    for pack in filter(None, shape.packs):
        for i in (pack.lane, pack.across):
            if i is not None:
                at_least(i, pack.mover.lanes)
    for name, position, needed in (("m", 0, shape.rows), ("n", 1, shape.columns)):
        for i in inner_first(cuts, name, position if sizes[position] > sizes[2] else 2, shape.lane):
            unit = shape.lanes if i == shape.lane else 1
            if needed > 1:
                at_least(i, needed * unit)
            needed = -(-needed // -(-cuts[i].extent // unit))


def inner_first(cuts: Sequence[Cut], name: str, position: int, lane: int) -> list[int]:
    members = [i for i, cut in enumerate(cuts) if cut.group == name]
    return sorted(members, key=lambda i: (i != lane, abs(cuts[i].strides[position])))


def _loop_order(cuts: Sequence[Cut], shape: _Shape, leader: int) -> tuple[str, ...]:
    """Tiles follow one another through the memory of the largest tensor that is not packed."""

    def stride_between_tiles(name: str) -> float:
        needed = {"m": shape.rows, "n": shape.columns}.get(name, 1)
        for i in inner_first(cuts, name, leader, shape.lane):
            unit = shape.lanes if i == shape.lane else 1
            steps = -(-cuts[i].block // unit)
            if steps > needed:
                return abs(cuts[i].strides[leader]) * unit * needed
            needed //= steps
        return float("inf")

    return tuple(sorted(GROUPS[:3], key=stride_between_tiles, reverse=True))
