"""The product of one block, a register tile at a time.

Each of the groups batch, m, n and k has a table with a row for each of its steps: how many lanes
are in use, then the byte offsets into a, b, out and the epilogue's tensors. So the kernel knows no
extent or stride, and any number of axes is one loop. The tables of m and n are padded to whole
tiles with their last row, which computes and stores the same values again. One more tile follows
the end of each table, for prefetching. A header holds the start and end of each table, then the
lanes' stride in each tensor. For each tensor that is swept, the start and end of a table of a
block's cache lines follow, and the bytes of it that fall to one tile.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import cycle
from itertools import product as grid

from layoutbridge.engines.cpu.blocks import GROUPS
from layoutbridge.engines.cpu.machine import LINE_BYTES
from layoutbridge.engines.cpu.simd.kernels import dots, units
from layoutbridge.engines.cpu.simd.kernels.activations import activated
from layoutbridge.engines.cpu.simd.kernels.arithmetic import has_feature
from layoutbridge.engines.cpu.simd.kernels.vectors import Vectors
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Function, Value, Word
from layoutbridge.engines.cpu.simd.records import Frame, Job
from layoutbridge.engines.cpu.simd.steps import UNIT_SIDE, Access, Ahead, Carry, Tile, Use
from layoutbridge.planning.product import EPILOGUE, OUT, A, B

_COUNT, _OFFSETS = 0, 1
_AHEAD_BYTES = 4096
# The rows at a time of a tile that is meant for the matrix units, but cannot have them.
_VECTOR_ROWS = 8
# The most rows and columns whose addresses leave registers for prefetching.
_MOST_LINES = 10
_STRIDES = 2 * len(GROUPS)
# The addresses of a tile's rows in the tables of batch, m and n.
_Rows = dict[str, list[Value]]


def _row_bytes(tile: Tile) -> int:
    return 8 * (_OFFSETS + EPILOGUE + len(tile.epilogue.tensors))


def emit(f: Function, tile: Tile) -> None:
    v, builder, row_bytes = Vectors(f, tile.work, tile.lanes), f.builder, _row_bytes(tile)
    spans = {g: [v.word(v.header, 2 * i + end) for end in (0, 1)] for i, g in enumerate(GROUPS)}
    sizes = {"batch": 1, "m": tile.rows, "n": tile.columns}
    rows: _Rows = {}
    with ExitStack() as loops:
        # Partial sums are kept in the order of the tiles, so that they need no table.
        cursor = f.room(WORD)
        builder.store(v.word(v.frame, Frame.PARTIAL), cursor)
        sweep = _sweeper(f, v, tile)
        if tile.units and has_feature("amx-bf16"):
            _pad(v, tile, spans)
            units.configure(v)
            loops.callback(units.release, v)
        for group in tile.order:
            start, end = spans[group]
            first = loops.enter_context(v.loop(start, end, sizes[group] * row_bytes))
            rows[group] = [v.at(first, i * row_bytes) for i in range(sizes[group])]
        sweep()
        counted = rows["batch"] * tile.columns if tile.along == "batch" else rows["n"]
        ragged = tile.ragged and tile.along != "k"
        counts = [v.word(row, _COUNT) if ragged else None for row in counted]
        if tile.units:
            rows["m"], sums = loops.enter_context(_unit_rows(v, tile, rows, spans["k"]))
        if tile.prefetch:
            # Asking for the next tile's results leaves this tile's time for them to arrive.
            inner = tile.order[-1]
            ahead = [v.at(row, sizes[inner] * row_bytes) for row in rows[inner]]
            for target in _places(v, OUT, rows | {inner: ahead}):
                v.prefetch(target)
        if not tile.units:
            sums = _sums(v, tile, rows, counts, spans["k"])
        if tile.along == "k":
            sums = [v.totals(sums[i : i + v.lanes]) for i in range(0, len(sums), v.lanes)]
        with ExitStack() as last:
            if tile.carry:
                sums = _carry(v, tile.carry, sums, cursor, last)
            _write(v, tile, sums, rows, counts * len(rows["m"]))


def _lines(v: Vectors, position: int, rows: _Rows) -> list[Value]:
    """Where the tile's rows start in a, or its columns in b."""
    origin = v.at(v.start(position), v.word(rows["batch"][0], _OFFSETS + position))
    return [v.at(origin, v.word(row, _OFFSETS + position)) for row in rows["mn"[position]]]


def _distances(v: Vectors, tile: Tile, rows: _Rows) -> list[Value]:
    """How far ahead to prefetch each operand, or ``None``."""
    down, across = (
        v.builder.sub(
            *[v.word(v.at(rows[g][0], i * _row_bytes(tile)), at) for i in (len(rows[g]), 0)]
        )
        for g, at in (("m", _OFFSETS + A), ("n", _OFFSETS + B))
    )
    distances = {
        Ahead.STREAM: _AHEAD_BYTES,
        Ahead.NEXT_TILE: across,
        Ahead.ROWS: v.at(down, _AHEAD_BYTES),
    }
    return [distances.get(x) for x in tile.ahead]


def _steps(v: Vectors, tile: Tile, span: list[Value]) -> Word:
    return (Word(v.builder, span[1]) - Word(v.builder, span[0])) // _row_bytes(tile)


def _has_no_tiny(v: Vectors) -> Value:
    tiny = v.builder.or_(*(v.word(v.frame, Frame.TINY + i) for i in (A, B)))
    return v.builder.icmp_signed("==", tiny, WORD(0))


def _pad(v: Vectors, tile: Tile, spans: _Rows) -> None:
    """Lengthen the packed operands with zeros, to whole runs of the matrix units."""
    steps, size = _steps(v, tile, spans["k"]), _row_bytes(tile)

    def walk(group: str) -> AbstractContextManager[Value]:
        start, end = spans[group]
        return v.loop(start, end, size)

    with v.function.when((steps % UNIT_SIDE).differs(0)), walk("batch") as batch:
        for position, group, pad in ((A, "m", units.pad_row), (B, "n", units.pad_column)):
            with walk(group) as row:
                (line,) = _lines(v, position, {"batch": [batch], group: [row]})
                pad(v, Word(v.builder, line), steps)


@contextmanager
def _unit_rows(
    v: Vectors, tile: Tile, rows: _Rows, span: list[Value]
) -> Iterator[tuple[list[Value], list[Value]]]:
    """Multiply a tile for the matrix units. Then loop over its rows, each with its sums."""
    f, builder, size = v.function, v.builder, _row_bytes(tile)
    room, first = units.room_for_sums(v), Word(builder, rows["m"][0])

    def repeats(i: Word | int) -> Word:
        """Whether a row only pads the table. The units do not compute its sums."""
        row = first + i * size
        return row[_OFFSETS + A].equals((row - size)[_OFFSETS + A])

    def by_vectors() -> None:
        with f.range(0, tile.rows, _VECTOR_ROWS) as i:
            some = [(first + (i + j) * size).value for j in range(_VECTOR_ROWS)]
            sums = _sums(v, tile, rows | {"m": some}, [None] * tile.columns, span)
            for j, value in enumerate(sums):
                v.store(value, (room + i * units.ROW_BYTES + j * LINE_BYTES).value, v.work)

    def by_units() -> None:
        (x, below, *_), ys = ([Word(builder, z) for z in _lines(v, i, rows)] for i in (A, B))
        steps = _steps(v, tile, span)
        with builder.if_else(repeats(UNIT_SIDE).value) as branches:
            for branch, squares in zip(branches, (1, 2), strict=True):
                with branch:
                    units.multiply(v, tile.fours, x, below - x, ys, steps, room, squares)

    if not has_feature("amx-bf16"):
        by_vectors()
    elif v.work.is_exact:
        by_units()
    else:
        with builder.if_else(_has_no_tiny(v), likely=True) as branches:
            for branch, multiply in zip(branches, (by_units, by_vectors), strict=True):
                with branch:
                    multiply()
    i = f.variable(0)
    with f.forever() as leave:
        places = [room + i * units.ROW_BYTES + j * LINE_BYTES for j in range(tile.columns)]
        yield [(first + i * size).value], [v.load(place.value, v.work) for place in places]
        i.set(i + 1)
        leave(i.equals(tile.rows) | repeats(i))


def _sweeper(f: Function, v: Vectors, tile: Tile) -> Callable[[], None]:
    """A function that emits the prefetches for one tile's share of the next block."""
    sweeps, first = [], _STRIDES + EPILOGUE + len(tile.epilogue.tensors)
    for i, position in enumerate(tile.sweeps):
        start, end, share = (Word(f.builder, v.word(v.header, first + 3 * i + j)) for j in range(3))
        base = Word(f.builder, v.word(v.frame, Frame.NEXT + position))
        sweeps.append((base, f.variable(base.equals(0).choose(end, start)), end, share))

    def sweep() -> None:
        for base, cursor, end, share in sweeps:
            stop = (cursor + share).at_most(end)
            with f.range(cursor, stop, 8) as row:
                v.prefetch((base + row[0]).value, near=False)
            cursor.set(stop)

    return sweep


def _places(v: Vectors, position: int, rows: _Rows) -> list[Value]:
    """Where each of a tile's vectors lies in out, or in a tensor of the epilogue."""
    (batch,), m, n = ([v.word(row, _OFFSETS + position) for row in rows[g]] for g in GROUPS[:3])
    origin = v.at(v.start(position), batch)
    return [v.at(start, offset) for start, offset in grid([v.at(origin, x) for x in m], n)]


def _sums(
    v: Vectors, tile: Tile, rows: _Rows, counts: list[Value], span: list[Value]
) -> list[Value]:
    builder, (start, end), distances = v.builder, span, _distances(v, tile, rows)
    xs, ys = _lines(v, A, rows), _lines(v, B, rows)
    ones = [use.access == Access.ONES for use in tile.operands]
    # The terms with the real and the imaginary part of x are summed apart, which takes no shuffle.
    apart = v.work.kind == "c" and not any(ones) and tile.real is None
    slots = [[[v.variable() for _ in ys] for _ in range(1 + apart)] for _ in xs]
    # LLVM would make many loads first and spill the sums: where it is short of registers for
    # addresses, and where unrolled steps each pick their lanes from several vectors.
    picks = any(use.step for use in tile.operands)
    crowded = any(tile.ahead) and (picks if tile.depth else len(xs) + len(ys) > _MOST_LINES)
    signed = [dtype.kind == "i" for dtype in tile.fours]
    # If a's top bits were flipped, each sum has gained what a row of flipped zeros gives.
    gains = [v.variable() for _ in ys if len({*signed}) == 1 and not tile.units]
    if gains:
        signed[A] = not signed[A]

    def add_term(x: Value, y: Value, total: Value, flushing: bool) -> Value:
        if tile.fours:
            return dots.dot_of_bytes(v, signed, x, y, total)
        if tile.dots:
            return dots.dot(v, x, y, total, flushing)
        if any(ones):
            return v.add(y if ones[A] else x, total)
        return v.fused(x, y, total) if v.work.kind == "c" else v.multiply_add(x, y, total)

    def prefetch(step: Value, number: int = 0) -> None:
        """These come before a step's loads. Among them, they would make LLVM spill the sums."""
        for position, bases in ((B, ys), (A, xs)):
            use, distance = tile.operands[position], distances[position]
            # The later terms of a stream lie between the first one's lanes.
            if distance is None or (0 < number < use.step and tile.ahead[position] == Ahead.STREAM):
                continue
            pace = tile.rows if tile.ahead[position] == Ahead.ROWS else 1
            offset = v.at(builder.mul(v.word(step, _OFFSETS + position), WORD(pace)), distance)
            for base in bases[:1] if use.access == Access.BROADCAST else bases:
                for skip in range(0, v.lanes * use.dtype.itemsize * use.step or 1, LINE_BYTES):
                    v.prefetch(v.at(v.at(base, offset), skip))

    def visit(step: Value, flushing: bool) -> None:
        if not (tile.ragged and tile.along == "k"):
            accumulate(step, counts, flushing)
            return
        count = v.word(step, _COUNT)
        if tile.depth:
            accumulate(step, [count] * len(ys))
            return
        # Most vectors of a long sum are full, and need no mask.
        with builder.if_else(builder.icmp_signed("==", count, WORD(v.lanes))) as (full, partly):
            with full:
                accumulate(step, counts)
            with partly:
                accumulate(step, [count] * len(ys))

    def accumulate(step: Value, counted: list[Value], flushing: bool = False) -> None:
        offsets = [v.word(step, _OFFSETS + position) for position in (A, B)]

        def read(position: int, base: Value, count: Value) -> Value:
            use, address = tile.operands[position], v.at(base, offsets[position])
            # Spare lanes of a sum must be zero in both factors, as zero times infinity is NaN.
            # Other spare lanes may hold anything that can be read.
            masked = tile.along == "k" or use.access in (Access.ADJACENT, Access.STEPPED)
            stride = v.word(v.header, _STRIDES + position)
            value = v.read(use, address, count if masked else None, stride)
            # A real number multiplies both parts of a complex one.
            return v.parts(value)[0] if position == tile.real and not any(ones) else value

        columns = [read(B, base, count) for base, count in zip(ys, counted, strict=True)]
        for column, slot in zip(columns, gains, strict=False):
            zeros = v.constant(dots.TOP_BITS)
            builder.store(add_term(zeros, column, builder.load(slot), flushing), slot)
        for base, row in zip(xs, slots, strict=True):
            if apart and tile.operands[A].access == Access.BROADCAST and tile.along != "k":
                parts = v.broadcast_parts(tile.operands[A], v.at(base, offsets[A]))
            else:
                factor = read(A, base, counted[0])
                parts = v.parts(factor) if apart else [factor]
            for x, totals in zip(parts, row, strict=True):
                for column, slot in zip(columns, totals, strict=True):
                    total = add_term(x, column, builder.load(slot), flushing)
                    builder.store(v.settled(total) if crowded else total, slot)

    def walk(flushing: bool) -> None:
        steps = [v.at(start, i * _row_bytes(tile)) for i in range(tile.depth)]
        for number, step in enumerate(steps):
            prefetch(step, number)
        for step in steps:
            visit(step, flushing)
        if not tile.depth:
            with v.loop(start, end, _row_bytes(tile)) as step:
                prefetch(step)
                visit(step, flushing)

    if tile.dots and not (tile.units or v.work.is_exact) and has_feature("avx512bf16"):
        with builder.if_else(_has_no_tiny(v), likely=True) as branches:
            for branch, flushing in zip(branches, (True, False), strict=True):
                with branch:
                    walk(flushing)
    else:
        walk(False)
    sums = [[*map(builder.load, parts)] for row in slots for parts in zip(*row, strict=True)]
    if gains:
        return [builder.sub(x, builder.load(gain)) for (x,), gain in zip(sums, cycle(gains))]
    return [v.add(x[0], v.turned(x[1])) if apart else x[0] for x in sums]


def _carry(
    v: Vectors, carry: Carry, sums: list[Value], cursor: Value, last: ExitStack
) -> list[Value]:
    """Add the sums of earlier blocks of k. What follows, until ``last`` closes, ends the sum."""
    builder, size, start = v.builder, v.lanes * v.work.itemsize, v.builder.load(cursor)
    # A compensated sum is followed by its error.
    kept = [*sums, *[v.zero] * (len(sums) * (carry == Carry.COMPENSATED))]
    builder.store(v.at(start, len(kept) * size), cursor)
    places, slots = [v.at(start, i * size) for i in range(len(kept))], [v.variable() for _ in kept]
    for value, slot in zip(kept, slots, strict=True):
        builder.store(value, slot)
    with builder.if_then(builder.icmp_signed("==", v.word(v.frame, Frame.FIRST), WORD(0))):
        for i, value in enumerate(sums):
            earlier = [v.load(place, v.work) for place in places[i :: len(sums)]]
            for new, slot in zip(_added(v, value, *earlier), slots[i :: len(sums)], strict=True):
                builder.store(new, slot)
    kept = [builder.load(slot) for slot in slots]
    more = builder.icmp_signed("==", v.word(v.frame, Frame.LAST), WORD(0))
    then, otherwise = last.enter_context(builder.if_else(more))
    with then:
        for value, place in zip(kept, places, strict=True):
            v.store(value, place, v.work)
    last.enter_context(otherwise)
    return kept[: len(sums)]


def _added(v: Vectors, value: Value, total: Value, error: Value = None) -> list[Value]:
    """The new total, and with Kahan's ``error`` the new one of those too."""
    if error is None:
        return [v.add(value, total)]
    builder, value = v.builder, v.add(value, error)
    new = v.add(total, value)
    error = builder.fsub(value, builder.fsub(new, total))
    # The error of an infinite total would turn it into NaN.
    finite = builder.fcmp_ordered("==", builder.fsub(error, error), v.zero)
    return [new, builder.select(finite, error, v.zero)]


def _write(v: Vectors, tile: Tile, sums: list[Value], rows: _Rows, counts: list[Value]) -> None:
    if tile.along == "k":
        # Each result is one lane of the totals.
        sums = [v.shuffle(x, x, [lane]) for x in sums for lane in range(v.lanes)][: len(counts)]
        v = Vectors(v.function, tile.work, 1)

    def read(use: Use, position: int, shift: Value = 0) -> list[Value]:
        stride, places = v.word(v.header, _STRIDES + position), _places(v, position, rows)
        wanted = [None] * len(counts) if use.access == Access.BROADCAST else counts
        pairs = zip(places, wanted, strict=True)
        return [v.read(use, v.at(place, shift), count, stride) for place, count in pairs]

    scales, bias, activation = tile.epilogue
    if tile.scaled:
        alpha = v.scalar(0)
        sums = [v.multiply(alpha, value) for value in sums]
    for position, use in enumerate(scales, EPILOGUE):
        sums = list(map(v.multiply, sums, read(use, position)))
    if tile.adds:
        # All of c is read before anything is stored, because padding repeats elements.
        beta, c = v.scalar(1), read(tile.out, OUT, v.word(v.word(v.frame, Frame.JOB), Job.C_SHIFT))
        sums = [v.multiply_add(beta, x, value) for x, value in zip(c, sums, strict=True)]
    if bias is not None:
        sums = list(map(v.add, sums, read(bias, EPILOGUE + len(scales))))
    sums, stride = activated(v, sums, activation), v.word(v.header, _STRIDES + OUT)
    places = _places(v, OUT, rows)
    if tile.out.access == Access.STEPPED:
        for i in range(tile.columns):
            v.interleave(sums[i :: tile.columns], places[i], tile.out.dtype, counts[i])
        return
    for value, place, count in zip(sums, places, counts, strict=True):
        v.write(tile.out, value, place, count, stride)
