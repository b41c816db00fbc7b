"""The route through our tiled kernel: a GEMM whose m, n and k may each be several strided axes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from layoutbridge.core.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, INT32, DType, promote
from layoutbridge.engines.gpu.device import LAUNCH_SECONDS, CudaDevice, overlapped
from layoutbridge.engines.gpu.triton.combine.plan import vector_width
from layoutbridge.engines.gpu.triton.direct.plan import (
    ROUND_SECONDS,
    Shares,
    add_direct,
    fastest_stride,
    into_partials,
    ordered_for,
    share_out,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.step import Axes, Product, ProductStep, volume


class Tile(NamedTuple):
    """Operands are multiplied as ``dtype``. A ``depth`` of 1 uses outer products, for any type."""

    rows: int
    columns: int
    depth: int
    dtype: DType
    warps: int = 4
    stages: int = 3

    @property
    def run(self) -> int:
        """Enough rows to fill a sector of the result."""
        return 16 if self.dtype.itemsize <= 2 else 8


@dataclass(frozen=True, slots=True)
class Tiled(ProductStep):
    """Where ``a`` and ``out`` run along different axes of m, a tile follows each for a while.

    The last ``following_out`` axes of m then take ``tile.run`` of a tile's rows, and the other
    axes the rest.
    """

    tile: Tile
    shares: Shares
    following_out: int = 0
    kernel: ClassVar[str] = "tiled.kernel"

    def __str__(self) -> str:
        return f"{ProductStep.__str__(self)}, in tiles of {self.tile.rows}x{self.tile.columns}"


def along_k(product: Product, position: int) -> bool:
    """Whether an operand's elements are neighbours along k rather than along m or n."""
    free = product.n if position else product.m
    return fastest_stride(product.k, position) <= fastest_stride(free, position)


def out_along_m(product: Product) -> bool:
    return fastest_stride(product.m, 2) < fastest_stride(product.n, 2)


def arranged(product: Product) -> tuple[Product, int]:
    """Order each group for the tensor that gains most, and count the axes that follow ``out``."""
    p = product.swapped() if volume(product.n) > volume(product.m) else product
    a, b, out = (p.elements(i) for i in range(3))
    k = ordered_for(p.k, 0 if along_k(p, 0) or not along_k(p, 1) else 1)
    n = ordered_for(
        p.n, 1 if not along_k(p, 1) and (out_along_m(p) or b > 4 * out) and 4 * b > out else 2
    )
    m, following = ordered_for(p.m, 2), 0
    if len(m) > 1 and not along_k(p, 0) and 16 * a > out:
        by_a = ordered_for(p.m, 0)
        if not out_along_m(p):
            m = by_a
        elif by_a[-1] != m[-1]:
            following = 1 + (m[-1].extent < 8 and m[-2] != by_a[-1])
            m = (*ordered_for(m[:-following], 0), *m[-following:])
    return p._replace(m=m, n=n, k=k), following


def multiplied_as(product: Product) -> DType:
    """The narrowest type that holds both operands and that tensor cores sum in ``work``."""
    a, b, work = product.a.dtype, product.b.dtype, product.work
    if work == FLOAT32 and a.kind == b.kind == "f":
        return promote(a, b, FLOAT16) if max(a.itemsize, b.itemsize) == 1 else promote(a, b)
    return INT8 if a == b == INT8 and work == INT32 else work


def sums_in_float64(product: Product, device: CudaDevice) -> bool:
    """Whether to use float64 tensor cores. They are faster for float32 too, and more accurate."""
    # Triton cannot feed them from types narrower than float32.
    wide = min(product.a.dtype.itemsize, product.b.dtype.itemsize) >= 4
    wanted = product.work == FLOAT64 or (product.work == FLOAT32 and product.precision != "tf32")
    return wide and wanted and device.has_float64_cores


def choose_tile(product: Product, device: CudaDevice) -> Tile:
    """One of a few tiles, each the best that was measured for its class of shapes. m >= n."""
    _, m, n, k = product.sizes
    dtype = multiplied_as(product)
    wide_operands = min(product.a.dtype.itemsize, product.b.dtype.itemsize) >= 4
    if (dtype.is_exact and dtype != INT8) or (dtype == FLOAT64 and not wide_operands):
        return Tile(64, 16 if n <= 16 else 64, 1, dtype, stages=1)
    if k <= 4 and n <= 4:
        return Tile(512, 4, 1, product.work, stages=1)
    if dtype.itemsize <= 2:
        if n <= 64:
            return Tile(16 if m <= 16 else 128, 16 if n <= 16 else 64, 64, dtype)
        large = n >= 256 and k >= 256 and device.shared_bytes >= 200_000
        return Tile(128, 256, 64, dtype, warps=8) if large else Tile(128, 128, 32, dtype)
    widened = FLOAT64 if sums_in_float64(product, device) else dtype
    narrow = 8 if n <= 8 else 16
    if m <= 16:
        return Tile(8 if m <= 8 else 16, narrow, 64, widened, warps=1)
    if n <= 16:
        return Tile(64 if along_k(product, 0) else 128, narrow, 32, widened)
    if m > 64 and (n + -n % 32) <= 0.8 * (n + -n % 64):
        return Tile(128, 32, 16, widened, stages=4)
    return Tile(64, 64, 16, widened, stages=2 if k <= 32 else 3)


def add_tiled(builder: PlanBuilder, product: Product, device: CudaDevice) -> None:
    product, following = arranged(product)
    tile = choose_tile(product, device)
    count, m, n, _ = product.sizes
    programs = count * -(-m // tile.rows) * -(-n // tile.columns)
    # Widened tiles fit three or four to a multiprocessor, and more programs even that out.
    widened = tile.dtype.itemsize > product.work.itemsize and tile.columns > 16
    wanted = (8 if widened else 4) * device.multiprocessors
    shares = share_out(product, wanted // programs, tile.depth)
    step, summation = Tiled(product, tile, shares, following, engine="triton"), None
    step = replace(step, seconds=_seconds(step, device))
    if shares.number > 1:
        product, summation = into_partials(builder, product, shares)
    builder.steps.append(replace(step, product=product))
    if summation is not None:
        add_direct(builder, summation, device, summing=True)


def spread(product: Product, position: int, along: Axes) -> float:
    """How many elements are fetched for each one wanted, by loads that run along these axes."""
    buffer = product[:2][position]
    step = abs(along[-1].strides[position]) * buffer.unit if along else 0
    return max(min(step, 64) / buffer.dtype.itemsize, 1)


def _rate(step: Tiled, device: CudaDevice) -> float:
    p, tile = step.product, step.tile
    if tile.depth == 1 or (tile.dtype == FLOAT32 and p.precision != "tf32"):
        return device.scalar_rate(tile.dtype) * (0.25 if tile.depth == 1 else 0.7)
    share = 0.87 if tile.dtype != FLOAT64 else 0.85 if p.work == FLOAT64 else 1
    if tile.dtype == FLOAT64 and p.work == FLOAT32 and 2048 < step.shares.length < volume(p.k):
        # Such long runs of k stream from memory, which the card's power limit slows.
        share = 0.88
    return share * device.flop_rate(tile.dtype, p.precision)


def _seconds(step: Tiled, device: CudaDevice) -> float:
    p, tile, rate = step.product, step.tile, _rate(step, device)
    count, m, n, k = p.sizes
    cut = len(p.m) - step.following_out
    if step.following_out:
        run = volume(p.m[cut:])
        m = m // run * (run + -run % tile.run)
    nbytes, starting = float(p.nbytes), 0.0
    for i, buffer in enumerate(p[:2]):
        along = p.k if along_k(p, i) else p.n if i else p.m[:cut]
        if vector_width(buffer, i, p.axes, along, overrun=True) == 1:
            part = (tile.columns if i else tile.rows) / (tile.rows + tile.columns)
            rate /= 2.2 if buffer.dtype.itemsize <= 2 else 1 + part / 3
            # Narrow elements then pass through registers, and a large tile has none to spare.
            starting += 0.25 * (buffer.dtype.itemsize <= 2 and tile.columns > 64)
        if (fetched := spread(p, i, along)) > 1:
            # Such loads also make each tile slower to start.
            starting += 0.06
            nbytes += (fetched - 1) * p.elements(i) * buffer.dtype.itemsize
            rate /= 1 + fetched / 5 * (min(m, n) > 64)
    # Each result also passes through shared memory, and each program has a cost of its own.
    each = 0.15 if p.out.dtype.itemsize == 8 and tile.depth > 1 else 0.065
    each = 0.6 * each if tile.columns <= 16 else each + starting
    rounds = -(-min(step.shares.length, k) // tile.depth)
    each = each * 1e-9 + 2 * rounds * tile.depth / rate * device.multiprocessors
    programs = count * step.shares.number * -(-m // tile.rows) * -(-n // tile.columns)
    working = -(-programs // device.multiprocessors) * (tile.rows * tile.columns * each + 6e-8)
    moving = nbytes / device.bandwidth * (1.1 if step.following_out else 0.9)
    return LAUNCH_SECONDS + overlapped(max(working, rounds * ROUND_SECONDS), moving)
