"""The tile that suits a product: its size, and the type in which it is multiplied."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from layoutbridge.core.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    DType,
    promote,
)
from layoutbridge.core.integers import power_of_two, round_up
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton.call import kind_of
from layoutbridge.engines.gpu.triton.products import (
    phased,
    share_for,
)
from layoutbridge.engines.gpu.triton.tiled.skew import writes_odd_rows
from layoutbridge.planning.loops import volume
from layoutbridge.planning.product import A, Product
from layoutbridge.planning.split_k import Shares


class Tile(NamedTuple):
    """Operands are multiplied as ``dtype``. A ``depth`` of 1 uses outer products, for any type.

    With ``pieces``, float32 operands are cut into so many bfloat16 tiles each.
    """

    rows: int
    columns: int
    depth: int
    dtype: DType
    warps: int = 4
    stages: int = 3
    pieces: tuple[int, int] = (0, 0)

    def sum_type(self, p: Product) -> DType:
        return max(self.dtype, p.work.component, key=lambda dtype: dtype.itemsize)

    def precision(self, p: Product) -> tuple[str, int, int, bool]:
        """Triton's name for it, the pieces, and whether those take only one round."""
        name = "tf32" if p.precision == "tf32" and self.dtype == FLOAT32 else "ieee"
        return name, *self.pieces, any(self.pieces) and volume(p.k) <= self.depth

    def how(self, p: Product, ways: tuple[tuple[bool, int], ...]) -> tuple[Any, ...]:
        """The constants of the loop over k."""
        types = self.dtype, self.sum_type(p), p.work.component
        kinds = tuple(map(kind_of, p.factors))
        return kinds, ways, *types, phased(p), self.precision(p), self.depth


def multiplied_as(product: Product) -> DType:
    """The narrowest type that holds both operands' parts and that tensor cores sum in ``work``."""
    a, b, work = (x.component for x in (product.a.dtype, product.b.dtype, product.work))
    if work == FLOAT32:
        # Both half types hold every 8-bit integer.
        a, b = (y if x.is_exact and x.itemsize == 1 else x for x, y in ((a, b), (b, a)))
    if work == FLOAT32 and a.kind == b.kind == "f":
        return promote(a, b, FLOAT16) if max(a.itemsize, b.itemsize) == 1 else promote(a, b)
    return INT8 if a == b == INT8 and work == INT32 else work


def _has_wide_operands(product: Product) -> bool:
    """Triton cannot feed float64 tensor cores from types narrower than float32."""
    return min(product.a.dtype.itemsize, product.b.dtype.itemsize) >= 4


def sums_in_float64(product: Product, device: CudaDevice) -> bool:
    """Whether to use float64 tensor cores. They are faster for float32 too, and more accurate."""
    work = product.work.component
    wanted = work == FLOAT64 or (work == FLOAT32 and product.precision != "tf32")
    return _has_wide_operands(product) and wanted and device.has_float64_cores


def pieces_for(*dtypes: DType) -> int:
    """How many bfloat16 numbers hold a float32 product of these types."""
    return min(sum(1 if x.itemsize == 1 or x == BFLOAT16 else x.itemsize for x in dtypes), 3)


def choose_tile(
    product: Product, device: CudaDevice, pieces: tuple[int, int] | None = None
) -> Tile:
    """For a product with m >= n. ``pieces`` are those of operands that are products themselves."""
    dtype, (a, b) = multiplied_as(product), product.factors
    # Cutting turns an infinity into NaN, as only a change of order may.
    if pieces is None and (a.intermediate or b.intermediate):
        pieces = pieces_for(a.dtype), pieces_for(b.dtype)
    if pieces and prod(pieces) <= 6 and product.work == dtype == FLOAT32:
        _, m, n, k = product.sizes
        rows, columns = 64 if m <= 64 or 16 < k <= 64 else 128, 16 if n <= 16 else 64
        return Tile(rows, columns, 16 if k <= 64 else 32, dtype, stages=1, pieces=pieces)
    tile, k = _real_tile(product, device, dtype), volume(product.k)
    if product.work.kind == "c":
        # Each number takes twice the registers, and is slow to fetch through shared memory.
        rows, columns = min(tile.rows, 256 if tile.depth == 1 else 32), min(tile.columns, 32)
        tile = tile._replace(warps=tile.warps if tile.depth == 1 else min(tile.warps, 2))
        return tile._replace(rows=rows, columns=columns, depth=min(tile.depth, 16), stages=1)
    if k <= max(tile.depth, 16) and tile.dtype.itemsize > 2:
        # Terms that do not exist take as long to fetch as those that do.
        depth = min(tile.depth, max(power_of_two(k), 16))
        return tile._replace(depth=depth, stages=min(tile.stages, 2))
    return tile


def _real_tile(product: Product, device: CudaDevice, dtype: DType) -> Tile:
    """One of a few tiles, each the best that was measured for its class of shapes."""
    _, m, n, k = product.sizes
    if (dtype.is_exact and dtype != INT8) or (dtype == FLOAT64 and not _has_wide_operands(product)):
        return Tile(64, 16 if n <= 16 else 64, 1, dtype, stages=1)
    if k <= 4 and n <= 4:
        return Tile(512, 4, 1, product.work.component, stages=1)
    if dtype.itemsize <= 2:
        long_rows = k >= 512 and product.along_k(A) and product.a.alignment == PLAN_ALIGNMENT
        if n <= 16 < m and product.a.dtype.itemsize == 1 and long_rows:
            return Tile(64, 16, 128, dtype)
        if writes_odd_rows(product, 128):
            return Tile(128, 64, 32, dtype)
        if n <= 64:
            return Tile(16 if m <= 16 else 128, 16 if n <= 16 else 64, 64, dtype)
        large = n >= 256 and k >= 256 and device.shared_bytes >= 200_000
        return Tile(128, 256, 64, dtype, warps=8) if large else Tile(128, 128, 32, dtype)
    widened = FLOAT64 if sums_in_float64(product, device) else dtype
    narrow = 8 if n <= 8 else 16
    if m <= 16:
        return Tile(8 if m <= 8 else 16, narrow, 64, widened, warps=1)
    if n <= 16:
        return Tile(64 if product.along_k(A) else 128, narrow, 32, widened)
    if m > 64 and round_up(n, 32) <= 0.8 * round_up(n, 64):
        return Tile(128, 32, 16, widened, stages=4)
    return Tile(64, 64, 16, widened, stages=2 if k <= 32 else 3)


def tile_shares(product: Product, tile: Tile, programs: int, device: CudaDevice) -> Shares:
    # Widened tiles fit three or four to a multiprocessor, and more programs even that out.
    widened = tile.dtype.itemsize > product.work.itemsize and tile.columns > 16
    wanted = (8 if widened else 4) * device.multiprocessors
    return share_for(product, wanted // programs, tile.depth)
