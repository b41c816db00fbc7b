"""An elementwise pass over one block, which may permute and cast, a vector or a square at a time.

The offsets of a step are the sum of a row of an outer table and one of an inner table. A row has
the lanes and the rows that are left, then the byte offsets into the target and each source. One
more row follows the end of the outer table, for prefetching. A header holds the start and end of
both tables, then each tensor's strides along the lanes and along a square's rows. For twins,
their distance follows, then the bits of a lane to keep, and a further header to run or else 0.
"""

from __future__ import annotations

from collections.abc import Callable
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
_TWINS = _SPANS + 4


def emit(f: Function, spec: Combiner) -> None:
    v = Vectors(f, spec.work, spec.lanes)
    if spec.twins is None:
        _pass(v, spec, v.header, v.read)
        return
    twinner, header = Twinner(v, spec.twins, spec.terms, spec.flips), f.variable(f.arguments[0])
    with f.forever() as leave:
        distance, kept, further = (header[_TWINS + i] for i in range(3))
        _pass(v, spec, header.value, partial(twinner.read, distance.value, kept.value))
        header.set(further)
        leave(further.equals(0))
    twinner.report()


def _pass(v: Vectors, spec: Combiner, header: Value, load: Callable[..., Value]) -> None:
    builder, positions = v.builder, (OUT, *SOURCES[: len(spec.sources)])
    width, full = _COUNTS + len(positions), WORD(spec.lanes)
    outer_start, outer_end, inner_start, inner_end = (v.word(header, i) for i in range(_SPANS))
    (_, target_stride), *strides = (
        (v.word(header, _SPANS + 2 * i), v.word(header, _SPANS + 2 * i + 1))
        for i in range(len(positions))
    )
    scales = [v.scalar(i) if scaled else None for i, scaled in enumerate(spec.scaled)]
    squares = any(use.access == Access.TRANSPOSED for use in spec.sources)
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
            if spec.rows:
                _weave(
                    v, spec, builder.sub(lanes, full), there, target_stride, heres, strides, scales
                )
                return

            def move(lanes: Value, rows: Value) -> None:
                read = partial(_read, v, load, squares, lanes, rows)
                terms = list(map(read, spec.sources, heres, strides, aheads))
                values = [_joined(v, spec.op, row, scales) for row in zip(*terms, strict=True)]
                values = activated(v, values, spec.activation)
                places = v.rows(there, target_stride, rows) if squares else [there]
                # Spare rows land on the last row that is wanted, before that is stored.
                for value, place in reversed(list(zip(values, places, strict=True))):
                    v.write(spec.target, value, place, lanes, None)

            if not squares or spec.activation or len(spec.sources) > 1:
                move(lanes, rows)
                return
            # Limiting each row's address takes longer than turning a square.
            whole = builder.icmp_signed("==", builder.add(lanes, rows), WORD(2 * spec.lanes))
            with builder.if_else(whole, likely=True) as (inside, at_edge):
                with inside:
                    move(None, None)
                with at_edge:
                    move(lanes, rows)


def _weave(
    v: Vectors,
    spec: Combiner,
    shift: Value,
    there: Value,
    target_stride: Value,
    heres: list[Value],
    strides: list[tuple[Value, Value]],
    scales: list[Value],
) -> None:
    """All the rows of some lanes. At an edge they ``shift`` back, so that no lane is spare."""

    def lines(address: Value, stride: Value) -> list[Value]:
        return [v.at(address, v.builder.mul(stride, WORD(i))) for i in range(spec.rows)]

    terms, target = [], spec.target
    for use, here, (lane_stride, row_stride) in zip(spec.sources, heres, strides, strict=True):
        here = v.at(here, v.builder.mul(shift, lane_stride))
        if use.access == Access.WOVEN:
            terms.append(v.unwoven(use, here, spec.rows))
        else:
            terms.append([v.read(use, place, None) for place in lines(here, row_stride)])
    values = [_joined(v, spec.op, row, scales) for row in zip(*terms, strict=True)]
    values = activated(v, values, spec.activation)
    step = spec.rows if target.access == Access.WOVEN else 1
    there = v.at(there, v.builder.mul(shift, WORD(step * target.dtype.itemsize)))
    if target.access == Access.WOVEN:
        values = [*map(v.conjugate, values)] if target.conjugated else values
        v.interleave(values, there, target.dtype, None)
        return
    for value, place in zip(values, lines(there, target_stride), strict=True):
        v.write(target, value, place, None, None)


def _read(
    v: Vectors,
    load: Callable[..., Value],
    squares: bool,
    lanes: Value,
    rows: Value,
    use: Use,
    here: Value,
    strides: tuple[Value, Value],
    ahead: Value,
) -> list[Value]:
    """A source's vector, or with ``squares`` those of its square."""
    lane_stride, row_stride = strides
    turned = use.access == Access.TRANSPOSED
    if turned:
        places = v.places(use, here, lane_stride, lanes)
    else:
        places = list(v.rows(here, row_stride, rows)) if squares else [here]
    if use.access not in (Access.BROADCAST, Access.STRIDED):
        for place in places:
            v.prefetch(v.at(place, ahead))
    values = [load(use, place, rows if turned else lanes, lane_stride) for place in places]
    return v.transposed(values) if turned else values


def _joined(v: Vectors, op: str, terms: tuple[Value, ...], scales: list[Value]) -> Value:
    join = {"add": v.add, "multiply": v.multiply}.get(op)
    scaled = [x if s is None else v.multiply(x, s) for x, s in zip(terms, scales, strict=True)]
    return reduce(join or partial(v.extreme, {"max": ">", "min": "<"}[op]), scaled)
