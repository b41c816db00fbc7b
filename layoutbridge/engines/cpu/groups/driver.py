"""Native code that takes a table of pairs through the tile and combine kernels, block by block.

Those kernels learn extents and strides from tables of offsets. An ordinary product's tables are
made once. Here they are filled for each block, which costs m + n + k beside its m * n * k.

A pair is cut into units: whole tiles along the rows of a panel of columns, or along the columns of
a flat pair. A task takes the units that start within its share of the total cost.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from layoutbridge.engines.cpu.groups import records
from layoutbridge.engines.cpu.groups.records import Listing, Lying, Trait, Way
from layoutbridge.engines.cpu.machine import LINE_BYTES
from layoutbridge.engines.cpu.simd.kernels.words import Function, Word
from layoutbridge.engines.cpu.simd.records import Frame, Job
from layoutbridge.engines.cpu.simd.steps import UNIT_SIDE
from layoutbridge.planning.groups import Pair
from layoutbridge.planning.product import OUT, A, B

_Number = Word | int
_ROW_WORDS = 4
_HEADER = 512
_BATCH_TABLE = _HEADER + 256
# A pair with no more rows than this is cut along its columns, so that no two tasks read one b.
_FLAT_ROWS = 96
# Fetching an element of b costs as much as so many rows, and writing a result as so many terms.
_FETCH_ROWS, _STORE_TERMS = 12, 12
_PAIR_COST = 8192


def emit(module: Any) -> None:
    for function in (_survey, _copy, _block, _run):
        function(module)


def _ceil(x: Word, y: _Number) -> Word:
    return (x + y - 1) // y


def _at_least(x: Word, least: _Number) -> Word:
    return (x < least).choose(least, x)


def _even(extent: Word, most: Word, multiple: Word) -> Word:
    """The size of nearly equal blocks, of which there are as few as can be."""
    blocks = _ceil(extent, _at_least(most // multiple, 1) * multiple)
    return _ceil(_ceil(extent, blocks), multiple) * multiple


class _Column:
    """One pair's fields."""

    def __init__(self, listing: Word, number: Word) -> None:
        self._start, self._step = listing[Listing.TABLE].at(number), listing[Listing.PAIRS]

    def __getitem__(self, field: int) -> Word:
        return self._start[self._step * field]

    def __setitem__(self, field: int, value: _Number) -> None:
        self._start[self._step * field] = value


class _Cutting(NamedTuple):
    """``strips`` of ``across`` units, each of which takes ``side`` rows or else flat columns."""

    flat: Word
    strips: Word
    across: Word
    side: Word
    panel: Word
    depth: Word


def _cutting(f: Function, pair: _Column, share: Word) -> _Cutting:
    """``share`` is the cost of a task. Each packs its own b, so its part should not be wide."""
    m, n, k, way = pair[Pair.M], pair[Pair.N], pair[Pair.K], pair[Pair.WAY]
    width = way[Way.COLUMNS] * way[Way.N_LANES]
    depth = _even(k, way[Way.DEPTH], way[Way.K_LANES] * way[Way.TWINS])
    flat = (m < _FLAT_ROWS + 1) & (m < n)
    widest = f.variable((way[Way.AREA] // depth).at_most(way[Way.WIDTH]))
    with f.when(pair[Pair.COST] * 2 > share), f.forever() as leave:
        leave(flat | (widest * widest * k < share))
        widest.set(widest >> 1)
    panel, side = _even(n, widest + 0, width), flat.choose(width, way[Way.ROWS])
    across = _ceil(flat.choose(n, m), side)
    return _Cutting(flat, flat.choose(1, _ceil(n, panel)), across, side, panel, depth)


def _survey(module: Any) -> None:
    """``survey(listing)`` gives each pair its way and its cost, and gives 0.

    Or it stops at a pair whose way is missing, and gives one more than the number of that.
    """
    f = Function(module, "survey", 1)
    (listing,), total = f.arguments, f.variable(0)
    with f.range(0, listing[Listing.PAIRS]) as number:
        pair = _Column(listing, number)
        pair[Pair.START], pair[Pair.COST] = total, 0
        with f.when(pair[Pair.K].equals(0)):
            pair[Pair.K], pair[Pair.B] = 1, listing.at(Listing.ZEROS)
            pair[Pair.A] = listing.at(Listing.ZEROS)
            for field in (Pair.A_M, Pair.A_K, Pair.B_K, Pair.B_N):
                pair[field] = 0
        m, n, k = pair[Pair.M], pair[Pair.N], pair[Pair.K]
        with f.when(m.differs(0) & n.differs(0)):
            traits = _traits(listing, pair)
            way = pair[Pair.WAY] = listing[Listing.WAYS][traits]
            with f.when(way.equals(0)):
                f.give(traits + 1)
            cost = (m + _FETCH_ROWS) * _at_least(n, way[Way.N_LANES]) * (k + _STORE_TERMS)
            pair[Pair.COST] = cost + _PAIR_COST
            total.set(total + pair[Pair.COST])
    listing[Listing.COST] = total
    f.give()


def _traits(listing: Word, pair: _Column) -> Word:
    m, n, k = pair[Pair.M], pair[Pair.N], pair[Pair.K]
    a_size, b_size, out_size = (listing[Listing.ITEMSIZES + i] for i in (A, B, OUT))

    def lying(along_rows: Word, along_columns: Word) -> Word:
        otherwise = along_columns.choose(Lying.ALONG_COLUMNS, Lying.APART)
        return along_rows.choose(Lying.ALONG_ROWS, otherwise)

    in_order = pair[Pair.NUMBERS].equals(0)
    a = lying(pair[Pair.A_K].equals(a_size) | k.equals(1), pair[Pair.A_M].equals(a_size) & in_order)
    down = pair[Pair.B_K].equals(b_size)
    across = n.equals(1).choose(down.choose(0, b_size), pair[Pair.B_N]).equals(b_size)
    b = lying(across | pair[Pair.B].equals(listing.at(Listing.ZEROS)), down)
    strided = pair[Pair.OUT_N].differs(out_size) & (n > 1)
    height = sum([(m > rows).choose(1, 0) for rows in records.HEIGHTS], start=m * 0) + 1
    height = (n * k * b_size > records.SMALL_BYTES).choose(height, 0)
    far = (pair[Pair.A_K] > records.FAR_BYTES - 1) & (m * k * a_size > records.SMALL_BYTES)
    return (
        a << Trait.A_LYING
        | b << Trait.B_LYING
        | strided.choose(1 << Trait.OUT_IS_STRIDED, 0)
        | height << Trait.HEIGHT
        | far.choose(1 << Trait.A_IS_FAR, 0)
        | k.equals(1).choose(1 << Trait.ONE_TERM, 0)
    )


def _fill(
    f: Function, table: Word, rows: Word, row: Callable[[Word], Sequence[_Number]]
) -> tuple[Word, Word]:
    """Write a table, and give its start and its end."""
    with f.range(0, rows) as i:
        for column, value in enumerate(row(i)):
            table[i * _ROW_WORDS + column] = value
    return table, table.at(rows * _ROW_WORDS)


def _table(frame: Word, number: int) -> Word:
    return frame + (records.TABLES_START + number * records.TABLE_BYTES)


def _launch(kernel: Word, frame: Word, header: Sequence[_Number], starts: dict[int, Word]) -> None:
    for i, word in enumerate(header):
        (frame + _HEADER)[i] = word
    for position, address in starts.items():
        frame[Frame.ADDRESSES + position] = address
    kernel(frame + _HEADER, frame)


def _numbered(f: Function, numbers: Word, i: Word) -> Word:
    """The ``i``-th of some row numbers, or ``i`` itself if there is no such list."""
    number = f.variable(i)
    with f.when(numbers.differs(0)):
        number.set(numbers[i])
    return number + 0


def _copy(module: Any) -> None:
    """Copy ``lines`` of ``length`` elements. The target's strides are between vectors and lines.

    Twins lie ``twin`` bytes apart, and are masked with ``kept``.
    """
    f = Function(module, "copy", 13)
    frame, copier, source, target, length, lines, along, between, *rest = f.arguments
    vector_step, line_step, numbers, twin, kept = rest
    lanes, squares = copier[1], copier[2].differs(0)
    # The source is read in its own order, which in squares runs across the lines.
    group = squares.choose(lanes, 1)

    def vectors(i: Word) -> list[_Number]:
        return [length - i * lanes, 0, i * vector_step, i * lanes * along]

    def groups(i: Word) -> list[_Number]:
        first = i * group
        return [0, lines - first, first * line_step, _numbered(f, numbers, first) * between]

    tables = (
        _fill(f, _table(frame, 3), _ceil(length, lanes), vectors),
        _fill(f, _table(frame, 4), _ceil(lines, group), groups),
    )
    outer, inner = (
        [squares.choose(x, y) for x, y in zip(*order, strict=True)]
        for order in (tables, tables[::-1])
    )
    header: list[_Number] = [*outer, *inner, 0, line_step, along, between, twin, kept, 0]
    _launch(copier[0], frame, header, {A: source, OUT: target})
    f.give()


def _spaced(nbytes: Word) -> Word:
    """Streams a multiple of 1 KiB apart would compete for a few cache sets."""
    return nbytes + (nbytes & 1023).equals(0).choose(LINE_BYTES, 0)


def _block(module: Any) -> None:
    """Multiply some rows by some columns of a pair. ``holds_b`` says that those are packed."""
    f = Function(module, "block", 9)
    listing, frame, number, top, m, left, n, depth, holds_b = f.arguments
    pair, copy = _Column(listing, number), f.address_of("copy")
    way, terms, lane_bytes = pair[Pair.WAY], pair[Pair.K], pair[Pair.WAY][Way.LANE_BYTES]
    a_m, a_k, b_k, b_n, out_m, out_n = (pair[field] for field in range(Pair.A_M, Pair.MIRROR))
    rows, columns, n_lanes, k_lanes = (way[field] for field in range(Way.ROWS, Way.LANE_BYTES))
    pack_a, pack_b, mirror = (way.at(Way.COPIERS + i * records.COPIER_WORDS) for i in range(3))
    packs_a, packs_b = pack_a[0].differs(0), pack_b[0].differs(0)
    a_room = frame + records.ROOMS_START
    b_room = a_room + listing[Listing.ROOM_BYTES]
    frame[Frame.PARTIAL] = b_room + listing[Listing.ROOM_BYTES]
    gathers = pair[Pair.NUMBERS].differs(0)
    numbers, first = gathers.choose(pair[Pair.NUMBERS].at(top), 0), gathers.choose(0, top)
    a, b = pair[Pair.A] + first * a_m, pair[Pair.B] + left * b_n
    out = pair[Pair.OUT] + first * out_m + left * out_n
    vector_bytes, vectors = n_lanes * lane_bytes, _ceil(n, n_lanes)
    twins = way[Way.TWINS]
    a_line = _spaced(_ceil(depth // twins, pack_a[1]) * pack_a[1] * lane_bytes)
    # The matrix units read whole runs of steps.
    b_line = _spaced(_ceil(depth // twins, UNIT_SIDE) * UNIT_SIDE * vector_bytes)
    b_step = packs_b.choose(b_line, b_n * n_lanes)
    steps = packs_a.choose(lane_bytes, a_k * k_lanes), packs_b.choose(vector_bytes, b_k * k_lanes)

    def row(i: Word) -> list[_Number]:
        line = _numbered(f, numbers, i := i.at_most(m - 1))
        return [0, packs_a.choose(i * a_line, line * a_m), 0, line * out_m]

    def column(i: Word) -> list[_Number]:
        i = i.at_most(vectors - 1)
        return [(n - i * n_lanes).at_most(n_lanes), 0, i * b_step, i * n_lanes * out_n]

    def pack_rows(source: Word, room: Word, count: _Number, kept: int) -> None:
        layout = count, m, a_k * twins, a_m, pack_a[1] * lane_bytes, a_line
        copy(frame, pack_a, source, room, *layout, numbers, a_k, kept)

    def pack_columns(source: Word, room: Word, count: _Number, kept: int) -> None:
        layout = n, count, b_n, b_k * twins, b_line, vector_bytes
        copy(frame, pack_b, source, room, *layout, 0, b_k, kept)

    spans = [
        *_fill(f, frame + _BATCH_TABLE, m * 0 + 1, lambda i: [0] * _ROW_WORDS),
        *_fill(f, _table(frame, 0), _ceil(m, rows) * rows, row),
        *_fill(f, _table(frame, 1), _ceil(vectors, columns) * columns, column),
    ]
    filled = f.variable(0)
    with f.range(0, terms, depth) as start:
        k, x, y = (terms - start).at_most(depth), a + start * a_k, b + start * b_k
        whole = k // twins
        for position, needed, pack, source, room, along, step in (
            (A, packs_a, pack_rows, x, a_room, a_k, lane_bytes),
            (
                B,
                packs_b & (holds_b.equals(0) | (terms > depth)),
                pack_columns,
                y,
                b_room,
                b_k,
                vector_bytes,
            ),
        ):
            with f.when(needed):
                frame[Frame.TINY + position] = 0
                with f.when(whole > 0):
                    pack(source, room, whole, -1)
                    frame[Frame.TINY + position] = frame[Frame.FOUND_TINY]
                with f.when(whole * twins < k):
                    # An odd term is read with the one before it, which is masked.
                    pack(source + along * (k - 2), room + whole * step, 1, -1 << 16)
                    frame[Frame.TINY + position] |= frame[Frame.FOUND_TINY]
        table, count = _table(frame, 2), _ceil(k, k_lanes * twins)
        with f.when(filled.differs(k)):
            filled.set(k)
            _fill(
                f, table, count,
                lambda i: [(k - i * k_lanes).at_most(k_lanes), i * steps[A], i * steps[B], 0],
            )  # fmt: skip
        frame[Frame.FIRST] = start.equals(0).choose(1, 0)
        frame[Frame.LAST] = (start + k).equals(terms).choose(1, 0)
        header: list[_Number] = [*spans, table, table.at(count * _ROW_WORDS), 0, 0, out_n]
        starts = {A: packs_a.choose(a_room, x), B: packs_b.choose(b_room, y), OUT: out}
        _launch(way[Way.KERNEL], frame, header, starts)
    # A block on the diagonal is symmetric as it is: both halves add the same terms in one order.
    with f.when(pair[Pair.MIRROR].differs(0) & pair[Pair.MIRROR].differs(pair[Pair.OUT])):
        image = pair[Pair.MIRROR] + left * out_m + top * out_n
        copy(frame, mirror, out, image, m, n, out_m, out_n, mirror[1] * out_n, out_m, 0, 0, 0)
    f.give()


def _run(module: Any) -> None:
    f = Function(module, "run", 5)
    job, frame, first_task, end_task, _ = f.arguments
    listing = job[Job.GRID]
    frame[Frame.JOB] = job
    share = _ceil(listing[Listing.COST], listing[Listing.TASKS])
    low, high = first_task * share, end_task * share
    # The last pair that starts no later than these tasks.
    first, end = f.variable(0), f.variable(listing[Listing.PAIRS])
    with f.forever() as leave:
        leave(end - first < 2)
        middle = (first + end) >> 1
        later = _Column(listing, middle)[Pair.START] > low
        first.set(later.choose(first, middle))
        end.set(later.choose(middle, end))
    with f.range(first, listing[Listing.PAIRS]) as number:
        pair = _Column(listing, number)
        with f.when(pair[Pair.START] >= high):
            f.give()
        with f.when(pair[Pair.START] + pair[Pair.COST] > low), f.when(pair[Pair.COST].differs(0)):
            _units(f, listing, frame, number, share, (low, high))
    f.give()


def _units(
    f: Function, listing: Word, frame: Word, number: Word, share: Word, span: tuple[Word, Word]
) -> None:
    """Multiply the units of a pair that start within a span of the total cost."""
    pair = _Column(listing, number)
    m, n, way = pair[Pair.M], pair[Pair.N], pair[Pair.WAY]
    flat, strips, across, side, panel, depth = _cutting(f, pair, share)
    each = pair[Pair.COST] // (strips * across)
    first, end = (_ceil(_at_least(x - pair[Pair.START], 0), each) for x in span)
    with f.range(first // across, _ceil(end, across).at_most(strips)) as strip:
        near = _at_least(first - strip * across, 0) * side
        far = (end - strip * across).at_most(across) * side
        top, bottom = flat.choose(0, near), flat.choose(m, far.at_most(m))
        left, right = flat.choose(near, strip * panel), flat.choose(far, (strip + 1) * panel)
        right = right.at_most(n)
        height = _even(_at_least(bottom - top, 1), way[Way.HEIGHT], way[Way.ROWS])
        with f.range(left, right, panel) as j, f.range(top, bottom, height) as i:
            rows, columns = (bottom - i).at_most(height), (right - j).at_most(panel)
            f.address_of("block")(listing, frame, number, i, rows, j, columns, depth, i - top)
