"""Adjust a product's blocks to the threads that share them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.cpu.blocks import (
    Cut,
    Limits,
    block_count,
    block_sizes,
    by_stride,
    tensor_bytes,
)
from layoutbridge.engines.cpu.machine import LINE_BYTES
from layoutbridge.planning.product import OUT

# So many tasks for each thread even out by themselves. Twice as many blocks take this much longer.
_MANY_TASKS = 16
_FINER_SLOWDOWN, _EVEN_ENOUGH, _BUSY_ENOUGH = 0.08, 1.04, 0.8
# A late thread delays the end by this share of a task.
_LATENESS = 0.08
_ROUNDS = (1, 2, 3, 4, 6)
_MOST_PARTS = 32


def balanced(
    seeds: Sequence[Cut], cuts: tuple[Cut, ...], threads: int, shares: int
) -> tuple[tuple[Cut, ...], float]:
    """Cut some axes a little finer if that evens out the work. Also says how even it is."""
    while True:
        finer, busy = _finer(seeds, cuts, threads, shares)
        if finer == cuts or busy > _BUSY_ENOUGH:
            return finer, busy
        cuts = finer


def _finer(
    seeds: Sequence[Cut], cuts: tuple[Cut, ...], threads: int, shares: int
) -> tuple[tuple[Cut, ...], float]:
    kept = [i for i, cut in enumerate(cuts) if cut.group != "k"]
    tasks, block = shares * prod(cuts[i].count for i in kept), prod(cuts[i].block for i in kept)
    ideal = shares * prod(cuts[i].extent for i in kept) / min(threads, tasks)
    # The longest time is that of so many whole blocks, unless one thread does them all.
    longest = least = ceil_div(tasks, threads) * block if threads > 1 else ideal
    best = cuts
    uneven = tasks < threads or longest > _EVEN_ENOUGH * ideal
    for i in kept if uneven and tasks < _MANY_TASKS * threads else ():
        cut = cuts[i]
        for count in range(cut.count, 2 * cut.count + 1):
            size = min(round_up(ceil_div(cut.extent, count), seeds[i].block), cut.block)
            growth = ceil_div(cut.extent, size) / cut.count
            time = ceil_div(round(tasks * growth), threads) * block / cut.block * size
            if (handicapped := time * (1 + _FINER_SLOWDOWN * (growth - 1))) < least:
                best = (*cuts[:i], cut._replace(block=size), *cuts[i + 1 :])
                longest, least = time, handicapped
    return best, min(ideal / longest, 1)


def recut(
    seeds: Sequence[Cut],
    cuts: tuple[Cut, ...],
    limits: Limits,
    threads: int,
    shares: int,
    visits: Sequence[float],
) -> tuple[Cut, ...]:
    """Cut one axis of m and one of n anew, for the least time on the busiest thread.

    Many tasks even out late threads, but small blocks read and pack their operands more often.
    ``visits`` are the costs of one pass over a and of one over b, as shares of all the multiplying.
    """
    i, j = (_frontier(cuts, group) for group in "mn")
    if i is None or j is None:
        return cuts
    (down, across), volumes = (cuts[i], cuts[j]), block_sizes(cuts)
    batches = shares * block_count(cuts, "batch")
    other_m, other_n = block_count(cuts, "m") // down.count, block_count(cuts, "n") // across.count

    def time(sides: tuple[int, int]) -> float:
        height, width = sides
        m, n = other_m * ceil_div(down.extent, height), other_n * ceil_div(across.extent, width)
        rows, columns = height / down.extent / other_m, width / across.extent / other_n
        task = rows * columns + visits[0] * rows + visits[1] * columns
        return (ceil_div(batches * m * n, threads) + _LATENESS) * task

    def side(index: int, count: int) -> int:
        extent = cuts[index].extent
        return min(round_up(ceil_div(extent, max(count, 1)), seeds[index].block), extent)

    heights = {side(i, count) for count in range(1, _MOST_PARTS + 1)} | {down.block}
    options, others = {(down.block, across.block)}, batches * other_m * other_n
    for height in heights:
        tasks = others * ceil_div(down.extent, height)
        options.update([(height, side(j, rounds * threads // tasks)) for rounds in _ROUNDS])
    for height, width in sorted(options, key=lambda sides: (time(sides), sides)):
        new = {"m": volumes["m"] // down.block * height, "n": volumes["n"] // across.block * width}
        if (height, width) == (down.block, across.block):
            break
        if all(limits.allow(volumes | new, group) for group in "mn"):
            blocks = {i: height, j: width}
            return tuple([x._replace(block=blocks.get(n, x.block)) for n, x in enumerate(cuts)])
    return cuts


def contended_lines(cuts: Sequence[Cut], itemsize: int, leader: int, threads: int) -> float:
    """How often a block writes part of a cache line that another thread also writes.

    Each thread takes successive blocks, which follow the memory of tensor ``leader``.
    """
    run = itemsize
    for cut in (cuts[i] for i in by_stride(cuts, OUT)):
        if abs(cut.strides[OUT]) != run or run * cut.block >= LINE_BYTES:
            break
        if cut.block < cut.extent:
            reach = abs(cut.strides[leader]) * cut.block
            slower = [
                x for x in cuts if x.strides[OUT] and abs(x.strides[leader]) * x.block > reach
            ]
            owners = min(cut.count, threads / prod([x.count for x in slower]))
            share = min(max(owners - 1, 0) * LINE_BYTES / (run * cut.extent), 1)
            return share * tensor_bytes(cuts, OUT, itemsize) / (run * cut.block)
        run *= cut.extent
    return 0


def _frontier(cuts: Sequence[Cut], group: str) -> int | None:
    """The axis along which a group's blocks stopped growing, or else its outermost."""
    members = [i for i, cut in enumerate(cuts) if cut.group == group and cut.extent > 1]

    def rank(i: int) -> tuple[bool, bool, int]:
        cut = cuts[i]
        is_open, reach = cut.block < cut.extent, sum(map(abs, cut.strides))
        return is_open, cut.block > 1, -reach if is_open else reach

    return max([i for i in members if not cuts[i].lists], key=rank, default=None)
