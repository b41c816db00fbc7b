"""Passes in which a tensor's lanes lie a few elements apart, as the channels of an image do.

The kernel takes all of the short axis at once, as rows. It reads and writes whole vectors, and
shuffles them in registers. At an edge it steps back, so some elements are written twice.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from layoutbridge.core.integers import power_of_two
from layoutbridge.engines.cpu.blocks import Cut
from layoutbridge.engines.cpu.simd.steps import Access, Combiner, Pack, Use
from layoutbridge.planning.loops import Buffer
from layoutbridge.planning.product import OUT

# The shuffles grow as the square of the elements from one lane to the next.
_WIDEST = 12
_FEWEST_LANES = 4


def woven(
    cuts: Sequence[Cut], sources: dict[int, Buffer], kernel: Combiner, most_lanes: int
) -> Pack | None:
    """``kernel`` with its lanes and rows along other cuts, if any suit it."""
    for lane, across in _ways(cuts, [*sources]):
        lanes = min(most_lanes, power_of_two(cuts[lane].extent + 1) // 2)
        rows = Cut("m", 1, (0,) * len(cuts[lane].strides)) if across is None else cuts[across]
        uses = [_use(x, cuts[lane].strides[i], rows.strides[i]) for i, x in sources.items()]
        known = [use for use in uses if use]
        target = kernel.target
        if lane < len(cuts) - 1:
            target = target._replace(access=Access.WOVEN)
        shuffles = any(use.access == Access.WOVEN for use in (*known, target))
        if shuffles and len(known) == len(uses) and lanes >= min(_FEWEST_LANES, most_lanes):
            kernel = kernel._replace(sources=tuple(known), target=target, lanes=lanes)
            return Pack(kernel._replace(rows=rows.extent), lane, across)
    return None


def _ways(cuts: Sequence[Cut], positions: list[int]) -> Iterator[tuple[int, int | None]]:
    """The cuts of the lanes and of the rows. The last cut is adjacent in the target."""
    *others, last = cuts
    is_dense = others and others[-1].strides[OUT] == last.extent * last.strides[OUT]
    if is_dense and 1 < last.extent <= _WIDEST:
        yield len(others) - 1, len(others)
    for i, cut in enumerate(others):
        within = any(0 < abs(cut.strides[x]) < abs(last.strides[x]) for x in positions)
        if within and cut.extent <= _WIDEST:
            yield len(others), i
    yield len(others), None


def _use(buffer: Buffer, lane_stride: int, row_stride: int) -> Use | None:
    dtype, size = buffer.dtype, buffer.dtype.itemsize
    if lane_stride in (0, size):
        return Use(dtype, Access.ADJACENT if lane_stride else Access.BROADCAST, buffer.conjugated)
    step, row_step = lane_stride // size, row_stride // size
    if lane_stride % size or row_stride % size or not abs(row_step) < abs(step) <= _WIDEST:
        return None
    return Use(dtype, Access.WOVEN, buffer.conjugated, step, row_step=row_step)
