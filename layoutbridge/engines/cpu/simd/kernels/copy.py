"""The copy of one block, which may permute and cast, a vector or a square of vectors at a time.

The offsets of a step are the sum of a row of an outer table and one of an inner table. A row has
the byte offsets into the source and the target, and the lanes and the rows that are left. One
more row follows the end of the outer table, for prefetching.
"""

from __future__ import annotations

from typing import Any

from layoutbridge.engines.cpu.simd.kernels.frame import ENTRY
from layoutbridge.engines.cpu.simd.kernels.vectors import WORD, Value, Vectors
from layoutbridge.engines.cpu.steps import Access, Mover


def emit(
    builder: Any, mover: Mover, header: Value, source: Value, _: Value, target: Value, frame: Value
) -> None:
    v = Vectors(builder, mover.work, mover.lanes)
    (source_type, reading), (target_type, writing) = mover.source, mover.target
    # The strides are those of the lanes in the source, and of a square's rows in the target.
    *spans, lane_stride, row_stride = (v.word(header, i) for i in range(6))
    with v.loop(spans[0], spans[1], 8 * ENTRY) as outer:
        starts = [v.word(outer, i) for i in range(ENTRY)]
        # The next outer row's source is asked for while this one's is copied.
        ahead = builder.sub(v.word(outer, ENTRY), starts[0])
        starts[:2] = v.at(source, starts[0]), v.at(target, starts[1])
        with v.loop(spans[2], spans[3], 8 * ENTRY) as inner:
            here, there, *left = (v.at(x, v.word(inner, i)) for i, x in enumerate(starts))
            full = WORD(mover.lanes)
            lanes, rows = (builder.select(builder.icmp_signed("<", x, full), x, full) for x in left)
            stored = None if writing == Access.PADDED else lanes
            if reading == Access.TRANSPOSED:
                sources = list(v.rows(here, lane_stride, lanes))
                for x in sources:
                    v.prefetch(v.at(x, ahead))
                square = [v.load(x, source_type, rows) for x in sources]
                # Spare rows land on the last row that is wanted, before that is stored.
                places = v.rows(there, row_stride, rows)
                for value, place in reversed(list(zip(v.transposed(square), places, strict=True))):
                    v.store(value, place, target_type, stored)
            elif reading == Access.STRIDED:
                v.store(v.gather(here, source_type, lane_stride, lanes), there, target_type, stored)
            else:
                v.prefetch(v.at(here, ahead))
                v.store(v.load(here, source_type, lanes), there, target_type, stored)
