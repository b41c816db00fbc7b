"""Plan a product whose result is symmetric or Hermitian, so that it comes out exactly so."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from layoutbridge.core.integers import ceil_div
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.call import KernelCall
from layoutbridge.engines.gpu.triton.direct.plan import add_direct
from layoutbridge.engines.gpu.triton.products import (
    indexing_of,
    phased,
    require_plain,
    result_arguments,
    share_arguments,
    ways_of,
)
from layoutbridge.engines.gpu.triton.tiled.plan import (
    Tile,
    Tiled,
    choose_tile,
    tile_shares,
    tiled_seconds,
)
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axis, fold, ordered_for, volume
from layoutbridge.planning.modes import Contraction, axes_of, terms_of
from layoutbridge.planning.product import A
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule, scale_of, schedule
from layoutbridge.planning.split_k import Shares, into_partials
from layoutbridge.planning.step import ProductStep
from layoutbridge.planning.symmetry import Symmetry, symmetry_of
from layoutbridge.problem.problem import Problem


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
            *(tile.dtype, tile.sum_type(p), p.work, phased(p), tile.precision(p)),
            ways_of(p, indexing, p.m, (), (tile.rows, 1, tile.rows, tile.depth)),
            *(self.hermitian, tile.rows, tile.depth, indexing.wide),
        )
        programs = self.shares.number * prod(self.grid)
        return KernelCall("triangle.kernel:triangle", arguments, programs, tile.warps, tile.stages)

    def __str__(self) -> str:
        return f"{ProductStep.__str__(self)}, as one triangle and its mirror image"


def plan_symmetric(
    problem: Problem, model: Model, usual: Callable[[Problem], Schedule]
) -> Schedule:
    """``usual`` gives the plan that takes no notice of the symmetry."""
    if symmetry := symmetry_of(problem):
        with suppress(BackendError):
            return schedule(problem, model, add=partial(_add, symmetry=symmetry))
    return usual(problem)


def _add(builder: PlanBuilder, problem: Problem, symmetry: Symmetry) -> None:
    (a, b, out), device = terms_of(problem).values(), builder.model.device  # type: ignore[attr-defined]
    require_plain((a, b, out), problem.work)
    work = Contraction(a, b, out, problem.work.accumulator, scale_of(problem, 0))
    p = builder.product(work._replace(epilogue=problem.epilogue))  # type: ignore[arg-type]
    sides = fold(
        Axis(builder.extents[i], (out.strides[i], out.strides[j], a.strides[i]))
        for i, j in zip(symmetry.m, symmetry.n, strict=True)
    )
    batch, k = (axes_of(modes, (a, b, out), builder.extents) for modes in symmetry[:4:3])
    p = p._replace(
        batch=batch,
        m=tuple(Axis(extent, (step, 0, down)) for extent, (down, _, step) in sides),
        n=tuple(Axis(extent, (0, step, across)) for extent, (_, across, step) in sides),
        k=ordered_for(k, A),
    )
    tile = choose_tile(p, device)
    side = min(tile.rows, tile.columns)
    tile = tile._replace(rows=side, columns=side, warps=8 if side > 64 else tile.warps)
    step = Triangle(p, tile, Shares(1, 1), symmetry.hermitian, engine=TRITON)
    shares = tile_shares(p, tile, prod(step.grid), device)
    seconds = tiled_seconds(Tiled(p, tile, shares), device) * step.grid[0] / (step.grid[0] - 1) / 2
    p, summation = into_partials(builder, p, shares)
    builder.steps.append(replace(step, product=p, shares=shares, seconds=seconds))
    if summation is not None:
        add_direct(builder, summation, device, summing=True)
