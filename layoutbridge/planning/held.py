"""The route through our kernel for a short k, which keeps one operand in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from layoutbridge.errors import BackendError
from layoutbridge.planning.cuda_device import LAUNCH_SECONDS, CudaDevice, overlapped
from layoutbridge.planning.direct import ROUND_SECONDS, fastest_stride, ordered_for
from layoutbridge.planning.draft import Draft
from layoutbridge.planning.steps import Axes, Contract, Product, volume
from layoutbridge.planning.tiled import swapped
from layoutbridge.planning.tiling import vector_width, warp_cost

# k is rounded up to one of these, and each has a kernel of its own.
DEPTHS = (4, 8, 16, 24, 32)


class Grip(NamedTuple):
    """Each thread holds ``lines`` of m while its program sweeps ``sweep`` of n."""

    lines: int
    sweep: int
    warps: int = 4

    @property
    def lanes(self) -> int:
        return self.lines * 32 * self.warps


@dataclass(frozen=True, slots=True)
class Held(Contract):
    """``lanes`` are the axes of the batch and of m, slowest first."""

    lanes: Axes
    grip: Grip
    depth: int
    kernel: ClassVar[str] = "held"

    def __str__(self) -> str:
        return f"{Contract.__str__(self)}, holding {self.product.a.name} in registers"


def certain_depth(step: Held) -> int:
    """How many terms every product that shares this step's kernel has."""
    if volume(step.product.k) == step.depth:
        return step.depth
    return 1 + max(depth for depth in (0, *DEPTHS) if depth < step.depth)


def add_held(draft: Draft, product: Product, device: CudaDevice, grip: Grip | None = None) -> None:
    count, m, n, k = product.sizes
    if len(product.k) > 1 or k > DEPTHS[-1]:
        raise BackendError("k is too long to be held in registers.")
    # Threads run along the result, unless that side is too short to occupy them.
    along_n = fastest_stride(product.n, 2) < fastest_stride(product.m, 2)
    if count * (n if along_n else m) < 128:
        along_n = n > m
    p = swapped(product) if along_n else product
    lanes, depth = ordered_for((*p.batch, *p.m), 2), next(d for d in DEPTHS if d >= k)
    grip = grip or _grip(p, depth, device)
    seconds = _seconds(p, lanes, grip, depth, device)
    draft.steps.append(Held(p, lanes, grip, depth, engine="triton", seconds=seconds))


def _grip(p: Product, depth: int, device: CudaDevice) -> Grip:
    _, m, n, _ = p.sizes
    lines = 1 if p.batch or m < 512 else 4 if depth * p.work.itemsize <= 128 else 2
    tiles = -(-volume((*p.batch, *p.m)) // Grip(lines, 1).lanes)
    sweeps = max(-(-8 * device.multiprocessors // tiles), 1)
    return Grip(lines, min(-(-n // sweeps), 128))


def _seconds(p: Product, lanes: Axes, grip: Grip, depth: int, device: CudaDevice) -> float:
    n, width = volume(p.n), vector_width(p.b, 1, p.axes, p.k, 4)
    warps = -(-volume(lanes) // grip.lanes) * grip.warps
    holding = -(-n // grip.sweep) * grip.lines * depth * warp_cost(lanes, 0, p.a)
    sweeping = depth / width * warp_cost(lanes, 1, p.b) + grip.lines * warp_cost(lanes, 2, p.out)
    issuing = warps * (holding + n * sweeping) / device.access_rate * (0.7 if p.batch else 1.4)
    flops = 2 * warps * 32 * grip.lines * n * depth
    working = max(issuing, flops / device.scalar_rate(p.work), grip.sweep * ROUND_SECONDS)
    return LAUNCH_SECONDS + overlapped(working, p.nbytes / device.bandwidth)
