"""The route through our kernel for short sums, whose cost is that of writing a large result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from layoutbridge.dtypes import FLOAT64
from layoutbridge.errors import BackendError
from layoutbridge.planning.cuda_device import LAUNCH_SECONDS, CudaDevice, overlapped
from layoutbridge.planning.direct import ordered_for
from layoutbridge.planning.draft import Draft
from layoutbridge.planning.steps import Contract, Product
from layoutbridge.planning.tiled import Tile, out_along_m, sums_in_float64

MAX_K = 48
_TILE = Tile(32, 64, 16, FLOAT64)
_TILES = 16


@dataclass(frozen=True, slots=True)
class Swept(Contract):
    """The result runs along n. Each program writes ``length`` rows of one tile's columns."""

    tile: Tile
    length: int
    kernel: ClassVar[str] = "swept"

    def __str__(self) -> str:
        return f"{Contract.__str__(self)}, sweeping {self.product.a.name}"


def add_swept(draft: Draft, product: Product, device: CudaDevice) -> None:
    p, tile = product.swapped() if out_along_m(product) else product, _TILE
    count, m, n, k = p.sizes
    if k > MAX_K or not sums_in_float64(p, device):
        raise BackendError("This is no short sum on float64 tensor cores.")
    p = p._replace(m=ordered_for(p.m, 2), n=ordered_for(p.n, 2), k=ordered_for(p.k, 0))
    results = count * (m + -m % tile.rows) * (n + -n % tile.columns)
    computing = 2 * results * (k + -k % tile.depth) / device.flop_rate(FLOAT64)
    seconds = LAUNCH_SECONDS + overlapped(1.2 * computing, p.nbytes / device.bandwidth)
    draft.steps.append(Swept(p, tile, _TILES * tile.rows, engine="triton", seconds=seconds))
