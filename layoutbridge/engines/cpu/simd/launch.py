"""The host: our own kernels, which Numba compiles."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.engines.cpu.simd.kernels import blocks
from layoutbridge.engines.cpu.simd.kernels.compiler import kernel
from layoutbridge.engines.cpu.simd.kernels.frame import ALPHA, BETA, C_SHIFT
from layoutbridge.engines.cpu.simd.tables import Array, Tables, packed_strides, walk
from layoutbridge.engines.cpu.steps import (
    GROUPS,
    Cut,
    TiledCopy,
    TiledProduct,
    block_count,
    lane_type,
)
from layoutbridge.engines.cpu.threads import share
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.exchange.numpy.adapter import address_of
from layoutbridge.planning.loops import Buffer
from layoutbridge.planning.step import Step

_LINE = 64
_local = threading.local()


def prepare(step: Step, index: None) -> Launch:
    return Launch(_copy(step) if isinstance(step, TiledCopy) else _product(step))  # type: ignore[arg-type]


def _workspace(size: int) -> Array:
    """This thread's room for packed blocks. Keeping it saves the page faults of a new one."""
    words: Array | None = getattr(_local, "words", None)
    if words is None or words.nbytes < size:
        room = np.empty((size + _LINE) // 8, np.int64)
        words = _local.words = room[-address_of(room) % _LINE // 8 :]
    return words


class _Grid:
    """The blocks of a step, ready for ``run_blocks``.

    ``program`` gives the kernels and headers for a block with given extents. ``rooms`` are the
    bytes of packed x, of packed y and of partial sums.
    """

    def __init__(
        self,
        cuts: Sequence[Cut],
        program: Callable[[Tables, list[int]], list[int]],
        leader: int,
        threads: int,
        rooms: Sequence[int] = (0, 0, 0),
        shares: tuple[int, int] = (1, 0),
    ) -> None:
        order = [i for i, cut in enumerate(cuts) if cut.count > 1]
        # Tasks follow the memory of the largest tensor, and reuse its blocks first.
        order.sort(
            key=lambda i: (cuts[i].group != "k", abs(cuts[i].strides[leader]) * cuts[i].block)
        )
        uneven = [i for i in order if cuts[i].extent % cuts[i].block]
        rows = [
            (
                cuts[i].count,
                *(s * cuts[i].block for s in cuts[i].strides),
                1 << uneven.index(i) if i in uneven else 0,
            )
            for i in order
        ]
        self.tables, programs = Tables(), []
        for edges in range(1 << len(uneven)):
            extents = [cut.block for cut in cuts]
            for bit, i in enumerate(uneven):
                if edges >> bit & 1:
                    extents[i] = cuts[i].extent % cuts[i].block
            programs.append(program(self.tables, extents))
        *starts, self.size = np.cumsum([_LINE, *(room + -room % _LINE for room in rooms)]).tolist()
        tasks = block_count(cuts, "batch", "m", "n") * shares[0]
        self.threads = min(threads, tasks)
        self.arguments = (
            np.array(rows, np.int64).reshape(-1, 5),
            np.array(programs, np.int64),
            np.array([tasks, block_count(cuts, "k"), *shares, *starts], np.int64),
        )

    def run(self, pointers: list[int], buffers: Sequence[Buffer], state: Array) -> None:
        state[blocks.X : blocks.FRAME] = [pointers[x.slot] + x.offset for x in buffers]

        def work(calling: bool) -> bool:
            return blocks.run_blocks(*self.arguments, state, _workspace(self.size), calling)

        share(work, self.threads)


def _copy(step: TiledCopy) -> Run:
    cuts, pack = step.cuts, step.pack
    assert pack is not None
    targets = [
        cut.strides[2] * (pack.mover.lanes if i == pack.lane else 1) for i, cut in enumerate(cuts)
    ]

    def program(tables: Tables, extents: list[int]) -> list[int]:
        return [
            0,
            0,
            0,
            0,
            kernel(pack.mover).address,
            tables.copy(cuts, extents, 0, pack, targets),
        ]

    grid, buffers = _Grid(cuts, program, 2, step.threads), (*step.inputs, *step.inputs, step.out)
    return lambda pointers, scalars, stream: grid.run(
        pointers, buffers, np.zeros(blocks.STATE_WORDS, np.int64)
    )


def _product(step: TiledProduct) -> Run:
    p, cuts, tile = step.product, step.cuts, step.tile
    work = lane_type(tile.work)
    layouts = [packed_strides(step, position) for position in (0, 1)]
    strides = []
    for i, cut in enumerate(cuts):
        row = [stride * (tile.lanes if i == step.lane else 1) for stride in cut.strides]
        for position, pack in enumerate(step.packs):
            if pack is not None:
                # An operand that is packed along another axis is read an element at a time.
                single = i == pack.lane != step.lane
                row[position] = work.itemsize if single else layouts[position][0][i]
        strides.append(tuple(row))
    walks = [walk(step, group) for group in GROUPS]

    def program(tables: Tables, extents: list[int]) -> list[int]:
        words: list[int] = []
        for position, pack in enumerate(step.packs):
            words += (
                [0, 0]
                if pack is None
                else [
                    kernel(pack.mover).address,
                    tables.copy(cuts, extents, position, pack, layouts[position][0]),
                ]
            )
        return [*words, kernel(tile).address, tables.tile(step, extents, walks, strides)]

    rooms = layouts[0][1], layouts[1][1], _partial_bytes(step, walks)
    leader = max(range(3), key=p.elements)
    grid = _Grid(cuts, program, leader, step.threads, rooms, (step.shares, step.share_bytes))
    buffers = p.a, p.b, p.out
    scales = [(ALPHA, p.alpha)] * tile.scaled + [(BETA, p.beta)] * tile.adds

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        state = np.zeros(blocks.STATE_WORDS, np.int64)
        frame = state[blocks.FRAME :]
        for word, scale in scales:
            value = dtypes.scalar(scale.value(scalars), work)
            frame[word : word + 2].view(value.dtype)[0] = value
        if p.c is not None:
            frame[C_SHIFT] = pointers[p.c.slot] + p.c.offset - pointers[p.out.slot] - p.out.offset
        grid.run(pointers, buffers, state)

    return run


def _partial_bytes(step: TiledProduct, walks: Sequence[Sequence[int]]) -> int:
    tile = step.tile
    batch, m, n, _ = (
        prod(-(-step.cuts[i].block // (tile.lanes if i == step.lane else 1)) for i in cuts)
        for cuts in walks
    )
    vectors = -(-tile.rows * tile.columns // (tile.lanes if tile.along == "k" else 1))
    tiles = batch * -(-m // tile.rows) * -(-n // tile.columns)
    return tile.partial * tiles * vectors * tile.lanes * lane_type(tile.work).itemsize
