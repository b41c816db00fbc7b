"""The route through our kernel for short sums, whose cost is that of writing a large result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from layoutbridge.core.dtypes import FLOAT32, FLOAT64
from layoutbridge.engines.gpu.device import LAUNCH_SECONDS, CudaDevice, overlapped
from layoutbridge.engines.gpu.triton.combine.plan import vector_width
from layoutbridge.engines.gpu.triton.direct.plan import ROUND_SECONDS, ordered_for
from layoutbridge.engines.gpu.triton.tiled.plan import (
    Tile,
    along_k,
    out_along_m,
    spread,
    sums_in_float64,
)
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.step import Product, ProductStep

# Longer sums fill the registers, and the tiled kernel is as fast on them.
_MAX_K = {FLOAT32: 48, FLOAT64: 32}
_MAX_ROUNDS = 16


@dataclass(frozen=True, slots=True)
class ShortK(ProductStep):
    """The result runs along n. Each program writes ``length`` rows of one tile's columns."""

    tile: Tile
    length: int
    kernel: ClassVar[str] = "short_k.kernel"

    def __str__(self) -> str:
        return f"{ProductStep.__str__(self)}, sweeping {self.product.a.name}"


def add_short_k(builder: PlanBuilder, product: Product, device: CudaDevice) -> None:
    p = product.swapped() if out_along_m(product) else product
    count, m, n, k = p.sizes
    if not sums_in_float64(p, device) or k > _MAX_K[p.work]:
        raise BackendError("This is no short sum for float64 tensor cores.")
    p = p._replace(m=ordered_for(p.m, 2), n=ordered_for(p.n, 2), k=ordered_for(p.k, 0))
    tile = Tile(32, 128 if k <= 32 and -n % 128 <= n // 16 else 64, 16, FLOAT64)
    down, across = -(-m // tile.rows), count * -(-n // tile.columns)
    # Long sweeps pay for keeping b, but there must be programs enough to fill the device.
    rounds = min(max(down * across // (8 * device.multiprocessors), 1), _MAX_ROUNDS, down)
    step = ShortK(p, tile, rounds * tile.rows, engine="triton")
    builder.steps.append(replace(step, seconds=_seconds(step, device)))


def _seconds(step: ShortK, device: CudaDevice) -> float:
    p, tile = step.product, step.tile
    count, m, n, k = p.sizes
    rounds = step.length // tile.rows
    results = count * (m + -m % tile.rows) * (n + -n % tile.columns)
    computing = 2 * results * (k + -k % tile.depth) / device.flop_rate(FLOAT64)
    computing *= 1.45 if p.work == FLOAT64 else 1.1
    if vector_width(p.out, 2, p.axes, p.n) == 1:
        computing += results * 4e-11 / device.multiprocessors
    # b is read once a sweep and a in every round, and both are slow to gather from far apart.
    a_along, b_along = (p.k if along_k(p, i) else free for i, free in enumerate((p.m, p.n)))
    slowdown = 1.6 if spread(p, 0, a_along) > 1 else 1
    slowdown += (2.5 if spread(p, 1, b_along) > 1 else 0.4) / rounds
    moving = p.nbytes / device.bandwidth
    return LAUNCH_SECONDS + 4 * ROUND_SECONDS + slowdown * overlapped(computing, moving)
