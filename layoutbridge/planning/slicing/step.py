"""The step that runs smaller schedules over the slices of a problem."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

from layoutbridge.core.integers import ceil_div
from layoutbridge.planning.loops import Buffer
from layoutbridge.planning.schedule import Schedule
from layoutbridge.planning.step import Step


class SlicedMode(NamedTuple):
    """``strides`` are the bytes from one element to the next, in each of the call's tensors."""

    name: str
    extent: int
    length: int
    strides: tuple[int, ...]

    @property
    def count(self) -> int:  # type: ignore[override]
        return ceil_div(self.extent, self.length)

    @property
    def slices(self) -> dict[int, int]:
        """How many slices there are of each length."""
        whole, rest = divmod(self.extent, self.length)
        return {self.length: whole} | ({rest: 1} if rest else {})

    def __str__(self) -> str:
        return f"{self.name} ({self.extent:,}) into {self.count:,} of {self.length:,}"


class Piece(NamedTuple):
    """A schedule, and for each of its tensors the slot that it stands for in the sliced step."""

    schedule: Schedule
    slots: tuple[int, ...]


class Block(NamedTuple):
    """All that computes one block of the result. ``parts`` go by the lengths of summed modes."""

    before: tuple[Piece, ...]
    parts: Mapping[tuple[int, ...], tuple[Piece, ...]]
    after: tuple[Piece, ...]


@dataclass(frozen=True, slots=True)
class Sliced(Step):
    """For each slice of the ``kept`` modes, and within it of the ``summed`` ones, run pieces.

    ``blocks`` go by the lengths of the kept modes. After the call's own tensors, slots are the
    places in scratch memory at ``offsets``, of which the last is left to each piece.
    """

    kept: tuple[SlicedMode, ...]
    summed: tuple[SlicedMode, ...]
    blocks: Mapping[tuple[int, ...], Block] = field(hash=False)
    tensors: int
    offsets: tuple[int, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return ()

    @property
    def pieces(self) -> Iterator[tuple[Piece, int]]:
        """Each piece, with the number of times that it runs."""
        for lengths, (before, parts, after) in self.blocks.items():
            blocks = _how_many(self.kept, lengths)
            for summed, pieces in parts.items():
                yield from ((x, blocks * _how_many(self.summed, summed)) for x in pieces)
            yield from ((x, blocks) for x in (*before, *after))

    def __str__(self) -> str:
        modes = (*self.kept, *self.summed)
        cuts = [*map(str, self.kept), *(f"the sum over {mode}" for mode in self.summed)]
        count = prod([mode.count for mode in modes])
        lines = [f"run {count:,} slices, {self.reason}: cut {', '.join(cuts)}"]
        lines = lines if modes else [f"run in one piece, {self.reason}"]
        before, parts, after = next(iter(self.blocks.values()))
        each = "for each block of out, " * bool(self.kept)
        sections = {
            f"{each}first": before,
            "for each slice": next(iter(parts.values())),
            f"{each}last": after,
        }
        for title, pieces in sections.items():
            steps = [step for piece in pieces for step in piece.schedule.steps]
            lines += [f"   {title}:"] * bool(steps and modes)
            lines += [f"     [{step.engine.name}] {step}" for step in steps]
        return "\n".join(lines)


def _how_many(modes: tuple[SlicedMode, ...], lengths: tuple[int, ...]) -> int:
    return prod([mode.slices[length] for mode, length in zip(modes, lengths, strict=True)])
