"""Fill one vector from several short axes, as tensors with many modes of extent 2 need."""

from __future__ import annotations

from collections.abc import Sequence

from layoutbridge.engines.cpu.blocks import Cut, by_stride


def bundled(cuts: Sequence[Cut], group: str, leader: int, lanes: int) -> list[Cut] | None:
    """The cuts with a last one that joins a group's fastest axes in one tensor, if any are short.

    It has at most ``lanes`` elements, so it is never stepped along.
    """
    members = [i for i in by_stride(cuts, leader) if cuts[i].group == group]
    if len(members) < 2 or 2 * cuts[members[0]].extent > lanes:
        return None
    rest, offsets, joined = dict(enumerate(cuts)), [[0] for _ in cuts[0].strides], 0
    for i in members:
        _, extent, strides, *_ = cut = cuts[i]
        if (room := lanes // len(offsets[0])) == 1:
            break
        if (part := next(n for n in range(room, 0, -1) if extent % n == 0)) == 1:
            continue
        pairs, joined = zip(offsets, strides, strict=True), joined + 1
        offsets = [[x + j * stride for j in range(part) for x in old] for old, stride in pairs]
        rest[i] = cut._replace(extent=extent // part, strides=tuple([s * part for s in strides]))
        if part == extent:
            del rest[i]
    if joined < 2:
        return None
    # Choosing blocks needs only a rough stride. Where lanes are evenly spaced, it is the true one.
    strides = tuple([min(filter(None, x), key=abs, default=0) for x in offsets])
    lists = [
        () if x == [i * stride for i in range(len(x))] else tuple(x)
        for x, stride in zip(offsets, strides, strict=True)
    ]
    return [*rest.values(), Cut(group, len(offsets[0]), strides, lists=tuple(lists))]


def run_length(offsets: Sequence[int], itemsize: int) -> int:
    """The largest power of two such that each run of so many lanes is adjacent in memory."""
    run = 1
    while len(offsets) % (2 * run) == 0 and all(
        offsets[i + run] == offsets[i] + run * itemsize for i in range(0, len(offsets), 2 * run)
    ):
        run *= 2
    return run
