"""The route through our tiled kernel: a GEMM whose m, n and k may each be several strided axes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf, prod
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
from layoutbridge.core.integers import ceil_div, power_of_two, round_up
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice, overlapped
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import (
    SECTOR_BYTES,
    contiguous_run,
    scatter,
    spread,
    vector_width,
)
from layoutbridge.engines.gpu.triton.call import KernelCall, kind_of
from layoutbridge.engines.gpu.triton.direct.plan import add_direct
from layoutbridge.engines.gpu.triton.products import (
    Kernel,
    banded,
    in_place,
    indexing_of,
    phased,
    real_products,
    result_arguments,
    share_arguments,
    share_for,
    ways_of,
)
from layoutbridge.engines.gpu.triton.tiled.skew import Skew, skew_of, writes_odd_rows
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import fastest_stride, ordered_for, volume
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.split_k import Shares, into_partials
from layoutbridge.planning.step import ProductStep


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

    def precision(self, p: Product) -> tuple[str, int, int]:
        return "tf32" if p.precision == "tf32" and self.dtype == FLOAT32 else "ieee", *self.pieces

    def how(self, p: Product, ways: tuple[tuple[bool, int], ...]) -> tuple[Any, ...]:
        """The constants of the loop over k."""
        types = self.dtype, self.sum_type(p), p.work.component
        kinds = tuple(map(kind_of, p.factors))
        return kinds, ways, *types, phased(p), self.precision(p), self.depth


@dataclass(frozen=True, slots=True)
class Tiled(ProductStep):
    """Where ``a`` and ``out`` run along different axes of m, a tile follows each for a while.

    The last ``following_out`` axes of m then take ``run`` of a tile's rows, and the other
    axes the rest.
    """

    tile: Tile
    shares: Shares
    following_out: int = 0
    run: int = 1

    @property
    def skew(self) -> Skew:
        return skew_of(self.product, *self.tile[:3])

    def call(self) -> KernelCall:
        p, tile = self.product, self.tile
        indexing = indexing_of(p, self.shares)
        cut = len(p.m) - self.following_out
        m, run = p.m[:cut], p.m[cut:]
        side = self.run
        rows = tile.rows // side
        runs, (apart, of_out) = ceil_div(volume(run), side), self.skew
        # Matrices that share sectors are multiplied at the same time.
        near = volume(p.batch[-1:]) if interleaves(p) else 1
        grid = (
            near,
            *banded(
                ceil_div(volume(m), rows * apart) * apart * runs,
                ceil_div(volume(p.n) + of_out * (apart - 1), tile.columns),
            ),
            volume(p.batch) // near,
        )
        ways = self.skew.ways(ways_of(p, indexing, m, run, (rows, side, tile.columns, tile.depth)))
        ends = tile._replace(depth=32 // tile.dtype.itemsize).how(p, ((True, 1), *ways[1:]))
        skew = (apart, of_out, ends) if apart > 1 and not of_out else (apart, of_out)
        arguments = (
            *result_arguments(p, p.m, p.n),
            share_arguments(p, self.shares, indexing),
            *map(indexing.group, (p.batch, m, run, p.n, p.k)),
            tuple(map(indexing.divisor, (*grid, runs))),
            tile.how(p, ways),
            skew,
            rows,
            side,
            tile.columns,
            indexing.wide,
        )
        return KernelCall(
            "tiled.kernel:tiled",
            arguments,
            self.shares.number * prod(grid),
            tile.warps,
            tile.stages,
        )

    def __str__(self) -> str:
        tile = f"{self.tile.rows}x{self.tile.columns}"
        alike = " whose rows are misaligned alike" * (self.skew.apart > 1)
        return f"{ProductStep.__str__(self)}, in tiles of {tile}{alike}"


def interleaves(p: Product) -> bool:
    """Whether the batch's last axis is the fastest of any tensor."""
    return bool(p.batch) and any(
        abs(p.batch[-1].strides[i]) == fastest_stride(p.axes, i) for i in (A, B, OUT)
    )


def arranged(product: Product) -> tuple[Product, int]:
    """Order each group for the tensor that gains most, and count the axes that follow ``out``."""
    p = product.swapped() if volume(product.n) > volume(product.m) else product
    p = p.swapped() if writes_odd_rows(p.swapped(), 128) else p
    a, b, out = (p.elements(i) for i in (A, B, OUT))
    k = ordered_for(p.k, A if p.along_k(A) or not p.along_k(B) else B)
    n = ordered_for(
        p.n, B if not p.along_k(B) and (p.out_along_m or b > 4 * out) and 4 * b > out else OUT
    )
    m, following = ordered_for(p.m, OUT), 0
    if len(m) > 2 and max(axis.extent for axis in (*m[-2:], *ordered_for(m, A)[-2:])) < 8:
        # Short axes take turns, so that a tile holds the fastest of both tensors.
        m = tuple(sorted(m, key=lambda x: -min(abs(x.strides[A]) or inf, abs(x.strides[OUT]))))
    elif len(m) > 1 and not p.along_k(A) and 16 * a > out:
        by_a = ordered_for(p.m, A)
        if not p.out_along_m:
            m = by_a
        elif by_a[-1] != m[-1]:
            following = 1 + (m[-1].extent < 8 and m[-2] != by_a[-1])
            m = (*ordered_for(m[:-following], A), *m[-following:])
    return p._replace(m=m, n=n, k=k), following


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
        rows, columns = 64 if m <= 64 else 128, 16 if n <= 16 else 64
        stages = 1 if writes_odd_rows(product, rows) else 3
        return Tile(rows, columns, 16 if k <= 64 else 32, dtype, stages=stages, pieces=pieces)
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


def add_tiled(builder: PlanBuilder, product: Product, device: CudaDevice) -> None:
    product, following = arranged(product)
    tile = choose_tile(product, device)
    count, m, n, _ = product.sizes
    programs = count * ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
    shares = tile_shares(product, tile, programs, device)
    step = Tiled(product, tile, shares, following, _run(product, tile, following), engine=TRITON)
    step = replace(step, seconds=tiled_seconds(step, device))
    product, summation = into_partials(builder, product, shares)
    builder.steps.append(replace(step, product=product))
    if summation is not None:
        add_direct(builder, summation, device, summing=True)


def _run(p: Product, tile: Tile, following: int) -> int:
    """Enough rows to fill a sector of the result, and more if a large one's runs straddle them."""
    size, run = p.out.dtype.itemsize, 16 if tile.dtype.itemsize <= 2 else 8
    if contiguous_run(p.m, OUT) * size % SECTOR_BYTES and 4 * p.elements(OUT) * size > p.nbytes:
        run = min(16 if size < 8 else 32, max(power_of_two(volume(p.m[-following:]) // 2), run))
    return min(run, tile.rows // 4) if following else 1


def tile_shares(product: Product, tile: Tile, programs: int, device: CudaDevice) -> Shares:
    # Widened tiles fit three or four to a multiprocessor, and more programs even that out.
    widened = tile.dtype.itemsize > product.work.itemsize and tile.columns > 16
    wanted = (8 if widened else 4) * device.multiprocessors
    return share_for(product, wanted // programs, tile.depth)


def _rate(step: Tiled, device: CudaDevice) -> float:
    p, tile = step.product, step.tile
    if tile.pieces[0]:
        return costs.TILED_PIECES_EFFICIENCY * device.flop_rate(BFLOAT16) / prod(tile.pieces)
    if tile.depth == 1 or (tile.dtype == FLOAT32 and p.precision != "tf32"):
        return device.scalar_rate(tile.dtype) * (
            costs.TILED_OUTER_EFFICIENCY if tile.depth == 1 else costs.TILED_SINGLE_EFFICIENCY
        )
    share = costs.TILED_DOUBLE_EFFICIENCY if p.work.component == FLOAT64 else 1
    share = share if tile.dtype == FLOAT64 else costs.TILED_TENSOR_EFFICIENCY
    if tile.dtype == FLOAT64 and p.work == FLOAT32 and 2048 < step.shares.length < volume(p.k):
        # Such long runs of k stream from memory, which the card's power limit slows.
        share = costs.TILED_STREAMING_EFFICIENCY
    return share * device.flop_rate(tile.dtype, p.precision)


def _straddling(p: Product) -> float:
    """The partial sectors for each result, where short runs lie far apart."""
    along = p.m if p.out_along_m else p.n
    run, size = contiguous_run(along, OUT), p.out.dtype.itemsize
    if run == volume(along) or run * size % SECTOR_BYTES == 0 or run * size > 4 * SECTOR_BYTES:
        return 0
    if run * size < SECTOR_BYTES:
        near = [x for x in along if run <= abs(x.strides[OUT]) < SECTOR_BYTES // size]
        return 0 if near or len(along) < 3 else 1 / run / 4
    return 2 / run if size <= 2 else 0


def tiled_seconds(step: Tiled, device: CudaDevice, tiles: int | None = None) -> float:
    """``tiles`` are those of each matrix, if not all are computed."""
    p, tile, rate = step.product, step.tile, _rate(step, device) / real_products(step.product)
    if p.work.kind == "c":
        rate *= costs.TILED_COMPLEX_EFFICIENCY if tile.depth > 1 else costs.TILED_COMPLEX_OUTER_GAIN
    count, m, n, k = p.sizes
    cut = len(p.m) - step.following_out
    if step.following_out:
        run = volume(p.m[cut:])
        m = m // run * round_up(run, step.run)
    nbytes, starting, waiting = float(p.nbytes), 0.0, 0.0
    for i, buffer in enumerate(p.factors):
        along = p.k if p.along_k(i) else p.n if i else p.m[:cut]
        width = vector_width(buffer, i, p.axes, along, overrun=True)
        if (skew := step.skew).apart > 1 and not skew.of_out:
            width = skew.apart if i == A else 1 if p.along_k(B) else width
        if width == 1:
            part = (tile.columns if i else tile.rows) / (tile.rows + tile.columns)
            wide = 1 + part * costs.TILED_UNVECTORISED_WIDE
            rate /= costs.TILED_UNVECTORISED_NARROW if buffer.dtype.itemsize <= 2 else wide
            # Narrow elements then pass through registers, and a large tile has none to spare.
            waiting += costs.TILED_UNFETCHED_MOVING * part * (buffer.dtype.itemsize <= 2)
            starting += costs.TILED_SPILLING_SECONDS * (
                buffer.dtype.itemsize <= 2 and tile.columns > 64
            )
        if (fetched := max(spread(p, i, along), scatter(buffer, i, along))) > 1:
            # Such loads also make each tile slower to start.
            starting += costs.TILED_GATHERING_SECONDS
            nbytes += (fetched - 1) * p.elements(i) * buffer.dtype.itemsize
            rate /= 1 + fetched * costs.TILED_SPREAD * (min(m, n) > 64)
    # Each result also passes through shared memory, and each program has a cost of its own.
    wide = p.out.dtype.itemsize >= 8 and tile.depth > 1
    each = costs.TILED_WIDE_RESULT_SECONDS if wide else costs.TILED_RESULT_SECONDS
    each = costs.TILED_NARROW_TILE_SHARE * each if tile.columns <= 16 else each + starting
    rounds = ceil_div(min(step.shares.length, k), tile.depth)
    each += 2 * rounds * tile.depth / rate * device.multiprocessors
    tiles = tiles or ceil_div(m, tile.rows) * ceil_div(n, tile.columns)
    programs = count * step.shares.number * tiles
    program = tile.rows * tile.columns * each + costs.TILED_PROGRAM_SECONDS
    if tile.dtype.itemsize > 2 and tile.depth > 1:
        cells = (tile.rows + tile.columns) * tile.depth + tile.rows * tile.columns
        program = max(program, cells * costs.TILED_CELL_SECONDS * (tile.columns <= 16))
    working = ceil_div(programs, device.multiprocessors) * program
    if interleaves(p) and fastest_stride((*p.m, *p.n), OUT) * p.out.unit >= 32:
        working += count * m * n * costs.TILED_SCATTERED_RESULT_SECONDS / device.multiprocessors
    elif not step.following_out:
        working += (
            count
            * m
            * n
            * _straddling(p)
            * costs.TILED_SCATTERED_RESULT_SECONDS
            / device.multiprocessors
        )
    slowdown = costs.TILED_TURNED_MOVING if step.following_out else costs.TILED_MOVING
    if n == 1 and tile.dtype.itemsize > p.a.dtype.itemsize > 2:
        slowdown = costs.TILED_VECTOR_MOVING
    moving = (slowdown + waiting) * nbytes / device.bandwidth
    return costs.LAUNCH_SECONDS + overlapped(max(working, rounds * costs.ROUND_SECONDS), moving)


TILED = Kernel("tiled", in_place(add_tiled), likes_tidy=True)
