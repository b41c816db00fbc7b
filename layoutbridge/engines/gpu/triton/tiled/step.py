"""A product on the tiled kernel: its arguments, and the time that it takes."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from layoutbridge.core.dtypes import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
)
from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice, overlapped
from layoutbridge.engines.gpu.triton.access import (
    SECTOR_BYTES,
    contiguous_run,
    scatter,
    spread,
    straddled_lines,
    vector_width,
)
from layoutbridge.engines.gpu.triton.call import KernelCall
from layoutbridge.engines.gpu.triton.products import (
    banded,
    indexing_of,
    real_products,
    result_arguments,
    share_arguments,
    ways_of,
)
from layoutbridge.engines.gpu.triton.tiled.skew import Skew, skew_of
from layoutbridge.engines.gpu.triton.tiled.tiles import Tile
from layoutbridge.planning.loops import fastest_stride, volume
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.split_k import Shares
from layoutbridge.planning.step import ProductStep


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
        runs, (apart, of_out) = ceil_div(volume(run), side), (skew := self.skew)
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
        ways = skew.ways(ways_of(p, indexing, m, run, (rows, side, tile.columns, tile.depth)))
        ends = []
        if skew.of_a:
            ends = [tile._replace(depth=32 // tile.dtype.itemsize).how(p, ((True, 1), *ways[1:]))]
        arguments = (
            *result_arguments(p, p.m, p.n),
            share_arguments(p, self.shares, indexing),
            *map(indexing.group, (p.batch, m, run, p.n, p.k)),
            tuple(map(indexing.divisor, (*grid, runs))),
            tile.how(p, ways),
            (apart, of_out, *ends),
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
    if interleaves(p) and fastest_stride((*p.m, *p.n), OUT) * p.out.unit >= SECTOR_BYTES:
        return 1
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
    nbytes, starting, waiting, skew = float(p.nbytes), 0.0, 0.0, step.skew
    for i, buffer in enumerate(p.factors):
        along = p.k if p.along_k(i) else p.n if i else p.m[:cut]
        width = vector_width(buffer, i, p.axes, along, overrun=True)
        if skew.of_a:
            width = skew.apart if i == A else 1 if p.along_k(B) else width
        if width == 1 and tile.pieces[0]:
            # Pieces are cut in registers, so nothing would be fetched ahead in any case.
            rate /= costs.TILED_UNVECTORISED_PIECES
        elif width == 1:
            part = (tile.columns if i else tile.rows) / (tile.rows + tile.columns)
            wide = 1 + part * costs.TILED_UNVECTORISED_WIDE
            rate /= costs.TILED_UNVECTORISED_NARROW if buffer.dtype.itemsize <= 2 else wide
            # Narrow elements then pass through registers, and a large tile has none to spare.
            waiting += costs.TILED_UNFETCHED_MOVING * part * (buffer.dtype.itemsize <= 2)
            starting += costs.TILED_SPILLING_SECONDS * (
                buffer.dtype.itemsize <= 2 and tile.columns > 64
            )
        elif tile.dtype.itemsize <= 2 and tile.columns > 64:
            rate /= (1 + costs.TILED_STRADDLED_LINES * straddled_lines(buffer, i, p.axes)) ** 0.5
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
    partial = 0 if step.following_out else count * m * n * _straddling(p)
    working += partial * costs.TILED_SCATTERED_RESULT_SECONDS / device.multiprocessors
    slowdown = costs.TILED_TURNED_MOVING if step.following_out else costs.TILED_MOVING
    if n == 1 and tile.dtype.itemsize > p.a.dtype.itemsize > 2:
        slowdown = costs.TILED_VECTOR_MOVING
    moving = (slowdown + waiting) * nbytes / device.bandwidth
    return costs.LAUNCH_SECONDS + overlapped(max(working, rounds * costs.ROUND_SECONDS), moving)
