"""Make a step of our kernels ready to run: its kernels, its tables and its grid of blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.cpu.blocks import GROUPS, Cut, block_count
from layoutbridge.engines.cpu.machine import LINE_BYTES
from layoutbridge.engines.cpu.simd import threads
from layoutbridge.engines.cpu.simd.native import kernel
from layoutbridge.engines.cpu.simd.records import SCALAR_WORDS, SOURCES, TENSORS, Frame, Program
from layoutbridge.engines.cpu.simd.steps import TiledCombine, TiledProduct, lane_type
from layoutbridge.engines.cpu.simd.tables import Tables, Walks, packed_strides, walks_of
from layoutbridge.engines.registry import Launch
from layoutbridge.planning.loops import Buffer, Scale
from layoutbridge.planning.product import OUT, A, B


def prepare(step: TiledCombine | TiledProduct, index: None) -> Launch:
    # If this cannot be built then nothing can, which is better learnt before any kernel is tried.
    threads.runtime()
    return _combine(step) if isinstance(step, TiledCombine) else _product(step)


class _Grid(NamedTuple):
    work: threads.Work
    tables: Tables


def _grid(
    step: TiledCombine | TiledProduct,
    program: Callable[[Tables, list[int]], list[int]],
    leader: int,
    rooms: Sequence[int] = (0, 0, 0),
    shares: int = 1,
    share_bytes: int = 0,
) -> _Grid:
    """``program`` gives the kernels and headers for a block with given extents.

    ``rooms`` are the bytes of packed a, of packed b and of partial sums.
    """
    cuts: Sequence[Cut] = step.cuts
    order = [i for i, cut in enumerate(cuts) if cut.block < cut.extent]
    # Tasks follow the memory of the largest tensor, and reuse its blocks first.
    order.sort(key=lambda i: (cuts[i].group != "k", abs(cuts[i].strides[leader]) * cuts[i].block))
    uneven = [i for i in order if cuts[i].extent % cuts[i].block]
    tables, axes, programs = Tables(), list[int](), list[int]()
    for i in order:
        cut, edge = cuts[i], 1 << uneven.index(i) if i in uneven else 0
        axes += [cut.count, edge, *[stride * cut.block for stride in cut.strides]]
        axes += [0] * (TENSORS - len(cut.strides))
    for edges in range(1 << len(uneven)):
        extents = [cut.block for cut in cuts]
        for bit, i in enumerate(uneven):
            if edges >> bit & 1:
                extents[i] = cuts[i].extent % cuts[i].block
        programs += program(tables, extents)
    *starts, size = accumulate([8 * Frame.WORDS, *[round_up(room, LINE_BYTES) for room in rooms]])
    tasks, first_axis = block_count(cuts, "batch", "m", "n") * shares, tables.record(*axes)
    address = tables.record(
        threads.runtime().run,
        *(tasks, block_count(cuts, "k"), shares, share_bytes, *starts),
        *(first_axis, first_axis + 8 * len(axes), tables.record(*programs)),
    )
    work = threads.Work(address, min(step.threads, tasks), size, step.seconds, step.on_torch)
    return _Grid(work, tables)


def _launch(
    grid: _Grid,
    buffers: Sequence[Buffer],
    c: Buffer | None,
    scales: Sequence[Scale],
    work: DType,
) -> Launch:
    places = [(x.slot, x.offset) for x in (c or buffers[OUT], *buffers)]
    unused, work = [0] * (TENSORS - len(buffers)), lane_type(work)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        words = [pointers[slot] + offset for slot, offset in places] + unused
        words[0] -= words[1 + OUT]
        values = b""
        for scale in scales:
            values += dtypes.scalar(scale.value(scalars), work).tobytes().ljust(8 * SCALAR_WORDS)
        threads.run(grid.work, words, values)

    return Launch(run, nbytes=grid.tables.nbytes)


def _combine(step: TiledCombine) -> Launch:
    cuts, pack, positions = step.cuts, step.pack, SOURCES[: len(step.inputs)]
    targets = [cut.strides[OUT] for cut in cuts]
    targets[pack.lane] *= pack.kernel.lanes
    start = [0] * Program.KERNEL + [kernel(pack.kernel)]

    def program(tables: Tables, extents: list[int]) -> list[int]:
        return [*start, tables.combine(cuts, extents, pack, positions, targets)]

    sources = dict(zip(positions, step.inputs, strict=True))
    buffers = [sources.get(position, step.out) for position in range(max(SOURCES) + 1)]
    scales = step.scales if any(pack.kernel.scaled) else ()
    grid = _grid(step, program, OUT)
    return _launch(grid, buffers, None, scales, pack.kernel.work)


def _product(step: TiledProduct) -> Launch:
    p, cuts, tile, walks = step.product, step.cuts, step.tile, walks_of(step)
    (a_strides, a_bytes), (b_strides, b_bytes) = (packed_strides(step, i, walks) for i in (A, B))
    packed, strides = (a_strides, b_strides), [list(cut.strides) for cut in cuts]
    strides[step.lane] = [stride * tile.lanes for stride in strides[step.lane]]
    for position, pack in enumerate(step.packs):
        if pack is not None:
            for row, stride in zip(strides, packed[position], strict=True):
                row[position] = stride
            if pack.lane != step.lane:
                # An operand that is packed along another axis is read an element at a time.
                strides[pack.lane][position] = pack.kernel.work.itemsize
    packers, multiplier = [pack and kernel(pack.kernel) for pack in step.packs], kernel(tile)

    def program(tables: Tables, extents: list[int]) -> list[int]:
        words: list[int] = []
        for position, pack in enumerate(step.packs):
            header = pack and tables.combine(cuts, extents, pack, [position], packed[position])
            words += [packers[position] or 0, header or 0]
        return [*words, multiplier, tables.tile(step, extents, walks, strides)]

    rooms, leader = (a_bytes, b_bytes, _partial_bytes(step, walks)), max(A, B, OUT, key=p.elements)
    grid = _grid(step, program, leader, rooms, step.shares, step.share_bytes)
    scales = (p.alpha, p.beta) if tile.adds else (p.alpha,) * tile.scaled
    return _launch(grid, p.strided, p.c, scales, tile.work)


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
