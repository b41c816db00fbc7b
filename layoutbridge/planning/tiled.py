"""The route through our tiled kernel: a GEMM whose m, n and k may each be several strided axes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from layoutbridge.dtypes import FLOAT32, INT8, INT32, DType
from layoutbridge.planning.cuda_device import LAUNCH_SECONDS, CudaDevice
from layoutbridge.planning.direct import (
    Shares,
    add_direct,
    fastest_stride,
    into_partials,
    ordered_for,
    share_out,
)
from layoutbridge.planning.draft import Draft
from layoutbridge.planning.steps import Axis, Contract, Product, volume


class Tile(NamedTuple):
    """Operands are multiplied as ``dtype``. A ``depth`` of 1 uses outer products, for any type."""

    rows: int
    columns: int
    depth: int
    dtype: DType
    warps: int = 4
    stages: int = 3
    run: int = 8


@dataclass(frozen=True, slots=True)
class Tiled(Contract):
    """Where ``a`` and ``out`` run along different axes of m, a tile follows each for a while.

    The last ``following_out`` axes of m then take ``tile.run`` of a tile's rows, and the other
    axes the rest.
    """

    tile: Tile
    shares: Shares
    following_out: int = 0
    kernel: ClassVar[str] = "tiled"

    def __str__(self) -> str:
        return f"{Contract.__str__(self)}, in tiles of {self.tile.rows}x{self.tile.columns}"


def swapped(product: Product) -> Product:
    """The same product with ``a`` and ``b`` exchanged."""
    batch, m, n, k = (
        tuple(Axis(extent, (b, a, out)) for extent, (a, b, out) in axes)
        for axes in (product.batch, product.m, product.n, product.k)
    )
    return product._replace(a=product.b, b=product.a, batch=batch, m=n, n=m, k=k)


def along_k(product: Product, position: int) -> bool:
    """Whether an operand's elements are neighbours along k rather than along m or n."""
    free = product.n if position else product.m
    return fastest_stride(product.k, position) <= fastest_stride(free, position)


def out_along_m(product: Product) -> bool:
    return fastest_stride(product.m, 2) < fastest_stride(product.n, 2)


def arranged(product: Product) -> tuple[Product, int]:
    """Order each group for the tensor that gains most, and count the axes that follow ``out``."""
    p = swapped(product) if volume(product.n) > volume(product.m) else product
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
    a, b, work = product.a.dtype, product.b.dtype, product.work
    if (
        a == b
        and (a.accumulator == work or (a, work) == (INT8, INT32))
        and a.itemsize > (a.kind == "f")
    ):
        return a
    return work


def choose_tile(product: Product, device: CudaDevice) -> Tile:
    _, m, n, _ = product.sizes
    dtype = multiplied_as(product)
    columns = 16 if n <= 16 else 32 if n <= 32 else 64
    rows = 16 if m <= 16 else 64 if m <= 64 else 128
    if dtype.is_exact and dtype != INT8:
        return Tile(min(rows, 64), columns, 1, dtype, stages=1)
    return Tile(rows, columns, 32 if dtype.itemsize > 2 else 64, dtype)


def add_tiled(draft: Draft, product: Product, device: CudaDevice, tile: Tile | None = None) -> None:
    product, following = arranged(product)
    tile = tile or choose_tile(product, device)
    count, m, n, _ = product.sizes
    programs = count * -(-m // tile.rows) * -(-n // tile.columns)
    shares = share_out(product, 4 * device.multiprocessors // programs, tile.depth)
    seconds, summation = _seconds(product, tile, device), None
    if shares.number > 1:
        product, summation = into_partials(draft, product, shares)
    draft.steps.append(Tiled(product, tile, shares, following, engine="triton", seconds=seconds))
    if summation is not None:
        add_direct(draft, summation, device, summing=True)


def _seconds(product: Product, tile: Tile, device: CudaDevice) -> float:
    count, m, n, k = product.sizes
    flops = 2 * count * (m + -m % tile.rows) * (n + -n % tile.columns) * (k + -k % tile.depth)
    rate = device.flop_rate(FLOAT32 if tile.depth == 1 else tile.dtype, product.precision)
    return LAUNCH_SECONDS + max(flops / (0.6 * rate), 1.2 * product.nbytes / device.bandwidth)
