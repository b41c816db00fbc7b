"""The route through our kernel for batches of tiny matrices, which holds them in registers."""

from __future__ import annotations

from dataclasses import dataclass

from layoutbridge.core.integers import ceil_div
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import CudaDevice, overlapped
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import vector_width, warp_cost
from layoutbridge.engines.gpu.triton.call import KernelCall
from layoutbridge.engines.gpu.triton.products import (
    Kernel,
    in_place,
    indexing_of,
    result_arguments,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axes, fastest_stride, ordered_for, volume
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.split_k import Shares
from layoutbridge.planning.step import ProductStep

# k is rounded up to one of these, and each has a kernel of its own.
DEPTHS = (4, 8, 16)
THREADS = 128


@dataclass(frozen=True, slots=True)
class TinyBatch(ProductStep):
    """``lanes`` are the axes of the batch and of m, slowest first."""

    lanes: Axes
    depth: int

    def call(self) -> KernelCall:
        p = self.product
        indexing = indexing_of(p, Shares(1, volume(p.k)))
        arguments = (
            *result_arguments(p, (), self.lanes),
            *map(indexing.group, (self.lanes, p.n, p.k)),
            p.work,
            p.work.kind == "c",
            indexing.vector(B, p.k, 4),
            THREADS,
            certain_depth(self),
            self.depth,
            indexing.wide,
        )
        return KernelCall(
            "tiny_batch.kernel:tiny_batch",
            arguments,
            ceil_div(volume(self.lanes), THREADS),
            THREADS // 32,
        )

    def __str__(self) -> str:
        return f"{ProductStep.__str__(self)}, holding {self.product.a.name} in registers"


def certain_depth(step: TinyBatch) -> int:
    """How many terms every product that shares this step's kernel has."""
    if volume(step.product.k) == step.depth:
        return step.depth
    return 1 + max(depth for depth in (0, *DEPTHS) if depth < step.depth)


def add_tiny_batch(builder: PlanBuilder, product: Product, device: CudaDevice) -> None:
    k = volume(product.k)
    if not product.batch or len(product.k) > 1 or k > DEPTHS[-1]:
        raise NotApplicable("this is no batch of matrices that fit in registers")
    # Threads run along the result.
    p = (
        product.swapped()
        if fastest_stride(product.n, OUT) < fastest_stride(product.m, OUT)
        else product
    )
    lanes, depth = ordered_for((*p.batch, *p.m), OUT), next(d for d in DEPTHS if d >= k)
    n, width = volume(p.n), vector_width(p.b, B, p.axes, p.k, 4)
    sweeping = depth / width * warp_cost(lanes, B, p.b) + warp_cost(lanes, OUT, p.out)
    accesses = volume(lanes) / 32 * (depth * warp_cost(lanes, A, p.a) + n * sweeping)
    accesses *= 2 if p.work.kind == "c" else 1
    working = max(costs.TINY_BATCH_ISSUING * accesses / device.access_rate, n * costs.ROUND_SECONDS)
    seconds = costs.LAUNCH_SECONDS + overlapped(working, p.nbytes / device.bandwidth)
    builder.steps.append(TinyBatch(p, lanes, depth, engine=TRITON, seconds=seconds))


TINY_BATCH = Kernel("tiny_batch", in_place(add_tiny_batch))
