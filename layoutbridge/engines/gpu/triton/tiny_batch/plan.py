"""The route through our kernel for batches of tiny matrices, which holds them in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from layoutbridge.engines.gpu.device import LAUNCH_SECONDS, CudaDevice, overlapped
from layoutbridge.engines.gpu.triton.combine.plan import vector_width, warp_cost
from layoutbridge.engines.gpu.triton.direct.plan import ROUND_SECONDS, fastest_stride, ordered_for
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.step import Axes, Product, ProductStep, volume

# k is rounded up to one of these, and each has a kernel of its own.
DEPTHS = (4, 8, 16)
THREADS = 128


@dataclass(frozen=True, slots=True)
class TinyBatch(ProductStep):
    """``lanes`` are the axes of the batch and of m, slowest first."""

    lanes: Axes
    depth: int
    kernel: ClassVar[str] = "tiny_batch.kernel"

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
        raise BackendError("This is no batch of matrices that fit in registers.")
    # Threads run along the result.
    p = (
        product.swapped()
        if fastest_stride(product.n, 2) < fastest_stride(product.m, 2)
        else product
    )
    lanes, depth = ordered_for((*p.batch, *p.m), 2), next(d for d in DEPTHS if d >= k)
    n, width = volume(p.n), vector_width(p.b, 1, p.axes, p.k, 4)
    sweeping = depth / width * warp_cost(lanes, 1, p.b) + warp_cost(lanes, 2, p.out)
    accesses = volume(lanes) / 32 * (depth * warp_cost(lanes, 0, p.a) + n * sweeping)
    working = max(0.8 * accesses / device.access_rate, n * ROUND_SECONDS)
    seconds = LAUNCH_SECONDS + overlapped(working, p.nbytes / device.bandwidth)
    builder.steps.append(TinyBatch(p, lanes, depth, engine="triton", seconds=seconds))
