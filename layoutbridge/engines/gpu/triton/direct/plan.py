"""The route through our direct kernel, which gives each result its own few threads.

It reads any type and any strides, and suits products that reuse little: tiny matrices, vectors
and sums.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from layoutbridge.core.dtypes import INT32, DType
from layoutbridge.engines.gpu.device import LAUNCH_SECONDS, CudaDevice, overlapped
from layoutbridge.engines.gpu.triton.combine.plan import vector_width, warp_cost
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.modes import fold
from layoutbridge.planning.step import ONE, Axes, Axis, Product, ProductStep, volume

# Partial sums count as workspace, and stay well within its limit.
_PARTIALS_BYTES = 16 << 20
# One trip of a loop that waits for memory.
ROUND_SECONDS = 3e-7


class Shares(NamedTuple):
    """k is cut into ``number`` runs of ``length``, whose sums land ``stride`` elements apart."""

    number: int
    length: int
    stride: int = 0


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
    kernel: ClassVar[str] = "direct.kernel"

    def __str__(self) -> str:
        p = self.product
        if self.summing:
            return f"sum {p.a.name} over {volume(p.k)} terms into {p.out.name}"
        return f"{ProductStep.__str__(self)}, {self.lanes.depth} thread(s) a result"


def kernel_type(work: DType) -> DType:
    """Narrow integers wrap alike whether they are summed in 32 bits or in their own."""
    return INT32 if work.is_exact and work.itemsize < 4 else work.accumulator


def fastest_stride(axes: Axes, position: int) -> float:
    return min((abs(a.strides[position]) or 2**63 for a in axes), default=float("inf"))


def ordered_for(axes: Axes, position: int) -> Axes:
    """Slowest first in one buffer, with the axes that it lacks first of all."""
    return tuple(sorted(axes, key=lambda axis: -(abs(axis.strides[position]) or 2**63)))


def share_out(product: Product, wanted: int, depth: int) -> Shares:
    """Cut k into at most ``wanted`` runs, each a multiple of ``depth`` terms."""
    k, results = volume(product.k), product.elements(2)
    room = _PARTIALS_BYTES // (results * product.work.itemsize)
    count = max(min(wanted, room, k // (4 * depth)), 1)
    length = -(-k // count)
    length += -length % max(depth, 16)
    return Shares(-(-k // length), length, results) if length < k else Shares(1, length)


def into_partials(
    builder: PlanBuilder, product: Product, shares: Shares
) -> tuple[Product, Product]:
    """A product that writes one compact partial sum for each share, and their summation."""
    partials = builder.reserve("partial sums", product.work, shares.number * shares.stride)
    compact, stride = {}, 1
    for axis in reversed(ordered_for((*product.batch, *product.m, *product.n), 2)):
        compact[axis] = stride
        stride *= axis.extent
    batch, m, n = (
        tuple(Axis(axis.extent, (*axis.strides[:2], compact[axis])) for axis in axes)
        for axes in (product.batch, product.m, product.n)
    )
    first = product._replace(out=partials, c=None, batch=batch, m=m, n=n, alpha=ONE, beta=ONE)
    kept = fold(Axis(axis.extent, (compact[axis], 0, axis.strides[2])) for axis in compact)
    summed = (Axis(shares.number, (shares.stride, 0, 0)),)
    return first, product._replace(a=partials, b=partials, batch=(), m=kept, n=(), k=summed)


def add_direct(
    builder: PlanBuilder, product: Product, device: CudaDevice, *, summing: bool = False
) -> None:
    # Threads run along whichever tensor is largest.
    leader = max((2, 0, 1), key=lambda i: product.elements(i) * (1.01 if i == 2 else 1))
    source = 0 if product.elements(0) >= product.elements(1) else 1
    product = product._replace(k=ordered_for(product.k, source))
    results, k = product.elements(2), volume(product.k)
    order = leader if k > 16 else 2
    lanes = _lanes(product, source, device)
    programs = -(-results // lanes.results)
    shares = share_out(product, 8 * device.multiprocessors // programs, lanes.depth)
    summation = None
    if shares.number > 1:
        product, summation = into_partials(builder, product, shares)
    kept = ordered_for((*product.batch, *product.m, *product.n), order)
    if k > 16 and order != 2:
        # Results that share the large operand's elements are neighbours, so it is read once.
        kept = tuple(sorted(kept, key=lambda axis: not axis.strides[order]))
    step = Direct(product, kept, lanes, shares, summing, engine="triton")
    builder.steps.append(replace(step, seconds=_seconds(step, device)))
    if summation is not None:
        add_direct(builder, summation, device, summing=True)


def _lanes(product: Product, source: int, device: CudaDevice) -> Lanes:
    k, results = volume(product.k), product.elements(2)
    kept = (*product.batch, *product.m, *product.n)
    cells = 16384 // max(product[source].dtype.itemsize, 4)  # type: ignore[union-attr]
    if k <= 16:
        return Lanes(512, 1, False)
    if fastest_stride(product.k, source) < fastest_stride(kept, source):
        depth = 32 if k <= 48 else 128 if k <= 1024 else 1024
        return Lanes(min(cells // depth, _bucket(results)), depth, True)
    across = min(_bucket(results), 128)
    return Lanes(across, min(cells // across, 32 if k < 1024 else cells), False)


def _bucket(extent: int) -> int:
    """One of few tile sizes, so that few shapes need a kernel of their own."""
    return 1 if extent == 1 else 16 if extent <= 32 else 128


def _seconds(step: Direct, device: CudaDevice) -> float:
    p, lanes = step.product, step.lanes
    along = p.k if lanes.along_k else step.kept
    accesses = sum(
        warp_cost(along, i, buffer)
        / (vector_width(buffer, i, p.axes, along) if lanes.depth > 1 else 1)
        for i, buffer in enumerate([p.a] if step.summing else [p.a, p.b])
    )
    results, rounds = volume(step.kept), -(-min(step.shares.length, volume(p.k)) // lanes.depth)
    terms = (results + -results % lanes.results) * step.shares.number * rounds * lanes.depth
    issuing = terms / 32 * accesses * (2 if p.work.kind == "c" else 1) / device.access_rate
    working = max(issuing * (0.6 if lanes.depth == 1 else 1), rounds * ROUND_SECONDS)
    return LAUNCH_SECONDS + overlapped(working, 1.05 * p.nbytes / device.bandwidth)
