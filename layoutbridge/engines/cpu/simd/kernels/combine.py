"""An elementwise pass over one block, which may permute and cast, a vector or a square at a time.

The offsets of a step are the sum of a row of an outer table and one of an inner table. A row has
the lanes and the rows that are left, then the byte offsets into the target and each source. One
more row follows the end of the outer table, for prefetching. A header holds the start and end of
both tables, then each tensor's strides along the lanes and along a square's rows, and last any
distance between twins.
"""

from __future__ import annotations

from functools import partial, reduce

from layoutbridge.engines.cpu.simd.kernels.activations import activated
from layoutbridge.engines.cpu.simd.kernels.dots import Twinner
from layoutbridge.engines.cpu.simd.kernels.vectors import Vectors
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Function, Value
from layoutbridge.engines.cpu.simd.records import SOURCES
from layoutbridge.engines.cpu.simd.steps import Access, Combiner, Use
from layoutbridge.planning.product import OUT

_COUNTS = 2
_SPANS = 4


def emit(f: Function, spec: Combiner) -> None:
    v, builder = Vectors(f, spec.work, spec.lanes), f.builder
    positions = OUT, *SOURCES[: len(spec.sources)]
    width, full = _COUNTS + len(positions), WORD(spec.lanes)
    outer_start, outer_end, inner_start, inner_end = (v.word(v.header, i) for i in range(_SPANS))
    (_, target_stride), *strides = (
        (v.word(v.header, _SPANS + 2 * i), v.word(v.header, _SPANS + 2 * i + 1))
        for i in range(len(positions))
    )
    scales = [v.scalar(i) if scaled else None for i, scaled in enumerate(spec.scaled)]
    squares = any(use.access == Access.TRANSPOSED for use in spec.sources)
    twinner, shifts = Twinner(v, spec.twins) if spec.twins else None, [0]
    if spec.twins and spec.sources[0].dtype.itemsize == spec.twins.itemsize:
        shifts.append(v.word(v.header, _SPANS + 2 * len(positions)))
    with v.loop(outer_start, outer_end, 8 * width) as outer:
        starts = [v.word(outer, i) for i in range(width)]
        # The next outer row's sources are asked for while this one's are read.
        _, *aheads = (
            builder.sub(v.word(outer, width + i), starts[i]) for i in range(_COUNTS, width)
        )
        for i, position in enumerate(positions, _COUNTS):
            starts[i] = v.at(v.start(position), starts[i])
        with v.loop(inner_start, inner_end, 8 * width) as inner:
            lanes, rows, there, *heres = (v.at(x, v.word(inner, i)) for i, x in enumerate(starts))
            lanes, rows = (
                builder.select(builder.icmp_signed("<", x, full), x, full) for x in (lanes, rows)
            )
            read = partial(_read, v, twinner, shifts, lanes, rows if squares else None)
            terms = list(map(read, spec.sources, heres, strides, aheads))
            values = [_joined(v, spec.op, row, scales) for row in zip(*terms, strict=True)]
            values = activated(v, values, spec.activation)
            places = v.rows(there, target_stride, rows) if squares else [there]
            # Spare rows land on the last row that is wanted, before that is stored.
            for value, place in reversed(list(zip(values, places, strict=True))):
                v.write(spec.target, value, place, lanes, None)
    if twinner:
        twinner.report()


def _read(
    v: Vectors,
    twinner: Twinner | None,
    shifts: list[Value],
    lanes: Value,
    rows: Value,
    use: Use,
    here: Value,
    strides: tuple[Value, Value],
    ahead: Value,
) -> list[Value]:
    """A source's vector, or with ``rows`` those of its square."""
    lane_stride, row_stride = strides
    turned = use.access == Access.TRANSPOSED
    if turned:
        places = v.places(use, here, lane_stride, lanes)
    else:
        places = [here] if rows is None else list(v.rows(here, row_stride, rows))
    values = []
    for place in places:
        starts = [v.at(place, shift) for shift in shifts]
        for start in starts * (use.access not in (Access.BROADCAST, Access.STRIDED)):
            v.prefetch(v.at(start, ahead))
        parts = [v.read(use, start, rows if turned else lanes, lane_stride) for start in starts]
        values.append(twinner.join(parts) if twinner else parts[0])
    return v.transposed(values) if turned else values


def _joined(v: Vectors, op: str, terms: tuple[Value, ...], scales: list[Value]) -> Value:
    join = {"add": v.add, "multiply": v.multiply}.get(op)
    scaled = [x if s is None else v.multiply(x, s) for x, s in zip(terms, scales, strict=True)]
    return reduce(join or partial(v.extreme, {"max": ">", "min": "<"}[op]), scaled)
