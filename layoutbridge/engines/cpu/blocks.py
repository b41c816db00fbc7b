"""Cut a product or a pass into blocks, by growing whatever wastes the most traffic."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.cpu.machine import LINE_BYTES
from layoutbridge.planning.product import OUT, Product
from layoutbridge.planning.step import Step

GROUPS = ("batch", "m", "n", "k")
# The group of a cut that stands for the two terms of k in one lane. No loop walks it.
TWINS = "twins"
# The groups along which each of a, b and out can move.
GROUPS_OF = (("batch", "m", "k"), ("batch", "k", "n"), ("batch", "m", "n"))
# The group whose blocks each visit the same block of a, b or out again.
REVISITED_BY = ("n", "m", "k")

# Starting a new run of addresses costs as much as streaming this many bytes.
_RUN_BYTES = 256
# A tensor up to this size stays in cache, however it is walked.
_CACHED_BYTES = 256 << 10
_UNCUT_GROWTH, _GROWTH, _FEW_BLOCKS = 2.0, 1.25, 16


class Cut(NamedTuple):
    """An axis cut into blocks. Strides count bytes, in ``a``, ``b``, ``out`` and any others.

    One that stands for several axes ``lists`` the offsets of its elements in each tensor where
    they are not evenly spaced.
    """

    group: str
    extent: int
    strides: tuple[int, ...]
    block: int = 1
    lists: tuple[tuple[int, ...], ...] = ()

    def listed(self, position: int) -> tuple[int, ...]:
        return self.lists[position] if self.lists else ()

    @property
    def count(self) -> int:  # type: ignore[override]
        return ceil_div(self.extent, self.block)


def block_sizes(cuts: Iterable[Cut]) -> dict[str, int]:
    sizes = dict.fromkeys(GROUPS, 1)
    for cut in cuts:
        sizes["k" if cut.group == TWINS else cut.group] *= cut.block
    return sizes


def block_count(cuts: Iterable[Cut], *groups: str) -> int:
    return prod([cut.count for cut in cuts if cut.group in groups])


def spelled_blocks(cuts: Iterable[Cut]) -> str:
    sizes = block_sizes(cuts).items()
    return ", ".join(f"{group}={size}" for group, size in sizes if size > 1) or "1"


def spelled_threads(threads: int) -> str:
    return f", on up to {threads} threads" * (threads > 1)


def spelled_staging(step: Step) -> str:
    return f"; copies {step.copied_bytes:,} bytes block by block: {step.reason}" * bool(step.reason)


class Limits(NamedTuple):
    """What blocks must respect. Tuples are for ``a``, ``b`` and ``out``.

    ``elements`` and ``entries`` bound a block of each tensor and of each group. ``overhead`` is
    what starting a block costs, in bytes of traffic. ``tasks`` is the fewest blocks of ``out``.
    """

    itemsizes: tuple[int, ...]
    elements: tuple[int, ...]
    entries: dict[str, int]
    overhead: int
    tasks: int

    def allow(self, volumes: dict[str, int], group: str) -> bool:
        """Whether a group's blocks may have grown so far."""
        return volumes[group] <= self.entries[group] and all(
            volumes[x] * volumes[y] * volumes[z] <= most
            for (x, y, z), most in zip(GROUPS_OF, self.elements, strict=True)
            if group in (x, y, z)
        )


def cuts_of(product: Product) -> list[Cut]:
    units = [buffer.unit for buffer in product.strided]
    return [
        Cut(group, extent, tuple([s * unit for s, unit in zip(strides, units, strict=True)]))
        for group in GROUPS
        for extent, strides in getattr(product, group)
    ]


def by_stride(cuts: Sequence[Cut], position: int) -> list[int]:
    """The cuts along which one tensor moves, fastest first."""
    moving = [i for i, cut in enumerate(cuts) if cut.strides[position]]
    return sorted(moving, key=lambda i: abs(cuts[i].strides[position]))


def tensor_bytes(cuts: Sequence[Cut], position: int, itemsize: int) -> int:
    return itemsize * prod(cut.extent for cut in cuts if cut.strides[position])


class _Grower:
    def __init__(self, cuts: Sequence[Cut], limits: Limits) -> None:
        self.cuts, self.limits = cuts, limits
        self.blocks = [min(cut.block, cut.extent) for cut in cuts]
        self.orders = [by_stride(cuts, i) for i in range(3)]
        self.sizes = [tensor_bytes(cuts, i, size) for i, size in enumerate(limits.itemsizes)]
        largest = sorted(range(3), key=lambda i: -self.sizes[i])
        # A group grows along the axes that are fastest in the largest tensor that has it.
        self.preferred = list(
            dict.fromkeys([*(i for t in largest for i in self.orders[t]), *range(len(cuts))])
        )
        self.members = {g: [i for i in self.preferred if cuts[i].group == g] for g in GROUPS}
        self.volumes = {g: prod(self.blocks[i] for i in self.members[g]) for g in GROUPS}
        self.counts = {g: self._count(g) for g in GROUPS}
        self.open = {i for i, cut in enumerate(cuts) if self.blocks[i] < cut.extent}

    def _count(self, group: str) -> int:
        return prod([ceil_div(self.cuts[i].extent, self.blocks[i]) for i in self.members[group]])

    def run(self, position: int) -> tuple[int, float, int | None]:
        """A block's runs in one tensor: bytes, the share in use, and the cut that adds more."""
        used = span = self.limits.itemsizes[position]
        for i in self.orders[position]:
            stride = abs(self.cuts[i].strides[position])
            if stride > span + LINE_BYTES:
                break
            span, used = span + (self.blocks[i] - 1) * stride, used * self.blocks[i]
            if self.blocks[i] < self.cuts[i].extent:
                return span, used / span, i
        return span, used / span, None

    def least(self) -> float:
        """Bytes in one pass over each tensor, with the gaps that share its cache lines."""
        return sum(size / min(1, self.run(i)[1]) for i, size in enumerate(self.sizes))

    def wastes(self) -> list[tuple[float, int | None]]:
        """Bytes of traffic beyond one pass over each tensor, with the cut that lessens each."""
        wastes: list[tuple[float, int | None]] = []
        for position, group in enumerate(REVISITED_BY):
            size, visits = self.sizes[position], self.counts[group]
            span, density, cut = self.run(position)
            cached = size <= _CACHED_BYTES
            passes = 1 if position == OUT else visits
            wastes.append(
                (
                    size * (visits - 1) * (0.25 if cached else 1),
                    self.first_open(self.members[group]),
                )
            )
            runs = size * passes / (span * density)
            wastes.append((runs * (_RUN_BYTES / 16 if cached else _RUN_BYTES), cut))
        return wastes

    def traffic(self, wastes: list[tuple[float, int | None]]) -> float:
        starting = self.limits.overhead * prod(self.counts.values())
        return self.least() + starting + sum(waste for waste, _ in wastes)

    def first_open(self, candidates: list[int]) -> int | None:
        for i in candidates:
            if i in self.open:
                return i
        return None

    def double(self, i: int) -> None:
        """Halve the number of a cut's blocks, or close the cut if that would pass a limit."""
        cut, old, limits = self.cuts[i], self.blocks[i], self.limits
        # Blocks stay as nearly equal as they can be, in multiples of the first.
        size = ceil_div(cut.extent, ceil_div(ceil_div(cut.extent, old), 2))
        self.blocks[i] = min(max(round_up(size, cut.block), old + cut.block), cut.extent)
        volumes = self.volumes | {cut.group: self.volumes[cut.group] // old * self.blocks[i]}
        counts = self.counts | {cut.group: self._count(cut.group)}
        if limits.allow(volumes, cut.group) and (
            cut.group == "k" or counts["batch"] * counts["m"] * counts["n"] >= limits.tasks
        ):
            self.volumes, self.counts = volumes, counts
        else:
            self.blocks[i] = old
        if self.blocks[i] in (old, cut.extent):
            self.open.discard(i)


def resized(cuts: Sequence[Cut], pattern: Sequence[Cut]) -> tuple[Cut, ...]:
    """Multiples of the given blocks, about as many as similar work has and hardly larger.

    A few blocks keep their number, which suits the threads. A sum that was not cut may grow most,
    as a second block would have to carry its totals.
    """
    blocks, room = [], _UNCUT_GROWTH
    for cut, like in zip(cuts, pattern, strict=True):
        count = max(like.count, ceil_div(cut.extent, like.block))
        if cut.group == "k" and like.count == 1 and like.block < cut.extent <= room * like.block:
            count, room = 1, room * like.block / cut.extent
        elif cut.group != "k" and like.count <= _FEW_BLOCKS and cut.extent <= _GROWTH * like.extent:
            count = like.count
        block = min(round_up(ceil_div(cut.extent, count), cut.block), cut.extent)
        blocks.append(Cut(cut.group, cut.extent, cut.strides, block, cut.lists))
    return tuple(blocks)


def grow(cuts: Sequence[Cut], limits: Limits) -> tuple[tuple[Cut, ...], float]:
    """Blocks that are multiples of those given, and the bytes of traffic that they cause."""
    grower = _Grower(cuts, limits)
    least = grower.least()
    while True:
        wastes = grower.wastes()
        waste, i = max(((w, i) for w, i in wastes if i in grower.open), default=(0, None))
        starting = limits.overhead * prod(grower.counts.values())
        # Any growth makes for fewer blocks, so their number only decides when nothing else does.
        if i is None or waste < least / 200:
            i = grower.first_open(grower.preferred) if starting > least / 200 else None
        if i is None:
            break
        grower.double(i)
    grown = zip(cuts, grower.blocks, strict=True)
    return tuple(cut._replace(block=block) for cut, block in grown), grower.traffic(wastes)


def traffic_of(cuts: Sequence[Cut], limits: Limits) -> float:
    grower = _Grower(cuts, limits)
    return grower.traffic(grower.wastes())
