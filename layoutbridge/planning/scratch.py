"""Lay a plan's scratch buffers out in one block, reusing the room of those no longer needed."""

from __future__ import annotations

from layoutbridge.core.integers import round_up
from layoutbridge.planning.builder import PlanBuilder

SCRATCH_ALIGNMENT = 256


def place(builder: PlanBuilder) -> tuple[tuple[int, ...], int]:
    """The offset of each buffer, and the size of the block."""
    if not builder.scratch:
        return (), 0
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for number, step in enumerate(builder.steps):
        for buffer in step.buffers:
            if (i := buffer.slot - builder.first_scratch_slot) >= 0:
                first.setdefault(i, number)
                last[i] = number
    sizes = [round_up(size, SCRATCH_ALIGNMENT) for size in builder.scratch]
    offsets, live, total = [0] * len(sizes), list[int](), 0
    for i, start in first.items():
        live = sorted((j for j in live if last[j] >= start), key=offsets.__getitem__)
        for j in live:
            if offsets[i] + sizes[i] > offsets[j]:
                offsets[i] = offsets[j] + sizes[j]
        live.append(i)
        total = max(total, offsets[i] + sizes[i])
    return tuple(offsets), total
