"""How threads reach a buffer: in whole vectors or not, and at what cost."""

from __future__ import annotations

from collections import Counter
from math import gcd

from layoutbridge.core.layout import GPU_LINE_BYTES, PLAN_ALIGNMENT, alignment_of
from layoutbridge.engines.gpu import costs
from layoutbridge.planning.loops import Axes, Buffer, ordered_for, volume
from layoutbridge.planning.product import Product

WARP = 32
# A write to part of a sector takes several times as long as one to all of it.
SECTOR_BYTES = 32


def _adjacent(along: Axes, position: int) -> Axes:
    """The last of these axes, as far as a buffer's elements follow one another along them."""
    run, start = 1, len(along)
    while start and along[start - 1].strides[position] == run:
        start -= 1
        run *= along[start].extent
    return along[start:]


def contiguous_run(along: Axes, position: int) -> int:
    return volume(_adjacent(along, position))


def vector_width(
    buffer: Buffer,
    position: int,
    axes: Axes,
    along: Axes,
    side: int = 16,
    overrun: bool = False,
    least: int = 4,
) -> int:
    """How many elements of a buffer one instruction may move, in a tile's run of ``side``.

    With ``overrun``, it is harmless to touch the spare end of a padded buffer's rows. Each width is
    a new kernel, so a vector has 16 bytes, or else 8 for 4-byte types and ``least`` for others.
    """
    if buffer.dtype.kind == "c":
        return 1
    run = volume(adjacent := _adjacent(along, position))
    spare = overrun and buffer.padded and len(adjacent) == len(along) and run > 1
    others = [axis.strides[position] for axis in Counter(axes) - Counter(adjacent)]
    common, size = gcd(0 if spare else run, *others), buffer.dtype.itemsize
    for nbytes in (PLAN_ALIGNMENT, 8 if size == 4 else least):
        if size < nbytes <= buffer.alignment and common * size % nbytes == 0:
            return min(nbytes // size, side)
    return 1


def warp_cost(along: Axes, position: int, buffer: Buffer) -> float:
    """What a warp's access along these axes costs, in units of one that touches few lines."""
    lanes, run, pieces = 1, float(buffer.dtype.itemsize), 1.0
    for extent, strides in reversed(along):
        taken, step = min(extent, 32 / lanes), abs(strides[position]) * buffer.unit
        if step > max(run, 128):
            pieces *= taken
        else:
            run += step * (taken - 1)
        lanes *= extent
        if lanes >= 32:
            break
    return max(pieces * max(run / 128, 1) / 4, 1)


def spread(product: Product, position: int, along: Axes) -> float:
    """How many elements are fetched for each one wanted, by loads that run along these axes."""
    buffer = product.factors[position]
    step = abs(along[-1].strides[position]) * buffer.unit if along else 0
    run = buffer.dtype.itemsize
    if step == run:
        # A short run may go on along another side of the tile.
        for axis in reversed(ordered_for((*product.free(position), *product.k), position)):
            if (step := abs(axis.strides[position]) * buffer.unit) != run:
                break
            step = run = run * axis.extent
    return max(min(step, costs.FETCHED_BYTES) / run, 1)


def straddled_lines(buffer: Buffer, position: int, axes: Axes) -> float:
    """The share of a buffer's rows that do not start on a line of the cache."""
    steps = [x.strides[position] * buffer.unit for x in axes if x.strides[position] != 1]
    return 1 - alignment_of(*steps, limit=GPU_LINE_BYTES) / GPU_LINE_BYTES


def scatter(buffer: Buffer, position: int, along: Axes) -> float:
    """The same for loads that jump after a short run, though the tile wants what they pass."""
    if len(along) < 2 or along[-1].strides[position] != 1:
        return 1
    short = contiguous_run(along, position) * buffer.unit < SECTOR_BYTES
    return costs.SCATTERED_LOADS if short else 1
