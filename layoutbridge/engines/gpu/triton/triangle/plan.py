"""Plan a product whose result is symmetric or Hermitian, so that it comes out exactly so."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from layoutbridge.core.integers import ceil_div
from layoutbridge.engines.gpu.cublas.odd_rows import has_odd_rows
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.call import KernelCall
from layoutbridge.engines.gpu.triton.direct.plan import add_direct
from layoutbridge.engines.gpu.triton.products import (
    indexing_of,
    require_plain,
    result_arguments,
    share_arguments,
    ways_of,
)
from layoutbridge.engines.gpu.triton.routes import tidy_copy
from layoutbridge.engines.gpu.triton.tiled.step import Tiled, tiled_seconds
from layoutbridge.engines.gpu.triton.tiled.tiles import Tile, choose_tile, tile_shares
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import add_product
from layoutbridge.planning.family import add_by_family
from layoutbridge.planning.loops import Axis, fold, ordered_for, volume
from layoutbridge.planning.modes import Contraction, axes_of, terms_of
from layoutbridge.planning.product import A
from layoutbridge.planning.routes import Model, NotApplicable, Route
from layoutbridge.planning.schedule import Schedule, scale_of, schedule, size_of
from layoutbridge.planning.split_k import Shares, into_partials
from layoutbridge.planning.step import ProductStep
from layoutbridge.planning.symmetry import own_modes, symmetry_of
from layoutbridge.problem.problem import Problem

# Longer rows come from memory and not from the cache, so they are fetched further ahead.
_STREAMED_TERMS = 4096


@dataclass(frozen=True, slots=True)
class Triangle(ProductStep):
    """Each axis of m has its twin at the same place in n. Tiles are square."""

    tile: Tile
    shares: Shares
    hermitian: bool

    @property
    def grid(self) -> tuple[int, ...]:
        tiles = ceil_div(volume(self.product.m), self.tile.rows)
        return tiles + 1, ceil_div(tiles, 2), volume(self.product.batch)

    def call(self) -> KernelCall:
        p, tile = self.product, self.tile
        indexing = indexing_of(p, self.shares)
        arguments = (
            *result_arguments(p, p.m, p.n),
            share_arguments(p, self.shares, indexing),
            tuple(map(indexing.group, (p.batch, p.m, p.n, p.k))),
            tuple(map(indexing.divisor, self.grid)),
            tile.how(p, ways_of(p, indexing, p.m, (), (tile.rows, 1, tile.rows, tile.depth))),
            *(self.hermitian, tile.rows, indexing.wide),
        )
        programs = self.shares.number * prod(self.grid)
        return KernelCall("triangle.kernel:triangle", arguments, programs, tile.warps, tile.stages)

    def __str__(self) -> str:
        return f"{ProductStep.__str__(self)}, as one triangle and its mirror image"


def plan_symmetric(
    problem: Problem, model: Model, usual: Callable[[Problem], Schedule]
) -> Schedule:
    """``usual`` gives the plan that takes no notice of the symmetry.

    It sums the same terms in the same order on both sides. That is exact for real numbers, but
    the two products in an imaginary part are rounded differently.
    """
    wanted = problem.work.kind == "c" or problem.settings.backend == "kernel"
    if (wanted or model.worth_compiling(0, size_of(problem)[1])) and symmetry_of(problem):
        with suppress(BackendError):
            return schedule(problem, model, add=_add)
    return usual(problem)


def _add(builder: PlanBuilder, problem: Problem) -> None:
    a, b, out = terms_of(problem).values()
    require_plain((a, b, out), problem.work)
    if not builder.allows("kernel"):
        raise NotApplicable("only our kernel has triangles")
    epilogue: Any = problem.epilogue
    work = Contraction(a, b, out, problem.work, scale_of(problem, 0), epilogue=epilogue)
    add_by_family(builder, _choose, work)


def _choose(builder: PlanBuilder, work: Contraction) -> None:
    builder.choose(_routes, work)


def _routes(builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
    yield Route("one triangle", _add_triangle)
    if builder.settings.copy:
        yield Route("one triangle after repacking", _add_packed)
    # The edges of a result with odd rows would be summed by other kernels than their images.
    if (
        work.work.kind != "c"
        and builder.settings.backend is None
        and not has_odd_rows(builder, work)
    ):
        yield Route("the whole product", add_product)


def _add_packed(builder: PlanBuilder, work: Contraction) -> None:
    """One copy serves as both operands."""
    (a, b), groups = work.factors, work.groups
    m, n = own_modes(a, b, builder.extents), own_modes(b, a, builder.extents)
    if a.negated or b.negated or {*m} != {*groups.m}:
        raise NotApplicable("the operands are negated or broadcast")
    x = tidy_copy(builder, a, a.ordered(groups.batch), m, a.ordered(groups.k))
    twins = dict(zip(m, n, strict=True))
    y = x._replace(
        buffer=x.buffer._replace(conjugated=a.buffer.conjugated != b.buffer.conjugated),
        strides={twins.get(mode, mode): step for mode, step in x.strides.items()},
    )
    _add_triangle(builder, work._replace(a=x, b=y))


def _add_triangle(builder: PlanBuilder, work: Contraction) -> None:
    (a, b, out), extents = work.matrices, builder.extents
    device = builder.model.device  # type: ignore[attr-defined]
    p = builder.product(work._replace(work=work.work.accumulator))
    sides = fold(
        Axis(extents[i], (out.strides[i], out.strides[j], a.strides[i]))
        for i, j in zip(own_modes(a, b, extents), own_modes(b, a, extents), strict=True)
    )
    shared = a.strides.keys() & b.strides.keys()
    batch, k = (
        axes_of(sorted(modes), work.matrices, extents)
        for modes in (shared & out.strides.keys(), shared - out.strides.keys())
    )
    p = p._replace(
        batch=batch,
        m=tuple(Axis(extent, (step, 0, down)) for extent, (down, _, step) in sides),
        n=tuple(Axis(extent, (0, step, across)) for extent, (_, across, step) in sides),
        k=ordered_for(k, A),
    )
    tile = choose_tile(p, device)
    side = min(tile.rows, tile.columns)
    tile = tile._replace(rows=side, columns=side, warps=8 if side > 64 else tile.warps)
    if side == 64 and p.work.itemsize < tile.dtype.itemsize and volume(k) > 32:
        tile = tile._replace(depth=32)
    if side == 128 and tile.depth == 64 and volume(k) > _STREAMED_TERMS:
        tile = tile._replace(stages=5)
    step = Triangle(
        p, tile, Shares(1, 1), a.buffer.conjugated != b.buffer.conjugated, engine=TRITON
    )
    shares = tile_shares(p, tile, prod(step.grid), device)
    seconds = tiled_seconds(Tiled(p, tile, shares), device, prod(step.grid[:2]))
    p, summation = into_partials(builder, p, shares)
    builder.steps.append(replace(step, product=p, shares=shares, seconds=seconds))
    if summation is not None:
        add_direct(builder, summation, device, summing=True)
