"""Run a triangle as a table of pairs, and mirror a result that was computed whole."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product as grid
from typing import Any

import numpy as np

from layoutbridge.engines.cpu.blas.views import viewer
from layoutbridge.engines.cpu.groups.launch import multiplier
from layoutbridge.engines.cpu.groups.library import mirror_triangle
from layoutbridge.engines.cpu.groups.tables import template_of
from layoutbridge.engines.cpu.symmetric.steps import Mirror, Triangle
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.planning.groups import Pair
from layoutbridge.planning.loops import volume
from layoutbridge.planning.product import OUT, A, B, Product


def prepare(step: Triangle | Mirror, index: None) -> Launch:
    return Launch(_mirror(step)) if isinstance(step, Mirror) else _triangle(step)


def _mirror(step: Mirror) -> Run:
    # The longest axis comes first, as that is the one that is cut into blocks.
    twins = sorted(zip(step.m, step.n, strict=True), reverse=True)
    axes = (*step.batch, *[x for x, _ in twins], *[y for _, y in twins])
    out, how = viewer(step.out, axes, 0), (step.hermitian, step.threads, len(twins))
    return lambda pointers, *_: mirror_triangle(out(pointers), *how)


def _blocks(start: int, size: int, side: int) -> Iterator[tuple[int, int, int, int]]:
    """The top, left, rows and columns of blocks that cover a triangle. Few are small."""
    if size <= side + side // 2:
        yield start, start, size, size
        return
    half = max(size // (2 * side), 1) * side
    yield from _blocks(start, half, side)
    yield start + half, start, size - half, half
    yield from _blocks(start + half, size - half, side)


def _table(p: Product, side: int) -> Any:
    """The pairs of the whole batch, with offsets in place of addresses."""
    top, left, rows, columns = np.array([*_blocks(0, p.sizes.m, side)]).T
    table = template_of(p).repeat(len(top), 1)
    table[Pair.M], table[Pair.N] = rows, columns
    table[Pair.A] += top * table[Pair.A_M]
    table[Pair.B] += left * table[Pair.B_N]
    table[Pair.MIRROR] = table[Pair.OUT] + left * table[Pair.OUT_M] + top * table[Pair.OUT_N]
    table[Pair.OUT] += top * table[Pair.OUT_M] + left * table[Pair.OUT_N]
    shifts = np.zeros((Pair.WORDS, volume(p.batch), 1), np.int64)
    places = np.array([*grid(*(range(axis.extent) for axis in p.batch))], np.int64)
    for field, i in ((Pair.A, A), (Pair.B, B), (Pair.OUT, OUT), (Pair.MIRROR, OUT)):
        steps = np.array([axis.strides[i] for axis in p.batch], np.int64)
        shifts[field, :, 0] = places @ steps * p.matrices[i].unit
    return (table[:, None] + shifts).reshape(Pair.WORDS, -1)


def _triangle(step: Triangle) -> Launch:
    p, offsets = step.product, _table(step.product, step.side)
    multiply = multiplier(step, offsets[Pair.N].tolist(), p.sizes.k, step.hermitian)
    slots = [*enumerate([x.slot for x in p.matrices]), (int(Pair.MIRROR), p.out.slot)]

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        starts = np.zeros((Pair.WORDS, 1), np.int64)
        for field, slot in slots:
            starts[field, 0] = pointers[slot]
        multiply(offsets + starts, scalars)

    return Launch(run, nbytes=offsets.nbytes)
