"""Kernels that turn sizes or an index into tables, and check them on the way.

No table can lead outside a tensor, whatever the sizes and the index hold. One more group than the
caller's comes last. It has the rows that are left over or that have a bad index.
"""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import program


@triton.jit
def _integers(at: tl.tensor, step: tl.tensor, i: tl.tensor, present: tl.tensor) -> tl.tensor:
    """The largest unsigned numbers turn negative, and so stay bad."""
    return tl.load(at + i.to(tl.int64) * step, present, 0).to(tl.int64)


@triton.jit
def running_totals(
    tensors: tl.tuple,
    step: tl.tensor,
    count: tl.tensor,
    total: tl.tensor,
    ROWS: tl.constexpr,
    INDEXED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write each group's first row and first tile, and the number of groups that are sound.

    From the first size that is negative or passes the ``total``, every group is empty.
    """
    sizes, starts, tiles, sound = tensors
    row, tile, faults = tl.zeros((), tl.int64), tl.zeros((), tl.int64), tl.zeros((), tl.int32)
    for first in range(0, count, BLOCK):
        groups = first + tl.arange(0, BLOCK)
        present = groups < count
        size = _integers(sizes, step, groups, present)
        wrong = (size < 0) | (size > total)
        size = tl.where(wrong, 0, size)
        ends = row + tl.cumsum(size, 0)
        bad = present & (faults + tl.cumsum((wrong | (ends > total)).to(tl.int32), 0) > 0)
        size = tl.where(bad, 0, size)
        covering = (size + (ROWS - 1)) // ROWS
        rows_end = row + tl.sum(size, 0)
        tl.store(starts + groups, tl.where(bad, rows_end, ends - size), present)
        tl.store(tiles + groups, tile + tl.cumsum(covering, 0) - covering, present)
        row, tile = rows_end, tile + tl.sum(covering, 0)
        faults += tl.sum(bad.to(tl.int32), 0)
    tl.store(starts + count, row)
    tl.store(starts + count + 1, total)
    tl.store(tiles + count, tile)
    # The last group is sound if it only holds what is left over.
    tl.store(sound, count - faults + tl.where(faults == 0, 0 if INDEXED else 1, 0))


@triton.jit
def sort_rows(
    tensors: tl.tuple,
    step: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    PLACES: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Count each group's rows and rank them. With ``PLACES``, list the rows by group.

    The order within a group varies from run to run, and changes no result.
    """
    index, ranks, table, order = tensors
    rows = program(WIDE) * BLOCK + tl.arange(0, BLOCK)
    present = rows < m
    group = _integers(index, step, rows, present)
    group = tl.where((group < 0) | (group >= count), count, group)
    if PLACES:
        place = tl.load(table + group, present, 0) + tl.load(ranks + rows, present, 0)
        tl.store(order + place, rows, present)
    else:
        tl.store(ranks + rows, tl.atomic_add(table + group, 1, present, sem="relaxed"), present)
