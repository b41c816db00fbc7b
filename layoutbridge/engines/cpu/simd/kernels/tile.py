"""The product of one block, a register tile at a time.

Each of the groups batch, m, n and k has a table with a row of ``ENTRY`` words for each of its
steps: the byte offsets into x, y and out, and how many lanes are in use. So the kernel knows no
extent or stride, and any number of axes is one loop. The tables of m and n are padded to whole
tiles with their last row, which computes and stores the same values again. One more tile follows
the end of each table, for prefetching.
"""

from __future__ import annotations

from contextlib import ExitStack
from itertools import product as grid
from typing import Any

from layoutbridge.engines.cpu.simd.kernels.frame import (
    ALPHA,
    BETA,
    C_SHIFT,
    ENTRY,
    FIRST,
    LAST,
    PARTIAL,
)
from layoutbridge.engines.cpu.simd.kernels.vectors import WORD, Value, Vectors
from layoutbridge.engines.cpu.steps import GROUPS, Access, Ahead, Tile

_X, _Y, _OUT, _COUNT = range(ENTRY)
_ROW_BYTES = 8 * ENTRY
_AHEAD_BYTES = 4096
# A header holds the start and end of each group's table, then the lanes' stride in out.
_OUT_STRIDE = 2 * len(GROUPS)


def emit(
    builder: Any, tile: Tile, header: Value, x: Value, y: Value, out: Value, frame: Value
) -> None:
    v = Vectors(builder, tile.work, tile.lanes)
    spans = {g: (v.word(header, 2 * i), v.word(header, 2 * i + 1)) for i, g in enumerate(GROUPS)}
    sizes = {"batch": 1, "m": tile.rows, "n": tile.columns}
    rows: dict[str, list[Value]] = {}
    with ExitStack() as loops:
        # Partial sums are kept in the order of the tiles, so that they need no table.
        cursor = builder.alloca(WORD)
        builder.store(v.word(frame, PARTIAL), cursor)
        for group in tile.order:
            first = loops.enter_context(v.loop(*spans[group], sizes[group] * _ROW_BYTES))
            rows[group] = [v.at(first, i * _ROW_BYTES) for i in range(sizes[group])]
        (batch,) = rows["batch"]
        x, y = v.at(x, v.word(batch, _X)), v.at(y, v.word(batch, _Y))
        xs = [v.at(x, v.word(row, _X)) for row in rows["m"]]
        ys = [v.at(y, v.word(column, _Y)) for column in rows["n"]]
        counted = rows["batch"] * tile.columns if tile.along == "batch" else rows["n"]
        ragged = tile.ragged and tile.along != "k"
        counts = [v.word(row, _COUNT) if ragged else None for row in counted]
        if tile.prefetch:
            # Asking for the next tile's results leaves this tile's time for them to arrive.
            inner = tile.order[-1]
            ahead = [v.at(row, sizes[inner] * _ROW_BYTES) for row in rows[inner]]
            for target in _targets(v, out, rows | {inner: ahead}):
                v.prefetch(target)
        here, there = (v.word(rows["n"][0], ENTRY * i + _Y) for i in (0, tile.columns))
        distances = {Ahead.STREAM: _AHEAD_BYTES, Ahead.NEXT_TILE: builder.sub(there, here)}
        sums = _sums(v, tile, xs, ys, counts, spans["k"], [distances.get(x) for x in tile.ahead])
        if tile.along == "k":
            sums = [v.totals(sums[i : i + v.lanes]) for i in range(0, len(sums), v.lanes)]
        with ExitStack() as last:
            if tile.partial:
                sums = _carry(v, sums, cursor, frame, last)
            targets, stride = _targets(v, out, rows), v.word(header, _OUT_STRIDE)
            _write(v, tile, sums, targets, counts * tile.rows, stride, frame)


def _targets(v: Vectors, out: Value, rows: dict[str, list[Value]]) -> list[Value]:
    (batch,), m, n = ([v.word(row, _OUT) for row in rows[group]] for group in GROUPS[:3])
    starts = [v.at(v.at(out, batch), offset) for offset in m]
    return [v.at(start, offset) for start, offset in grid(starts, n)]


def _sums(
    v: Vectors,
    tile: Tile,
    xs: list[Value],
    ys: list[Value],
    counts: list[Value],
    span: tuple[Value, Value],
    distances: list[Value],
) -> list[Value]:
    builder = v.builder
    slots, first = [[v.variable() for _ in ys] for _ in xs], (xs[0], ys[0])

    def accumulate(step: Value) -> None:
        counted = [v.word(step, _COUNT)] * len(ys) if tile.ragged and tile.along == "k" else counts

        def read(position: int, base: Value, count: Value) -> Value:
            dtype, access = tile.operands[position]
            address = v.at(base, v.word(step, position))
            distance = distances[position]
            if distance is not None and (access != Access.BROADCAST or base is first[position]):
                v.prefetch(v.at(address, distance))
            # Spare lanes of a sum must be zero in both factors, as zero times infinity is NaN.
            # Other spare lanes may hold anything that can be read.
            count = count if tile.along == "k" or access == Access.ADJACENT else None
            return (v.broadcast if access == Access.BROADCAST else v.load)(address, dtype, count)

        columns = [read(_Y, base, count) for base, count in zip(ys, counted, strict=True)]
        for base, row in zip(xs, slots, strict=True):
            factor = read(_X, base, counted[0])
            for column, slot in zip(columns, row, strict=True):
                builder.store(v.multiply_add(factor, column, builder.load(slot)), slot)

    for i in range(tile.depth):
        accumulate(v.at(span[0], i * _ROW_BYTES))
    if not tile.depth:
        with v.loop(*span, _ROW_BYTES) as step:
            accumulate(step)
    return [builder.load(slot) for row in slots for slot in row]


def _carry(
    v: Vectors, sums: list[Value], cursor: Value, frame: Value, last: ExitStack
) -> list[Value]:
    """Add the sums of earlier blocks of k. What follows, until ``last`` closes, ends the sum."""
    builder, size = v.builder, v.lanes * v.work.itemsize
    start = builder.load(cursor)
    builder.store(v.at(start, len(sums) * size), cursor)
    places = [v.at(start, i * size) for i in range(len(sums))]
    slots = [v.variable() for _ in sums]
    for value, slot in zip(sums, slots, strict=True):
        builder.store(value, slot)
    with builder.if_then(builder.icmp_signed("==", v.word(frame, FIRST), WORD(0))):
        for value, slot, place in zip(sums, slots, places, strict=True):
            builder.store(v.add(value, v.load(place, v.work)), slot)
    sums = [builder.load(slot) for slot in slots]
    more = builder.icmp_signed("==", v.word(frame, LAST), WORD(0))
    then, otherwise = last.enter_context(builder.if_else(more))
    with then:
        for value, place in zip(sums, places, strict=True):
            v.store(value, place, v.work)
    last.enter_context(otherwise)
    return sums


def _write(
    v: Vectors,
    tile: Tile,
    sums: list[Value],
    targets: list[Value],
    counts: list[Value],
    stride: Value,
    frame: Value,
) -> None:
    dtype, access = tile.out
    if tile.along == "k":
        # Each result is one lane of the totals.
        lanes = v.lanes
        sums = [v.shuffle(x, x, [lane]) for x in sums for lane in range(lanes)][: len(targets)]
        v = Vectors(v.builder, tile.work, 1)
    strided = access == Access.STRIDED
    if tile.scaled:
        alpha = v.broadcast(v.at(frame, 8 * ALPHA), v.work)
        sums = [v.multiply(alpha, value) for value in sums]
    if tile.adds:
        # All of c is read before anything is stored, because padding repeats elements.
        beta, shift = v.broadcast(v.at(frame, 8 * BETA), v.work), v.word(frame, C_SHIFT)
        for i, (target, count) in enumerate(zip(targets, counts, strict=True)):
            source = v.at(target, shift)
            c = v.gather(source, dtype, stride, count) if strided else v.load(source, dtype, count)
            sums[i] = v.multiply_add(beta, c, sums[i])
    for value, target, count in zip(sums, targets, counts, strict=True):
        if strided:
            v.scatter(value, target, dtype, stride, count)
        else:
            v.store(value, target, dtype, count)
