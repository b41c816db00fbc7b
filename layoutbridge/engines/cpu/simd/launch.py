"""Make a step of our kernels ready to run: its kernels, its tables and its grid of blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple, cast

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.cpu.blocks import GROUPS, Cut, block_count
from layoutbridge.engines.cpu.machine import LINE_BYTES
from layoutbridge.engines.cpu.simd import threads
from layoutbridge.engines.cpu.simd.dots import HALVED
from layoutbridge.engines.cpu.simd.helpers import runtime
from layoutbridge.engines.cpu.simd.native import kernel
from layoutbridge.engines.cpu.simd.records import (
    SCALAR_WORDS,
    SOURCES,
    STAGE_JOB_WORDS,
    TENSORS,
    Frame,
    Job,
    Program,
)
from layoutbridge.engines.cpu.simd.steps import TiledCombine, TiledProduct, lane_type
from layoutbridge.engines.cpu.simd.tables import Tables, Walks, packed_strides, walks_of
from layoutbridge.engines.registry import Launch
from layoutbridge.planning.fusion import Fused
from layoutbridge.planning.loops import Buffer, Scale
from layoutbridge.planning.product import OUT, A, B
from layoutbridge.planning.step import Step


class Ready(NamedTuple):
    """``arguments`` takes a call's pointers and scalars, and gives the rest of ``threads.run``'s.

    ``work`` points into ``tables``, so whatever runs it must hold both.
    """

    work: threads.Work
    arguments: Callable[[list[int], tuple[complex, ...]], tuple[list[int], bytes]]
    tables: list[Tables]

    @property
    def nbytes(self) -> int:
        return sum([tables.nbytes for tables in self.tables])

    def run(self, pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        threads.run(self.work, *self.arguments(pointers, scalars))


def ready(step: Step) -> Ready:
    # If this cannot be built then nothing can, which is better learnt before any kernel is tried.
    runtime()
    if isinstance(step, Fused):
        return _fused(step)
    job = _job(step)
    return Ready(job.grid.work, job.arguments, [job.grid.tables])


# Packing a block takes as long as reading it so many times.
_PACKING_PASSES = 3


def prepare(step: Step, index: None) -> Launch:
    made = ready(step)
    return Launch(made.run, nbytes=made.nbytes)


class _Grid(NamedTuple):
    work: threads.Work
    tables: Tables


class _Job:
    """A step's grid, and what each call must add to it."""

    def __init__(
        self,
        grid: _Grid,
        buffers: Sequence[Buffer],
        c: Buffer | None,
        scales: Sequence[Scale],
        work: DType,
    ) -> None:
        self.grid, self.slots = grid, [x.slot for x in buffers]
        self._places = [(x.slot, x.offset) for x in (c or buffers[OUT], *buffers)]
        self._unused = [0] * (TENSORS - len(buffers))
        self._scales, self._work = scales, lane_type(work)

    def arguments(
        self, pointers: list[int], scalars: tuple[complex, ...]
    ) -> tuple[list[int], bytes]:
        """The job's words from ``C_SHIFT`` on, and its scalars."""
        words = [pointers[slot] + offset for slot, offset in self._places] + self._unused
        words[0] -= words[1 + OUT]
        values = b""
        for scale in self._scales:
            number = dtypes.scalar(scale.value(scalars), self._work)
            values += number.tobytes().ljust(8 * SCALAR_WORDS)
        return words, values


def _job(step: Step) -> _Job:
    return _product(step) if isinstance(step, TiledProduct) else _combine(cast(TiledCombine, step))


def _fused(step: Fused) -> Ready:
    tables, moves, own = Tables(), dict(step.moves), step.first_own_slot
    still, stages = (0,) * len(step.counts), list[tuple[int, _Job, tuple[int, ...]]]()
    size = round_up(max(block.nbytes for block in step.blocks), LINE_BYTES)
    for block, when in zip(step.blocks, [(3,), (1, 2)][len(step.blocks) - 1], strict=True):
        for job in map(_job, block.steps):
            unused, axes = [0] * (TENSORS - len(job.slots)), list[int]()
            for i, count in reversed([*enumerate(step.counts)]):
                axes += [count, 0, *[moves.get(slot, still)[i] for slot in job.slots], *unused]
            first = tables.record(*axes)
            words = job.grid.work.grid, when, size, first, first + 8 * len(axes)
            masks = [-(slot >= own) for slot in job.slots]
            stages.append((tables.record(*words, *masks, *unused), job, block.offsets))
            size += 8 * STAGE_JOB_WORDS + job.grid.work.workspace_bytes
    chain = tables.record(runtime().chain, prod(step.counts), len(stages), step.counts[-1])
    work = threads.Work(chain, step.threads, size, step.seconds, step.on_torch)
    room, idle = 8 * (Job.WORDS - Job.SCALARS), [0] * (1 + TENSORS)

    def arguments(pointers: list[int], scalars: tuple[complex, ...]) -> tuple[list[int], bytes]:
        jobs, shared = bytes(room), pointers[:own]
        for stage, job, offsets in stages:
            words, values = job.arguments([*shared, *offsets], scalars)
            jobs += threads.pack_job(stage, 0, 0, 0, 0, *words) + values.ljust(room)
        return idle, jobs

    return Ready(work, arguments, [tables, *[job.grid.tables for _, job, _ in stages]])


def _grid(
    step: TiledCombine | TiledProduct,
    program: Callable[[Tables, list[int], bool], list[int]],
    leader: int,
    rooms: Sequence[int] = (0, 0, 0),
    shares: int = 1,
    share_bytes: int = 0,
    marked: int | None = None,
) -> _Grid:
    """``program`` gives the kernels and headers for a block with given extents, which also
    learns whether the block ends cut ``marked``.

    ``rooms`` are the bytes of packed a, of packed b and of partial sums.
    """
    cuts: Sequence[Cut] = step.cuts
    order = [i for i, cut in enumerate(cuts) if cut.block < cut.extent]
    # Tasks follow the memory of the largest tensor, and reuse its blocks first.
    order.sort(key=lambda i: (cuts[i].group != "k", abs(cuts[i].strides[leader]) * cuts[i].block))
    uneven = [i for i in order if cuts[i].extent % cuts[i].block or i == marked]
    tables, axes, programs = Tables(), list[int](), list[int]()
    for i in order:
        cut, edge = cuts[i], 1 << uneven.index(i) if i in uneven else 0
        axes += [cut.count, edge, *[stride * cut.block for stride in cut.strides]]
        axes += [0] * (TENSORS - len(cut.strides))
    for edges in range(1 << len(uneven)):
        extents, ends = [cut.block for cut in cuts], marked not in (None, *uneven)
        for bit, i in enumerate(uneven):
            if edges >> bit & 1:
                extents[i] = cuts[i].extent % cuts[i].block or cuts[i].block
                ends |= i == marked
        programs += program(tables, extents, ends)
    *starts, size = accumulate([8 * Frame.WORDS, *[round_up(room, LINE_BYTES) for room in rooms]])
    tasks, first_axis = block_count(cuts, "batch", "m", "n") * shares, tables.record(*axes)
    address = tables.record(
        runtime().run,
        *(tasks, block_count(cuts, "k"), shares, share_bytes, *starts),
        *(first_axis, first_axis + 8 * len(axes), tables.record(*programs)),
    )
    work = threads.Work(address, min(step.threads, tasks), size, step.seconds, step.on_torch)
    return _Grid(work, tables)


def _combine(step: TiledCombine) -> _Job:
    cuts, pack, positions = step.cuts, step.pack, SOURCES[: len(step.inputs)]
    targets = [cut.strides[OUT] for cut in cuts]
    targets[pack.lane] *= pack.kernel.lanes
    start = [0] * Program.KERNEL + [kernel(pack.kernel)]

    def program(tables: Tables, extents: list[int], _: bool) -> list[int]:
        return [*start, tables.combine(cuts, extents, pack, positions, targets)]

    sources = dict(zip(positions, step.inputs, strict=True))
    buffers = [sources.get(position, step.out) for position in range(max(SOURCES) + 1)]
    scales = step.scales if any(pack.kernel.scaled) else ()
    grid = _grid(step, program, OUT)
    return _Job(grid, buffers, None, scales, pack.kernel.work)


class _Layout(NamedTuple):
    """Each packed operand's strides and bytes, and each cut's strides as the tiles meet them."""

    packed: Sequence[list[int]]
    rooms: Sequence[int]
    strides: list[list[int]]


def _layout(step: TiledProduct, walks: Walks, extents: Sequence[int]) -> _Layout:
    packed, rooms = zip(*[packed_strides(step, i, walks, extents) for i in (A, B)], strict=True)
    strides = [list(cut.strides) for cut in step.cuts]
    strides[step.lane] = [stride * step.tile.lanes for stride in strides[step.lane]]
    for position, pack in enumerate(step.packs):
        if pack is not None:
            for row, stride in zip(strides, packed[position], strict=True):
                row[position] = stride
            if pack.lane != step.lane:
                # An operand that is packed along another axis is read an element at a time.
                strides[pack.lane][position] = pack.kernel.work.itemsize
    return _Layout(packed, rooms, strides)


def _product(step: TiledProduct) -> _Job:
    p, cuts, tile, walks = step.product, step.cuts, step.tile, walks_of(step)
    whole = _layout(step, walks, ())
    lone = p.sizes.k % cuts[0].extent if tile.dots else 0
    odd = HALVED if lone else None
    packers, multiplier = [pack and kernel(pack.kernel) for pack in step.packs], kernel(tile)

    def program(tables: Tables, extents: list[int], ends: bool) -> list[int]:
        words: list[int] = []
        packed, _, strides = _layout(step, walks, extents) if tile.units else whole
        for position, pack in enumerate(step.packs):
            if pack and tile.dots:
                header = tables.twins(cuts, extents, pack, position, packed[position], lone * ends)
            else:
                header = (
                    tables.combine(cuts, extents, pack, [position], packed[position]) if pack else 0
                )
            words += [packers[position] or 0, header]
        return [*words, multiplier, tables.tile(step, extents, walks, strides)]

    rooms = *whole.rooms, _partial_bytes(step, walks)
    grid = _grid(step, program, _leader(step), rooms, step.shares, step.share_bytes, odd)
    scales = (p.alpha, p.beta) if tile.adds else (p.alpha,) * tile.scaled
    return _Job(grid, p.strided, p.c, scales, tile.work)


def _leader(step: TiledProduct) -> int:
    """The tensor whose block stays while the others' change: the one that is dearest to replace."""
    p, cuts = step.product, step.cuts
    if not any(step.packs) or block_count(cuts, "k") > 1:
        return max(A, B, OUT, key=p.elements)

    def cost(i: int) -> int:
        size = prod([cut.block for cut in cuts if cut.strides[i]]) * p.matrices[i].dtype.itemsize
        return size * (_PACKING_PASSES if i != OUT and step.packs[i] else 1)

    return max(A, B, OUT, key=cost)


def _partial_bytes(step: TiledProduct, walks: Walks) -> int:
    tile = step.tile
    if not tile.carry:
        return 0
    batch, m, n, _ = (
        prod([ceil_div(step.cuts[i].block, tile.lanes if i == step.lane else 1) for i in walks[g]])
        for g in GROUPS
    )
    vectors = ceil_div(tile.rows * tile.columns, tile.lanes if tile.along == "k" else 1)
    tiles = batch * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
    return tile.carry * tiles * vectors * tile.lanes * lane_type(tile.work).itemsize
