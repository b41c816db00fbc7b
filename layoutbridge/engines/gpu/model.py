"""The routes that a GPU offers, given what is installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from layoutbridge.engines.gpu.cublas.routes import Cublas, gemm_types
from layoutbridge.engines.gpu.cublas.transform import add_transforms, forwards
from layoutbridge.engines.gpu.cutensor.routes import add_contraction, add_elementwise, add_reduction
from layoutbridge.engines.gpu.device import INT32_MAX, LAUNCH_SECONDS, CudaDevice
from layoutbridge.engines.gpu.relay import add_relay
from layoutbridge.engines.gpu.triton.combine.plan import add_tiled_combine
from layoutbridge.engines.gpu.triton.routes import kernel_routes, sum_route
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import Contraction, PlanBuilder, Route
from layoutbridge.planning.gemm_routes import gemm_routes
from layoutbridge.planning.step import Axis, Combine, Fill, volume

_INSTALL = "pip install '.[cu13]' or '.[cu12]'"


@dataclass(frozen=True, slots=True)
class CudaModel:
    device: CudaDevice

    @property
    def backends(self) -> Mapping[str, str | None]:
        remedy = f"Install the CUDA extra: {_INSTALL}."
        return {
            "cublas": None,
            "cutensor": None if self.device.has_cutensor else remedy,
            "kernel": None
            if self.device.has_triton
            else f"It needs Triton on Ampere or newer. {remedy}",
        }

    def product_routes(self, builder: PlanBuilder, contraction: Contraction) -> Iterator[Route]:
        yield from self.blas_routes(builder, contraction)
        # cuTENSOR refuses some half layouts, by no published rule, and is no faster on the rest.
        wanted = contraction.work.itemsize > 2 or builder.settings.backend == "cutensor"
        if builder.allows("cutensor") and wanted and not contraction.work.is_exact:
            yield partial(add_contraction, contraction=contraction, device=self.device)
        # Small work takes a kernel only for want of another way, so most need not weigh them.
        weighed = builder.may_compile or contraction.work.is_exact or not builder.settings.copy
        if builder.allows("kernel") and weighed:
            yield from kernel_routes(builder, contraction, self.device)
        elif contraction.work.is_exact:
            yield partial(_refuse_integers, contraction=contraction)

    def blas_routes(self, builder: PlanBuilder, contraction: Contraction) -> Iterator[Route]:
        """The routes through cuBLAS, which alone can do a contraction's epilogue within its GEMM."""
        if builder.allows("cublas"):
            for types in gemm_types(contraction, self.device):
                yield from gemm_routes(builder, contraction, Cublas(self.device), types)

    def sum_routes(self, builder: PlanBuilder, contraction: Contraction) -> Iterator[Route]:
        if builder.allows("cutensor"):
            yield partial(add_reduction, contraction=contraction, device=self.device)
        if builder.allows("kernel"):
            yield sum_route(contraction, self.device)

    def add_combine(self, builder: PlanBuilder, step: Combine) -> None:
        engines = {
            "cublas": add_transforms,
            "cutensor": add_elementwise,
            "kernel": add_tiled_combine,
        }
        # A forced backend does an elementwise call itself. Copies round a product are free.
        forced = builder.settings.backend if len(step.inputs) > 1 and builder.settings.op else None
        routes: list[Route] = [
            partial(add, step=step, device=self.device)
            for name, add in engines.items()
            if self.backends[name] is None and forced in (None, name)
        ]
        routes.append(partial(add_relay, step=step))
        try:
            builder.choose_engine(routes)
        except BackendError as error:
            remedy = "Omit backend=." if forced else self.backends["kernel"]
            raise BackendError(f"{error} {remedy}") from None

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
        seconds = volume(loops) * LAUNCH_SECONDS + moving
        axes = (*loops, pitched, run)
        builder.steps.append(replace(step, out=out, axes=axes, engine="driver", seconds=seconds))


def _refuse_integers(builder: PlanBuilder, contraction: Contraction) -> None:
    remedy = builder.model.backends["kernel"] or "Omit backend=."
    raise BackendError(
        f"Only the kernel backend has {contraction.work} products on a GPU. {remedy}"
    )
