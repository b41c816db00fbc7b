"""The routes that a GPU offers, given what is installed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.cublas.routes import cublas_routes
from layoutbridge.engines.gpu.cublas.transform import add_transforms
from layoutbridge.engines.gpu.cutensor.routes import add_contraction, add_elementwise, add_reduction
from layoutbridge.engines.gpu.device import INT32_MAX, CudaDevice
from layoutbridge.engines.gpu.memset import MEMSET
from layoutbridge.engines.gpu.orders import rearranged
from layoutbridge.engines.gpu.real_parts import add_as_real, suits_real_parts
from layoutbridge.engines.gpu.relay import add_relay
from layoutbridge.engines.gpu.triton import fusion
from layoutbridge.engines.gpu.triton.combine.plan import add_tiled_combine
from layoutbridge.engines.gpu.triton.routes import kernel_routes, sum_route
from layoutbridge.engines.rules import MANY_MATRICES
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import ELEMENTWISE, WITH_ONES
from layoutbridge.planning.loops import ONE, Axis, forwards, volume
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.routes import Route
from layoutbridge.planning.sizes import SMALL_BYTES, SMALL_FLOPS
from layoutbridge.planning.staging import with_copy_handicap
from layoutbridge.planning.step import Combine, Fill

# A kernel of ours must be clearly faster than a library, which needs no compiler.
_KERNEL_HANDICAP, _LEAST_GAIN_SECONDS = 1.05, 5e-6
_REMEDY = "Install the CUDA extra: pip install '.[cu13]' or '.[cu12]'."


@dataclass(frozen=True, slots=True)
class CudaModel:
    """``failed`` holds each backend that is installed but did not work, with the cause."""

    device: CudaDevice
    failed: tuple[tuple[str, str], ...] = ()
    backends: Mapping[str, str | None] = field(init=False, compare=False, repr=False)
    forgives_sizes = False
    least_itemsize = 1
    symmetric_planner = "layoutbridge.engines.gpu.triton.triangle.plan"

    def __post_init__(self) -> None:
        no_triton = f"It needs Triton on Ampere or newer. {_REMEDY}"
        backends = {
            "cublas": None,
            "cutensor": None if self.device.has_cutensor else _REMEDY,
            "kernel": None if self.device.has_triton else no_triton,
        }
        object.__setattr__(self, "backends", backends | dict(self.failed))

    def without(self, backend: str, remedy: str) -> CudaModel:
        return CudaModel(self.device, (*self.failed, (backend, remedy)))

    def worth_compiling(self, nbytes: int, flops: int) -> bool:
        return nbytes >= SMALL_BYTES or flops >= SMALL_FLOPS

    def handicapped(self, trial: PlanBuilder) -> float:
        seconds = with_copy_handicap(trial)
        if not trial.compiles:
            return seconds
        least = 0 if trial.settings.reused else _LEAST_GAIN_SECONDS
        return max(seconds * _KERNEL_HANDICAP, seconds + least)

    def product_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        if not (groups := work.groups).k:
            builder.may_compile |= builder.volume(groups.batch) > MANY_MATRICES
            if builder.may_compile and _is_elementwise(builder, work):
                yield ELEMENTWISE
        yield from self._blas_routes(builder, work)
        # cuTENSOR refuses some half layouts, by no published rule, and is no faster on the rest.
        wanted = work.work.itemsize > 2 or builder.settings.backend == "cutensor"
        if builder.allows("cutensor") and wanted:
            yield Route("cuTENSOR", partial(add_contraction, device=self.device))
        yield from self._kernel_routes(builder, work)

    def fused_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        yield from self._blas_routes(builder, work)
        yield from self._kernel_routes(builder, work)

    def _blas_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        if builder.allows("cublas"):
            yield from cublas_routes(builder, work, self.device)

    def _kernel_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        # Small work takes a kernel only for want of another way, so most need not weigh them.
        weighed = builder.may_compile or work.work.is_exact or not builder.settings.copy
        suffice = not self.backends["cublas"] and _libraries_suffice(work)
        if builder.allows("kernel") and (weighed or not suffice):
            yield from kernel_routes(builder, work, self.device)
            if suits_real_parts(builder, work):
                yield Route("a real product", add_as_real)

    def sum_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        if builder.allows("cutensor"):
            yield Route("cuTENSOR", partial(add_reduction, device=self.device))
        if builder.allows("kernel"):
            yield sum_route(self.device)
        yield WITH_ONES

    def combine_routes(self, builder: PlanBuilder, work: Combine) -> Iterator[Route]:
        engines = {
            "cublas": add_transforms,
            "cutensor": add_elementwise,
            "kernel": add_tiled_combine,
        }
        # A forced backend does an elementwise call itself. Any may copy on behalf of a product.
        forced = builder.settings.backend if len(work.inputs) > 1 and builder.settings.op else None
        for name, add in engines.items():
            if self.backends[name] is None and forced in (None, name):
                yield Route(name, partial(add, device=self.device))
        yield Route("two casts", add_relay)

    def add_pairs(self, builder: PlanBuilder, pairs: Iterable[Contraction]) -> None:
        fusion.add_pairs(builder, rearranged(builder, list(pairs)))

    def add_fill(self, builder: PlanBuilder, step: Fill) -> None:
        """The driver's memset takes one run of elements and one pitch. A loop covers the rest."""
        (out,), axes = forwards(step.buffers, step.axes)
        contiguous = axes and axes[-1].strides[0] * out.unit == out.dtype.itemsize
        *others, run = axes if contiguous else (*axes, Axis(1, (1,)))
        fitting = [
            axis
            for axis in others
            if run.extent * out.dtype.itemsize <= axis.strides[0] * out.unit <= INT32_MAX
        ]
        pitched = max(fitting, key=lambda axis: axis.extent, default=Axis(1, (0,)))
        loops = tuple(axis for axis in others if axis is not pitched)
        moving = volume(axes) * out.dtype.itemsize / self.device.bandwidth
        seconds = volume(loops) * costs.LAUNCH_SECONDS + moving
        axes = (*loops, pitched, run)
        builder.steps.append(replace(step, out=out, axes=axes, engine=MEMSET, seconds=seconds))


def _is_elementwise(builder: PlanBuilder, work: Contraction) -> bool:
    """For a product with no sum. That kernel turns a transposed operand in shared memory."""
    buffers = [term.buffer for term in work.matrices]
    plain = all(x.dtype == work.work and not x.irregularity for x in buffers)
    floating = work.work.kind in "fc" and not work.work.is_float8
    # It would apply alpha to one factor first, which spoils the symmetry of x * x.T.
    bare = work.c is None and work.alpha == ONE
    return plain and floating and bare and builder.settings.backend is None


def _libraries_suffice(work: Contraction) -> bool:
    """An epilogue that cuBLAS does not fuse would need the elementwise kernel anyway."""
    return not work.epilogue.scales or work.a.buffer.dtype.is_float8
