"""The route through our kernel for short sums, whose cost is that of writing a large result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from layoutbridge.core.dtypes import FLOAT32, FLOAT64
from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice, overlapped
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import (
    SECTOR_BYTES,
    contiguous_run,
    spread,
    vector_width,
)
from layoutbridge.engines.gpu.triton.call import Integer, KernelCall
from layoutbridge.engines.gpu.triton.products import (
    Kernel,
    in_place,
    indexing_of,
    phased,
    real_products,
    result_arguments,
    ways_of,
)
from layoutbridge.engines.gpu.triton.tiled.tiles import Tile, sums_in_float64
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ordered_for
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.split_k import Shares
from layoutbridge.planning.step import ProductStep

# Longer sums fill the registers, and the tiled kernel is as fast on them.
_MAX_K = {FLOAT32: 48, FLOAT64: 32}
_MAX_ROUNDS = 16


@dataclass(frozen=True, slots=True)
class ShortK(ProductStep):
    """The result runs along n. Each program writes ``length`` rows of one tile's columns."""

    tile: Tile
    length: int

    def call(self) -> KernelCall:
        p, tile = self.product, self.tile
        count, m, n, k = p.sizes
        indexing = indexing_of(p, Shares(1, k))
        grid = ceil_div(n, tile.columns), ceil_div(m, self.length)
        arguments = (
            *result_arguments(p, p.m, p.n),
            *map(indexing.group, (p.batch, p.m, p.n, p.k)),
            tuple(map(indexing.divisor, grid)),
            Integer(self.length, indexing.wide),
            p.work,
            phased(p),
            ways_of(p, indexing, p.m, (), (tile.rows, 1, tile.columns, tile.depth)),
            tile.rows,
            tile.columns,
            tile.depth,
            ceil_div(k, tile.depth),
            indexing.wide,
        )
        return KernelCall(
            "short_k.kernel:short_k", arguments, count * prod(grid), tile.warps, tile.stages
        )

    def __str__(self) -> str:
        return f"{ProductStep.__str__(self)}, sweeping {self.product.a.name}"


def add_short_k(builder: PlanBuilder, product: Product, device: CudaDevice) -> None:
    p = product.swapped() if product.out_along_m else product
    count, m, n, k = p.sizes
    if not sums_in_float64(p, device) or k > _MAX_K.get(p.work, _MAX_K[FLOAT64]):
        raise NotApplicable("this is no short sum for float64 tensor cores")
    p = p._replace(m=ordered_for(p.m, OUT), n=ordered_for(p.n, OUT), k=ordered_for(p.k, A))
    tile = Tile(32, 128 if k <= 32 and -n % 128 <= n // 16 else 64, 16, FLOAT64)
    if p.work.kind == "c":
        tile = tile._replace(columns=32)
    down, across = ceil_div(m, tile.rows), count * ceil_div(n, tile.columns)
    # Long sweeps pay for keeping b, but there must be programs enough to fill the device.
    rounds = min(max(down * across // (8 * device.multiprocessors), 1), _MAX_ROUNDS, down)
    step = ShortK(p, tile, rounds * tile.rows, engine=TRITON)
    builder.steps.append(replace(step, seconds=_seconds(step, device)))


def _seconds(step: ShortK, device: CudaDevice) -> float:
    p, tile = step.product, step.tile
    count, m, n, k = p.sizes
    rounds = step.length // tile.rows
    results = count * round_up(m, tile.rows) * round_up(n, tile.columns)
    computing = 2 * results * round_up(k, tile.depth) * real_products(p) / device.flop_rate(FLOAT64)
    computing *= (
        costs.SHORT_K_DOUBLE_COMPUTING
        if p.work.component == FLOAT64
        else costs.SHORT_K_SINGLE_COMPUTING
    )
    if vector_width(p.out, OUT, p.axes, p.n) == 1:
        computing += results * costs.SHORT_K_UNVECTORISED_RESULT_SECONDS / device.multiprocessors
    if (run := contiguous_run(p.n, OUT)) < n and run * p.out.dtype.itemsize < SECTOR_BYTES:
        pieces = count * m * n / run
        computing += pieces * costs.TILED_SCATTERED_RESULT_SECONDS / device.multiprocessors
    # b is read once a sweep and a in every round, and both are slow to gather from far apart.
    a_along, b_along = (p.k if p.along_k(i) else free for i, free in enumerate((p.m, p.n)))
    slowdown = costs.SHORT_K_SPREAD_A if spread(p, A, a_along) > 1 else 1
    slowdown += (
        costs.SHORT_K_SPREAD_B if spread(p, B, b_along) > 1 else costs.SHORT_K_LOADING_B
    ) / rounds
    slowdown *= costs.SHORT_K_COMPLEX64 if p.work == "complex64" else 1
    moving = p.nbytes / device.bandwidth
    return costs.LAUNCH_SECONDS + 4 * costs.ROUND_SECONDS + slowdown * overlapped(computing, moving)


SHORT_K = Kernel("short_k", in_place(add_short_k), likes_tidy=True)
