"""Run a sliced step: the same few launches again and again, at addresses that move."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from layoutbridge.core.imports import load
from layoutbridge.engines import registry
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.planning.slicing.step import Piece, Sliced, SlicedMode

# About what the Python objects of one launch take.
_LAUNCH_BYTES = 6 << 10
# A rule makes no estimate, so its steps count as this long.
_LEAST_SECONDS = 1e-5
# Progress is reported no more often than in such shares of the whole.
_REPORTED_SHARE = 1e-3


class _Ready(NamedTuple):
    slots: tuple[int, ...]
    offsets: tuple[int, ...]
    launches: list[tuple[Run, float]]


def prepare(step: Sliced, index: int | None) -> Launch:
    ready, workspace, nbytes, seconds = dict[int, _Ready](), 0, 0, 0.0
    for piece, times in step.pieces:
        if id(piece) not in ready:
            ready[id(piece)] = _Ready(piece.slots, piece.schedule.scratch_offsets, [])
            for inner in piece.schedule.launched:
                launch = registry.prepare(inner, index)
                ready[id(piece)].launches.append((launch.run, max(inner.seconds, _LEAST_SECONDS)))
                workspace = max(workspace, launch.workspace)
                nbytes += _LAUNCH_BYTES + launch.nbytes
        seconds += times * sum(each for _, each in ready[id(piece)].launches)

    def run(addresses: list[int], scalars: tuple[Any, ...], stream: int) -> None:
        # The callback follows the numbers. A plan that is being timed has none.
        report = scalars[-1] if callable(scalars[-1]) else None
        # A runner gives no address where there is no memory to give.
        tensors, (base, *_) = addresses[: step.tensors], addresses[step.tensors :] or [0]
        *sums, scratch = (base + offset for offset in step.offsets)
        done = reported = 0.0
        for piece, places in _schedule(step, tensors):
            slots, offsets, launches = ready[id(piece)]
            places = places + sums
            own = [places[slot] for slot in slots]
            own += [scratch + offset for offset in offsets]
            own.append(addresses[-1])
            for launch, share in launches:
                if report and done - reported >= _REPORTED_SHARE * seconds:
                    _wait(index, stream)
                    report((reported := done) / seconds)
                launch(own, scalars, stream)
                done += share
        if report:
            _wait(index, stream)
            report(1.0)

    return Launch(run, workspace, nbytes)


def _schedule(step: Sliced, tensors: list[int]) -> Iterator[tuple[Piece, list[int]]]:
    """Each piece in turn, with the addresses at which the call's tensors start for it."""
    for outer, block in _slices(step.kept, tensors):
        before, parts, after = step.blocks[outer]
        yield from ((piece, block) for piece in before)
        for inner, addresses in _slices(step.summed, block):
            yield from ((piece, addresses) for piece in parts[inner])
        yield from ((piece, block) for piece in after)


def _slices(
    modes: Sequence[SlicedMode], addresses: list[int]
) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    for starts in product(*[range(0, mode.extent, mode.length) for mode in modes]):
        moved, lengths = addresses, []
        for (_, extent, length, strides), start in zip(modes, starts, strict=True):
            lengths.append(min(length, extent - start))
            if start:
                moved = [at + start * stride for at, stride in zip(moved, strides, strict=True)]
        yield tuple(lengths), moved


def _wait(index: int | None, stream: int) -> None:
    """Progress is that of the device, not of its queue. A graph in the making cannot wait."""
    if index is not None and not load("layoutbridge.cuda.streams").is_capturing(stream):
        driver = load("layoutbridge.cuda.driver")
        driver.check(driver.cu.cuStreamSynchronize(stream))
