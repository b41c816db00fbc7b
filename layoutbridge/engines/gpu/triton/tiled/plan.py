"""The route through our tiled kernel: a GEMM whose m, n and k may each be several strided axes."""

from __future__ import annotations

from dataclasses import replace
from math import inf

from layoutbridge.core.integers import ceil_div, power_of_two
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import (
    SECTOR_BYTES,
    contiguous_run,
)
from layoutbridge.engines.gpu.triton.direct.plan import add_direct
from layoutbridge.engines.gpu.triton.products import (
    Kernel,
    in_place,
)
from layoutbridge.engines.gpu.triton.tiled.skew import writes_odd_rows
from layoutbridge.engines.gpu.triton.tiled.step import Tiled, tiled_seconds
from layoutbridge.engines.gpu.triton.tiled.tiles import Tile, choose_tile, tile_shares
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ordered_for, volume
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.split_k import into_partials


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


TILED = Kernel("tiled", in_place(add_tiled), likes_tidy=True)
