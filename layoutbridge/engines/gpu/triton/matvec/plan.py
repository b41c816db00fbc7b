"""The route for vectors times matrices along two batch axes, as in attention over a cache.

Its parameters are the extents and strides themselves, so a new length costs next to nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from layoutbridge.core.integers import ceil_div, power_of_two
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.device import INT32_MAX, CudaDevice, overlapped
from layoutbridge.engines.gpu.triton import TRITON
from layoutbridge.engines.gpu.triton.access import spread
from layoutbridge.engines.gpu.triton.call import Integer, KernelCall, scale_arguments
from layoutbridge.engines.gpu.triton.products import Kernel, in_place
from layoutbridge.engines.rules import suits_matvec
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Buffer, Scale, reach
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.step import ProductStep

_TILE_BYTES = 16 << 10
_FULL_GRID = 512
_MOST_HEADS = 32
# Short sums are swept, if that leaves programs enough to fill the device.
_SWEEP, _SWEPT_PROGRAMS = 8, 1024
# Which of a launch's numbers take 64 bits: the strides of the batch.
_WIDE = (False, False, False, True, True, False, True, True, False, False, True, True)


class Tiling(NamedTuple):
    """A program sums ``depth`` terms at a time for ``results`` results.

    ``widths`` are the elements in one load of the vector, and of the matrix. The results are
    spread over ``heads`` neighbours along the inner batch axis. It does ``sweep`` such tiles.
    """

    results: int
    depth: int
    along_k: bool
    widths: tuple[int, int]
    heads: int
    sweep: int


@dataclass(frozen=True, slots=True)
class Matvec(ProductStep):
    """``a`` holds the vectors. ``numbers`` are the kernel's extents and strides."""

    tiling: Tiling
    numbers: tuple[int, ...]
    programs: int

    def call(self) -> KernelCall:
        p = self.product
        return matvec_call(p.matrices, p.alpha, self.tiling, self.numbers, self.programs)


def matvec_call(
    tensors: tuple[Buffer, ...],
    alpha: Scale,
    tiling: Tiling,
    numbers: tuple[int, ...],
    programs: int,
) -> KernelCall:
    passed, work = tuple(map(Integer, numbers, _WIDE)), tensors[OUT].dtype.accumulator
    arguments = (
        *(
            tensors,
            scale_arguments(alpha, work),
            passed[:3],
            passed[3:6],
            passed[6:10],
            passed[10:],
        ),
        *(
            work,
            tuple((tiling.along_k, width) for width in tiling.widths),
            tiling.results,
            tiling.depth,
            tiling.heads,
            tiling.sweep,
        ),
    )
    return KernelCall("matvec.kernel:matvec", arguments, programs)


def tiled_for(
    numbers: tuple[int, ...], count: int, size: int, aligned: tuple[bool, bool]
) -> tuple[Tiling, int]:
    """The tiling and the programs, for ``count`` matrices with elements of ``size`` bytes."""
    neighbours, n, k, far, near, term, outer, inner, line, step, _, _ = numbers
    along_k, width, cells = step == 1, PLAN_ALIGNMENT // size, _TILE_BYTES // max(size, 4)
    run, others = (k, line) if along_k else (n, step)
    if not aligned[B] or (run | others | outer | inner) % width or not (along_k or line == 1):
        width = 1
    whole = along_k and aligned[A] and term == 1 and not (far | near) % width
    if along_k:
        depth = max(power_of_two(k), 32) if k <= 256 else 128 if k <= 1024 else 1024
        # A tile that is partly empty takes more lines, to keep as many loads in flight.
        results = cells // depth * (2 if 4 * k < 3 * depth and depth > 32 else 1)
    else:
        results = 128 if n > 64 and count * n >= 128 * _FULL_GRID else 32
        depth = cells // results
    # Heads lie side by side in a cache, and memory is fastest in long runs.
    interleaved = along_k and abs(inner) < line < INT32_MAX >> 7 and abs(near) < INT32_MAX >> 7
    heads = gcd(neighbours, results, _MOST_HEADS) if interleaved else 1
    swept = along_k and k <= depth and count * n >= results * _SWEEP * _SWEPT_PROGRAMS
    sweep = _SWEEP if swept else 1
    tiling = Tiling(results, depth, along_k, (width if whole else 1, width), heads, sweep)
    return tiling, count // heads * ceil_div(n, results // heads * sweep)


def add_matvec(builder: PlanBuilder, product: Product, device: CudaDevice) -> None:
    p = product.swapped() if product.m else product
    dtype, (count, _, n, k) = p.out.dtype, p.sizes
    if tuple(map(len, (p.batch, p.m, p.n, p.k))) != (2, 0, 1, 1) or not suits_matvec(count, n, k):
        raise NotApplicable("these are no vectors times matrices along two batch axes")
    (outer, inner), (line,), (step,) = p.batch, p.n, p.k
    plain = (
        p.c is None
        and not p.epilogue
        and line.strides[OUT] == 1
        and p.work.accumulator == dtype.accumulator
    )
    alike = all(x.dtype == dtype and not x.irregularity for x in p.matrices)
    near = max(reach((line, step), A), reach((line, step), B)) < INT32_MAX // 2
    if not (plain and alike and near and dtype.kind == "f"):
        raise NotApplicable("it takes one real type, compact results and no epilogue")
    numbers = (
        *(inner.extent, n, k),
        *(axis.strides[A] for axis in (outer, inner, step)),
        *(axis.strides[B] for axis in (outer, inner, line, step)),
        *(axis.strides[OUT] for axis in (outer, inner)),
    )
    tiling, programs = tiled_for(
        numbers,
        count,
        dtype.itemsize,
        (p.a.alignment == PLAN_ALIGNMENT, p.b.alignment == PLAN_ALIGNMENT),
    )
    working = ceil_div(k, tiling.depth) * costs.ROUND_SECONDS
    slowdown = spread(p, B, p.k if tiling.along_k else p.n) * costs.DIRECT_MOVING
    seconds = costs.LAUNCH_SECONDS + overlapped(working, slowdown * p.nbytes / device.bandwidth)
    builder.steps.append(Matvec(p, tiling, numbers, programs, engine=TRITON, seconds=seconds))


MATVEC = Kernel("matvec", in_place(add_matvec))
