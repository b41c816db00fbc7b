"""The route through our kernel for a short k, which keeps one operand in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from layoutbridge.errors import BackendError
from layoutbridge.planning.cuda_device import LAUNCH_SECONDS, CudaDevice
from layoutbridge.planning.direct import fastest_stride, ordered_for
from layoutbridge.planning.draft import Draft
from layoutbridge.planning.steps import Axes, Contract, Product, volume
from layoutbridge.planning.tiled import swapped

# k is rounded up to one of these, and each has a kernel of its own.
_DEPTHS = (4, 8, 16, 24, 32)


@dataclass(frozen=True, slots=True)
class Held(Contract):
    """A program takes ``width`` of ``lanes``, which are the batch and m, and ``sweep`` of n."""

    lanes: Axes
    width: int
    sweep: int
    depth: int
    warps: int = 4
    kernel: ClassVar[str] = "held"

    def __str__(self) -> str:
        return f"{Contract.__str__(self)}, holding {self.product.a.name} in registers"


def certain_depth(step: Held) -> int:
    """How many terms every product that shares this step's kernel has."""
    if volume(step.product.k) == step.depth:
        return step.depth
    return 1 + max(depth for depth in (0, *_DEPTHS) if depth < step.depth)


def add_held(
    draft: Draft,
    product: Product,
    device: CudaDevice,
    shape: tuple[int, int, int] | None = None,
) -> None:
    k = volume(product.k)
    if len(product.k) > 1 or k > _DEPTHS[-1]:
        raise BackendError("k is too long to be held in registers.")
    # Threads run along the result.
    p = swapped(product) if fastest_stride(product.n, 2) < fastest_stride(product.m, 2) else product
    lanes, depth = ordered_for((*p.batch, *p.m), 2), next(d for d in _DEPTHS if d >= k)
    width, sweep, warps = shape or (512 if p.work.itemsize == 4 else 256, 64, 4)
    seconds = LAUNCH_SECONDS + 2 * p.nbytes / device.bandwidth
    draft.steps.append(Held(p, lanes, width, sweep, depth, warps, engine="triton", seconds=seconds))
