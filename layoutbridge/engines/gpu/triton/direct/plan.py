"""The route through our direct kernel, which gives each result its own few threads.

It reads any type and any strides, and suits products that reuse little: tiny matrices, vectors
and sums.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from layoutbridge.core.integers import ceil_div, round_up
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice, overlapped
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import spread, vector_width, warp_cost
from layoutbridge.engines.gpu.triton.call import KernelCall
from layoutbridge.engines.gpu.triton.products import (
    Kernel,
    in_place,
    indexing_of,
    result_arguments,
    share_arguments,
    share_for,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axes, fastest_stride, ordered_for, volume
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.split_k import Shares, into_partials
from layoutbridge.planning.step import ProductStep

_SHORT_ROW = 256


class Lanes(NamedTuple):
    """A program sums ``depth`` terms at a time for each of ``results`` results."""

    results: int
    depth: int
    along_k: bool
    warps: int = 4


@dataclass(frozen=True, slots=True)
class Direct(ProductStep):
    """``kept`` is every axis of the result, slowest first. With ``summing``, ``b`` is not read."""

    kept: Axes
    lanes: Lanes
    shares: Shares
    summing: bool = False

    def call(self) -> KernelCall:
        p, lanes = self.product, self.lanes
        indexing = indexing_of(p, self.shares)
        # With one thread for each result, vectors would differ between a and b and cost shuffles.
        run = (
            (p.k, lanes.depth)
            if lanes.along_k
            else (self.kept, lanes.results if lanes.depth > 1 else 1)
        )
        tiles = ceil_div(volume(self.kept), lanes.results)
        arguments = (
            *result_arguments(p, (), self.kept),
            share_arguments(p, self.shares, indexing),
            indexing.group(self.kept),
            indexing.group(p.k),
            indexing.divisor(tiles),
            p.work,
            p.work.kind == "c",
            self.summing,
            lanes.results,
            lanes.depth,
            tuple((lanes.along_k, indexing.vector(i, *run)) for i in (A, B)),
            indexing.wide,
        )
        return KernelCall(
            "direct.kernel:direct", arguments, tiles * self.shares.number, lanes.warps
        )

    def __str__(self) -> str:
        p = self.product
        if self.summing:
            return f"sum {p.a.name} over {volume(p.k)} terms into {p.out.name}"
        return f"{ProductStep.__str__(self)}, {self.lanes.depth} thread(s) a result"


def add_direct(
    builder: PlanBuilder, product: Product, device: CudaDevice, *, summing: bool = False
) -> None:
    # Threads run along whichever tensor is largest.
    leader = max((OUT, A, B), key=lambda i: product.elements(i) * (1.01 if i == OUT else 1))
    source = max((A, B), key=product.elements)
    product = product._replace(k=ordered_for(product.k, source))
    k, lanes = volume(product.k), _lanes(product, source)
    order = leader if k > 16 else OUT
    programs = ceil_div(product.elements(OUT), lanes.results)
    shares = share_for(product, 8 * device.multiprocessors // programs, lanes.depth)
    # A second step costs the host more than it could save, if the device has little to do.
    alone = (
        ceil_div(k, lanes.depth) * costs.LONE_ROUND_SECONDS + 2 * product.nbytes / device.bandwidth
    )
    if alone < max(costs.TWO_STEPS_SECONDS - builder.seconds, 3 * costs.LAUNCH_SECONDS):
        shares = share_for(product, 1, lanes.depth)
    product, summation = into_partials(builder, product, shares)
    kept = ordered_for(product.kept, order)
    if k > 16 and order != OUT:
        # Results that share the large operand's elements are neighbours, so it is read once.
        kept = tuple(sorted(kept, key=lambda axis: not axis.strides[order]))
    step = Direct(product, kept, lanes, shares, summing, engine=TRITON)
    builder.steps.append(replace(step, seconds=_seconds(step, device)))
    if summation is not None:
        add_direct(builder, summation, device, summing=True)


def _lanes(product: Product, source: int) -> Lanes:
    k, results = volume(product.k), product.elements(OUT)
    kept = product.kept
    cells = 16384 // max(product.factors[source].dtype.itemsize, 4)
    if k <= 16:
        return Lanes(512 if k <= 4 else 256, 1, False)
    if fastest_stride(product.k, source) < fastest_stride(kept, source):
        buffer = product.factors[source]
        width = vector_width(buffer, source, product.axes, product.k)
        if k <= _SHORT_ROW and width * buffer.dtype.itemsize < PLAN_ALIGNMENT:
            # Each lane is then a load of its own, so few may be idle or hold registers.
            lines, depth = (128, 16) if k <= 24 else (32, 32)
            return Lanes(min(lines, cells // depth, _bucket(results)), depth, True)
        if 48 < k <= 64:
            return Lanes(min(32, _bucket(results)), 64, True)
        depth = 32 if k <= 48 else 128 if k <= 1024 else 1024
        cells //= 2 if depth == 128 and product.factors[source].dtype.itemsize == 2 else 1
        return Lanes(min(cells // depth, _bucket(results)), depth, True)
    across = min(_bucket(results), 128)
    return Lanes(across, min(cells // across, 32 if k < 1024 else cells), False)


def _bucket(extent: int) -> int:
    """One of few tile sizes, so that few shapes need a kernel of their own."""
    return 1 if extent == 1 else 4 if extent <= 4 else 16 if extent <= 32 else 128


def _seconds(step: Direct, device: CudaDevice) -> float:
    p, lanes = step.product, step.lanes
    along = p.k if lanes.along_k else step.kept
    accesses = sum(
        warp_cost(along, i, buffer)
        / (vector_width(buffer, i, p.axes, along) if lanes.depth > 1 else 1)
        for i, buffer in enumerate([p.a] if step.summing else [p.a, p.b])
    )
    results, rounds = volume(step.kept), ceil_div(min(step.shares.length, volume(p.k)), lanes.depth)
    terms = round_up(results, lanes.results) * step.shares.number * rounds * lanes.depth
    issuing = terms / 32 * accesses * (2 if p.work.kind == "c" else 1) / device.access_rate
    working = max(
        issuing * (costs.DIRECT_ONE_THREAD_ISSUING if lanes.depth == 1 else 1),
        rounds * costs.ROUND_SECONDS,
    )
    moving = costs.DIRECT_TRANSPOSING if _transposes(step) else costs.DIRECT_MOVING
    nbytes = float(p.nbytes)
    if lanes.along_k and not step.summing and p.elements(A) == p.elements(B):
        # Only one operand need lie along k, and the other's neighbours go to other programs.
        fetched = max(spread(p, i, p.k) for i in (A, B))
        nbytes *= 1 + (fetched - 1) * costs.DIRECT_CROSSED_SHARE
    return costs.LAUNCH_SECONDS + overlapped(working, moving * nbytes / device.bandwidth)


def _transposes(step: Direct) -> bool:
    """Whether a product with no sum leaves most of each line of a large operand to later tiles."""
    p, inner = step.product, step.kept
    while inner[1:] and volume(inner[1:]) >= step.lanes.results:
        inner = inner[1:]
    return not p.k and any(
        4 * p.elements(i) >= p.elements(OUT)
        and fastest_stride(inner, i) > fastest_stride(step.kept, i)
        for i in (A, B)
    )


DIRECT = Kernel("direct", in_place(add_direct))
