"""The step for one way to vectorise a product: its blocks, its loops and its cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blocks import (
    GROUPS,
    GROUPS_OF,
    REVISITED_BY,
    TWINS,
    Cut,
    Limits,
    block_count,
    grow,
    resized,
    tensor_bytes,
    traffic_of,
)
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd import SIMD
from layoutbridge.engines.cpu.simd.access import (
    kernel_seconds,
    lane_use,
    structure,
    target_use,
    threads_for,
)
from layoutbridge.engines.cpu.simd.dots import has_units
from layoutbridge.engines.cpu.simd.prefetching import ahead, swept
from layoutbridge.engines.cpu.simd.sharing import balanced, contended_lines, recut
from layoutbridge.engines.cpu.simd.steps import (
    Access,
    Ahead,
    Carry,
    Pack,
    Tile,
    TiledProduct,
    Use,
    lane_type,
)
from layoutbridge.engines.cpu.simd.tiles import (
    FAR_ROWS,
    K_ROWS,
    UNIT_ROWS,
    Shape,
    is_far,
    lane_cuts,
    operand_bytes,
    real_operand,
    shape_of,
)
from layoutbridge.planning.loops import ONE, volume
from layoutbridge.planning.product import EPILOGUE, OUT, A, B, Product
from layoutbridge.planning.split_k import Shares
from layoutbridge.problem.epilogue import Epilogue

# Bytes in one block of the result, and rows in one of a kernel's tables.
_RESULT_BYTES = 2 << 20
_TABLE_ROWS = 2048
# A sum of up to this many steps is unrolled.
_UNROLLED = 4
# Two blocks of a swept tensor are in cache at once, so they are so many times smaller, unless that
# would multiply the traffic by more than this.
_SWEPT_PARTS = 4
_SWEPT_TRAFFIC = 1.5
_BLOCK_OVERHEAD = 4096
# The blocks of a dense product on vectors may take more of a large cache.
_DENSE_SIDE, _DENSE_OPERAND_BYTES = 128, 1 << 20
# Blocks of the result for each thread. A late thread leaves its own to the others.
_TASKS_PER_THREAD = 4
# So few threads can afford two shares of k each, and seldom meet in a cache line.
_FEW_THREADS = 4
# Blocks are cut anew if their operands' further passes cost this share of the multiplying.
_COSTLY_VISITS = 0.04
# The most terms that a plain sum adds one after another. Those of a product may be ``K_ROWS``.
_SUM_ROWS = 64
# Similar work keeps its family's tile, and so its kernel, unless that pads it by more than this.
_MOST_PADDING = 1.15
# Steps of a sum for each cycle that a mask costs.
_MASKED_DEPTH, _UNMASKED = 200, (Access.PADDED, Access.BROADCAST)


class Task(NamedTuple):
    """A product to plan. With ``sums``, its ``b`` is not read and stands for ones."""

    product: Product
    machine: Machine
    shares: Shares
    sums: bool
    on_torch: bool


def share_tasks(threads: int, batch: int) -> int:
    """The tasks of a product whose k is split. A batch seldom divides evenly among the threads."""
    return 2 * threads if batch > 1 or threads <= _FEW_THREADS else threads


def tiled_product(task: Task, shape: Shape) -> TiledProduct:
    p, machine, lane, lanes = shape.product, task.machine, shape.lane, shape.lanes
    work, along = lane_type(p.work), shape.cuts[lane].group
    sizes = [tensor_bytes(shape.cuts, i, x.dtype.itemsize) for i, x in enumerate(p.matrices)]
    threads = threads_for(shape.hope, sum(sizes), machine)
    cuts = _seeded(p, shape.cuts, lane, lanes, (shape.rows, shape.columns), shape.packs)
    entries, used = dict.fromkeys(GROUPS, _TABLE_ROWS), min(lanes, cuts[lane].extent)
    entries["k"] = FAR_ROWS if shape.far else _SUM_ROWS if task.sums else K_ROWS
    if units := cuts[0].group == TWINS and has_units(p, machine):
        entries["k"] = UNIT_ROWS
    entries[along] *= used
    entries["k"] = min(entries["k"], task.shares.length)
    # Spare lanes take room as well.
    room, most = work.itemsize * lanes // used, operand_bytes(machine)
    if not units and min(p.sizes.m, p.sizes.n) >= _DENSE_SIDE:
        most = max(most, min(machine.cache_bytes // 2, _DENSE_OPERAND_BYTES))
    is_split = task.shares.number > 1
    tasks = share_tasks(threads, p.sizes.batch) if is_split else _TASKS_PER_THREAD * threads
    elements = [most // work.itemsize, most // room, _RESULT_BYTES // room]
    limits = Limits(
        itemsizes=tuple(buffer.dtype.itemsize for buffer in p.matrices),
        elements=tuple(elements),
        entries=entries,
        overhead=_BLOCK_OVERHEAD,
        tasks=1 if threads == 1 else ceil_div(tasks, task.shares.number),
    )
    blocks, traffic = grow(cuts, limits)
    if sweeps := swept(shape, blocks, sizes, machine):
        for i in sweeps:
            elements[i] = min(elements[i], most // _SWEPT_PARTS // p.matrices[i].dtype.itemsize)
        smaller, more = grow(cuts, tighter := limits._replace(elements=tuple(elements)))
        if more < _SWEPT_TRAFFIC * traffic:
            blocks, limits = smaller, tighter
        else:
            sweeps = [i for i in sweeps if i != OUT]
    leader = sizes.index(max(sizes))
    contended = partial(
        contended_lines, itemsize=limits.itemsizes[OUT], leader=leader, threads=threads
    )
    if threads > _FEW_THREADS and contended(blocks):
        # Larger blocks may have whole cache lines to themselves, but must not shorten their sums.
        larger, more = grow(cuts, limits._replace(tasks=ceil_div(threads, task.shares.number)))
        if not contended(larger) and block_count(larger, "k") <= block_count(blocks, "k"):
            blocks, traffic = larger, more
    visits = [_visit_cycles(shape, i, sizes[i], machine) / shape.cycles for i in (A, B)]
    further = sum([x * (block_count(blocks, REVISITED_BY[i]) - 1) for i, x in enumerate(visits)])
    if threads > 1 and further > _COSTLY_VISITS:
        blocks = recut(cuts, blocks, limits, threads, task.shares.number, visits)
        traffic = traffic_of(blocks, limits)
    blocks, busy = balanced(cuts, blocks, threads, task.shares.number)
    step = TiledProduct(
        *(p, blocks, lane, _tile(task, shape, blocks, sizes, sweeps), shape.packs, threads),
        swapped=shape.swapped,
        on_torch=task.on_torch,
        bundle=shape.bundle,
        engine=SIMD,
    )
    step, repeats = _fitted(task, step, p, blocks, 0)
    packing = sum(x * n for x, n in zip(shape.pack_cycles, repeats, strict=True))
    packed = min(traffic, sum(sizes[i] for i in (A, B) if shape.packs[i]))
    # Rows that lie far apart are fetched more slowly, and no multiplying hides that.
    far = sum(sizes[i] for i in (A, B) if shape.packs[i] and is_far(shape.cuts, i))
    phases = (
        (packing / busy, packed + far * costs.FAR_PACK_MOVING),
        (shape.cycles / busy, traffic - packed),
    )
    waiting = contended(blocks) * costs.CONTENDED_LINE_SECONDS
    waiting += _far_runs(shape, blocks, sizes[B]) * costs.FAR_RUN_SECONDS
    waiting /= step.threads
    return replace(step, seconds=kernel_seconds(phases, step.threads, machine) + waiting)


def _far_runs(shape: Shape, blocks: Sequence[Cut], nbytes: int) -> float:
    """How many pieces of b's rows are read, if those lie far apart."""
    cut, itemsize = blocks[shape.lane], shape.product.b.dtype.itemsize
    if cut.group != "n" or cut.strides[B] != itemsize or not is_far(blocks, B):
        return 0
    return nbytes * block_count(blocks, "m") / (cut.block * itemsize)


def _visit_cycles(shape: Shape, position: int, nbytes: int, machine: Machine) -> float:
    """What one more pass over an operand costs. A small one stays in each thread's own cache."""
    fetching = nbytes / costs.SHARED_BYTES_PER_CYCLE * (2 * nbytes > operand_bytes(machine))
    return shape.pack_cycles[position] + fetching


def product_like(task: Task, pattern: TiledProduct) -> TiledProduct | None:
    """The step of a product of about the same size, fitted to this one if its kernels will do."""
    p, tile = task.product.swapped() if pattern.swapped else task.product, pattern.tile
    cuts = lane_cuts(p, task.machine, pattern.bundle, tile.dots)
    alike = len(p.strided) == len(pattern.product.strided) and (tile.adds, tile.scaled) == (
        p.c is not None,
        p.alpha != ONE,
    )
    if not alike or structure(cuts, p.strided) != structure(pattern.cuts, p.strided):
        return None
    if target_use(p, cuts[pattern.lane], tile.lanes, task.machine) != tile.out:
        return None
    if _padding(cuts, pattern) > _MOST_PADDING:
        shape = shape_of(p, pattern.swapped, cuts, pattern.lane, pattern.packs, task.machine)
        if shape.lanes == tile.lanes:
            tile = tile._replace(rows=shape.rows, columns=shape.columns)
            pattern = replace(pattern, tile=tile)
    cuts = _seeded(p, cuts, pattern.lane, tile.lanes, (tile.rows, tile.columns), pattern.packs)
    seconds = pattern.seconds * volume(p.axes) / volume(pattern.product.axes)
    blocks, _ = balanced(cuts, resized(cuts, pattern.cuts), pattern.threads, task.shares.number)
    return _fitted(task, pattern, p, blocks, seconds)[0]


def _padding(cuts: Sequence[Cut], step: TiledProduct) -> float:
    """By how much whole tiles of this step's would multiply the work."""
    tile, steps = step.tile, dict.fromkeys(("m", "n"), 1)
    for i, cut in enumerate(cuts):
        if cut.group in steps:
            steps[cut.group] *= ceil_div(cut.extent, tile.lanes if i == step.lane else 1)
    m, n = steps.values()
    return round_up(m, tile.rows) * round_up(n, tile.columns) / (m * n)


def _fitted(
    task: Task, step: TiledProduct, p: Product, cuts: tuple[Cut, ...], seconds: float
) -> tuple[TiledProduct, list[int]]:
    """Fill in all that depends on exact extents. Also says how often each operand is packed."""
    counts, tile = {group: block_count(cuts, group) for group in GROUPS}, step.tile
    work, shares = lane_type(p.work), min(task.shares.number, counts["k"])
    threads = min(step.threads, counts["batch"] * counts["m"] * counts["n"] * shares)
    depth = prod(
        ceil_div(cut.extent, tile.lanes if i == step.lane else 1)
        for i, cut in enumerate(cuts)
        if cut.group == "k"
    )
    long = not work.is_exact and counts["k"] > shares * (_SUM_ROWS if task.sums else K_ROWS)
    # Where masks would touch only the stores after a long sum, one kernel serves every extent.
    masks_freely = depth >= _MASKED_DEPTH * costs.MASKED_CYCLES[task.machine.instructions] and all(
        x.access in _UNMASKED for x in tile.operands
    )
    tile = tile._replace(
        ragged=cuts[step.lane].extent % tile.lanes != 0 or (masks_freely and tile.along != "k"),
        depth=depth if counts["k"] == 1 and depth <= _UNROLLED and not tile.units else 0,
        carry=Carry.COMPENSATED if long else Carry.PLAIN if counts["k"] > shares else Carry.NONE,
    )
    # A block that stays the same from one task to the next is packed once by each thread.
    repeats = [counts[REVISITED_BY[i]] for i in (A, B)]
    for i in (A, B):
        if all(counts[group] == 1 for group in GROUPS_OF[i]):
            repeats[i] = min(threads, repeats[i])
    packed = [i for i in (A, B) if step.packs[i]]
    size = work.itemsize // (cuts[0].extent if tile.dots else 1)
    names = " and ".join([p.factors[i].name for i in packed])
    fitted = TiledProduct(
        *(p, cuts, step.lane, tile, step.packs, threads, step.swapped, task.on_torch),
        shares=shares,
        share_bytes=task.shares.stride * p.out.unit,
        bundle=step.bundle,
        engine=SIMD,
        seconds=seconds,
        copied_bytes=sum([p.elements(i) * size * repeats[i] for i in packed]),
        reason=names and f"vectors load faster from packed blocks of {names}",
    )
    return fitted, repeats


def _tile(
    task: Task, shape: Shape, cuts: Sequence[Cut], sizes: Sequence[int], sweeps: Sequence[int]
) -> Tile:
    p, machine, (along, _, strides, *_) = shape.product, task.machine, cuts[shape.lane]
    work, (_, m, _, k) = lane_type(p.work), p.sizes
    uses = [lane_use(x, cuts[shape.lane], i, machine) for i, x in enumerate(p.strided)]
    for position, pack in enumerate(shape.packs):
        if pack:
            uses[position] = Use(work, Access.PADDED if strides[position] else Access.BROADCAST)
    if task.sums:
        uses[A if shape.swapped else B] = Use(work, Access.ONES)
    units = cuts[0].group == TWINS and has_units(p, machine)
    extras = iter(uses[EPILOGUE:])
    scales, bias, activation = p.epilogue
    leader = max((i for i in (A, B, OUT) if i == OUT or not shape.packs[i]), key=sizes.__getitem__)
    return Tile(
        operands=(uses[A], uses[B]),
        out=target_use(p, cuts[shape.lane], shape.lanes, machine),
        epilogue=Epilogue(tuple(next(extras) for _ in scales), bias and next(extras), activation),
        # Only truth values and activations can tell a narrow integer from its lanes.
        work=p.work if p.work.kind == "b" or (activation and work.is_exact) else work,
        lanes=shape.lanes,
        along=along,
        ragged=False,
        rows=shape.rows,
        columns=shape.columns,
        order=GROUPS[:3] if units else _loop_order(cuts, shape, leader),
        depth=0,
        carry=Carry.NONE,
        scaled=p.alpha != ONE,
        adds=p.c is not None,
        prefetch=along != "k" and block_count(cuts, "k") == 1 and k >= 8 and m > 8,
        ahead=tuple(
            Ahead.NOTHING if i in sweeps else ahead(shape, cuts, i, machine) for i in (A, B)
        ),
        sweeps=tuple(sweeps),
        real=real_operand(p),
        dots=cuts[0].group == TWINS,
        fours=(p.a.dtype, p.b.dtype) * (cuts[0].group == TWINS and cuts[0].extent > 2),
        units=units,
    )


def _seeded(
    p: Product,
    cuts: Sequence[Cut],
    lane: int,
    lanes: int,
    tile: tuple[int, int],
    packs: Sequence[Pack | None],
) -> list[Cut]:
    """The cuts with the smallest blocks that hold whole vectors, squares and tiles."""
    least = [cut.block for cut in cuts]
    least[lane] = lanes
    for pack in filter(None, packs):
        for i in (pack.lane, pack.across):
            if i is not None:
                least[i] = max(least[i], pack.kernel.lanes)
    for name, position, needed in zip("mn", (A, B), tile, strict=True):
        leader = max(OUT, position, key=lambda i: p.elements(i) * p.matrices[i].dtype.itemsize)
        for i in _inner_first(cuts, name, leader, lane):
            unit = lanes if i == lane else 1
            least[i] = max(least[i], needed * unit)
            needed = ceil_div(needed, ceil_div(cuts[i].extent, unit))
    return [Cut(x.group, x.extent, x.strides, n, x.lists) for x, n in zip(cuts, least, strict=True)]


def _inner_first(cuts: Sequence[Cut], name: str, position: int, lane: int) -> list[int]:
    members = [i for i, cut in enumerate(cuts) if cut.group == name]
    return sorted(members, key=lambda i: (i != lane, abs(cuts[i].strides[position])))


def _loop_order(cuts: Sequence[Cut], shape: Shape, leader: int) -> tuple[str, ...]:
    """Tiles follow one another through the memory of the largest tensor that is not packed."""

    def stride_between_tiles(name: str) -> float:
        needed = {"m": shape.rows, "n": shape.columns}.get(name, 1)
        for i in _inner_first(cuts, name, leader, shape.lane):
            unit = shape.lanes if i == shape.lane else 1
            steps = ceil_div(cuts[i].block, unit)
            if steps > needed:
                return abs(cuts[i].strides[leader]) * unit * needed
            needed //= steps
        return float("inf")

    return tuple(sorted(GROUPS[:3], key=stride_between_tiles, reverse=True))
