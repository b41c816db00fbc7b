"""Run a triangle as a table of pairs, and mirror a result that was computed whole."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product as grid
from typing import Any

import numpy as np

from layoutbridge.core import dtypes, memory
from layoutbridge.core.imports import load
from layoutbridge.core.integers import round_up
from layoutbridge.engines.cpu.blas.epilogue import finish
from layoutbridge.engines.cpu.blas.views import viewer
from layoutbridge.engines.cpu.groups.launch import multiplier
from layoutbridge.engines.cpu.groups.library import Loop, mirror_triangle, suits_matrix_units
from layoutbridge.engines.cpu.groups.tables import template_of
from layoutbridge.engines.cpu.symmetric.steps import Mirror, Triangle
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.planning.groups import Pair
from layoutbridge.planning.loops import ONE, Axis, volume
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.problem.epilogue import NO_EPILOGUE


def prepare(step: Triangle | Mirror, index: None) -> Launch:
    if isinstance(step, Mirror):
        return Launch(_mirror(step))
    if step.partials is not None:
        return _in_shares(step)
    return _triangle(step, _table(step.product, step.side))


def _mirror(step: Mirror) -> Run:
    # The longest axis comes first, as that is the one that is cut into blocks.
    twins = sorted(zip(step.m, step.n, strict=True), reverse=True)
    axes = (*step.batch, *[x for x, _ in twins], *[y for _, y in twins])
    out = viewer(step.out, axes, 0)
    return lambda pointers, *_: mirror_triangle(out(pointers), step.hermitian, len(twins))


def _blocks(start: int, size: int, side: int) -> Iterator[tuple[int, int, int, int]]:
    """The top, left, rows and columns of blocks that cover a triangle. Few are small."""
    if size <= side:
        yield start, start, size, size
        return
    half = round_up(size // 2, side)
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


def _triangle(step: Triangle, offsets: Any) -> Launch:
    p, machine = step.product, step.model.machine
    multiply = multiplier(step, offsets[Pair.N].tolist(), step.shares.length, step.hermitian)
    units = None
    if step.engine.compiles and suits_matrix_units(step, machine):
        units = load("layoutbridge.engines.cpu.groups.units")
        on_units, x = Loop(step, machine, searched=True), viewer(p.a, (*p.batch, *p.m, *p.k), A)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        table = offsets.copy()
        table[: Pair.M] += [[pointers[buffer.slot]] for buffer in p.matrices]
        table[Pair.MIRROR] += pointers[p.out.slot]
        (on_units if units and units.can_take(x(pointers)) else multiply)(table, scalars)

    return Launch(run, nbytes=offsets.nbytes)


def _in_shares(step: Triangle) -> Launch:
    p, (number, length, _), partials = step.product, step.shares, step.partials
    assert partials is not None
    ((k, (a_k, b_k, _)),) = p.k
    # Each share's results are compact, in the order of the axes.
    axes, stride = list[Axis](), 1
    for extent, strides in reversed(p.kept):
        axes.insert(0, Axis(extent, (*strides[:OUT], stride)))
        stride *= extent
    shares = Axis(number, (a_k * length, b_k * length, stride))
    *batch, rows, columns = axes
    first = p._replace(out=partials, batch=(shares, *batch), m=(rows,), n=(columns,))
    first = first._replace(alpha=ONE, epilogue=NO_EPILOGUE)
    table = _table(first, step.side)
    terms = table[Pair.K].reshape(number, -1)
    terms[:], terms[-1] = length, k - (number - 1) * length
    multiply, out = _triangle(replace(step, product=first), table), viewer(p.out, p.kept, OUT)
    shape = number, *[axis.extent for axis in axes]
    dtype = dtypes.to_numpy(partials.dtype)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        multiply.run(pointers, scalars, stream)
        parts = memory.view(pointers[partials.slot], shape, None, dtype)  # type: ignore[arg-type]
        # Adding whole arrays treats both triangles alike.
        finish(p, np.add.reduce(parts, 0, out=out(pointers)), scalars)

    return Launch(run, nbytes=multiply.nbytes)
