"""How the product kernel asks for memory before it needs it.

The processor's own prefetcher follows a few long streams. It is defeated by rows that are read side
by side, and is idle while packed blocks are multiplied.
"""

from __future__ import annotations

from collections.abc import Sequence

from layoutbridge.engines.cpu.blocks import REVISITED_BY, Cut, by_stride
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd.steps import Ahead
from layoutbridge.engines.cpu.simd.tiles import Shape, is_far, operand_bytes
from layoutbridge.planning.product import OUT, A, B

# A run of addresses this long is worth prefetching as one stream.
_STREAM_BYTES = 16 << 10
# A tensor is swept if it is so many times the size of all the cores' caches, and each element of it
# has so many multiplications to hide its fetching behind. Smaller ones are slowed by it.
_SWEPT_CACHES = 2
_SWEPT_USES = 4


def ahead(shape: Shape, cuts: Sequence[Cut], position: int, machine: Machine) -> Ahead:
    """What to prefetch of an operand while it is read, if its blocks are these."""
    p = shape.product
    size, streamed = p.factors[position].dtype.itemsize, p.factors[position].streamed
    cached = not streamed and p.elements(position) * size <= 4 * operand_bytes(machine)
    if shape.packs[position] or cached or getattr(p.sizes, REVISITED_BY[position]) > 64:
        return Ahead.NOTHING
    along_n, groups = cuts[shape.lane].group == "n", list[str]()
    if along_n and position == B and is_far(cuts, B):
        # A stream's distance in each of so many rows would crowd the first cache.
        return Ahead.NEXT_TILE
    for cut in (cuts[i] for i in by_stride(cuts, position) if cuts[i].block > 1):
        if not size <= cut.strides[position] <= 2 * size:
            if size >= _STREAM_BYTES:
                break
            return Ahead.NEXT_TILE if along_n and position == B else Ahead.NOTHING
        size = cut.strides[position] * cut.block
        groups.append(cut.group)
    return Ahead.ROWS if along_n and position == A and groups[:2] == ["k", "m"] else Ahead.STREAM


def swept(shape: Shape, cuts: Sequence[Cut], sizes: Sequence[int], machine: Machine) -> list[int]:
    """The tensors whose next block is worth fetching during this one. ``sizes`` count bytes."""

    def gains(position: int) -> bool:
        busy = getattr(shape.product.sizes, REVISITED_BY[position]) >= _SWEPT_USES
        return busy and ahead(shape, cuts, position, machine) not in (Ahead.STREAM, Ahead.ROWS)

    caches = max(machine.cores, 2) * machine.cache_bytes
    large = [i for i in (A, B, OUT) if sizes[i] > _SWEPT_CACHES * caches]
    return [i for i in large if i == OUT or gains(i)]
