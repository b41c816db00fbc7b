"""The routes that a GPU offers, given what is installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from layoutbridge.errors import BackendError
from layoutbridge.planning.cublas import Cublas, gemm_types
from layoutbridge.planning.cuda_device import INT32_MAX, LAUNCH_SECONDS, CudaDevice
from layoutbridge.planning.cutensor import add_contraction, add_elementwise, add_reduction
from layoutbridge.planning.draft import Draft, Job, Route
from layoutbridge.planning.gemm_routes import gemm_routes
from layoutbridge.planning.kernel_routes import kernel_routes, sum_route
from layoutbridge.planning.relay import add_relay
from layoutbridge.planning.steps import Axis, Combine, Fill, volume
from layoutbridge.planning.tiling import add_tiled_combine
from layoutbridge.planning.transform import add_transforms, forwards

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

    def product_routes(self, draft: Draft, job: Job) -> Iterator[Route]:
        yield from self.blas_routes(draft, job)
        # cuTENSOR refuses some half layouts, by no published rule, and is no faster on the rest.
        wanted = job.work.itemsize > 2 or draft.settings.backend == "cutensor"
        if draft.allows("cutensor") and wanted and not job.work.is_exact:
            yield partial(add_contraction, job=job, device=self.device)
        # Small work takes a kernel only for want of another way, so most need not weigh them.
        weighed = draft.may_compile or job.work.is_exact or not draft.settings.copy
        if draft.allows("kernel") and weighed:
            yield from kernel_routes(draft, job, self.device)
        elif job.work.is_exact:
            yield partial(_refuse_integers, job=job)

    def blas_routes(self, draft: Draft, job: Job) -> Iterator[Route]:
        """The routes through cuBLAS, which alone can do a job's epilogue within its GEMM."""
        if draft.allows("cublas"):
            for types in gemm_types(job, self.device):
                yield from gemm_routes(draft, job, Cublas(self.device), types)

    def sum_routes(self, draft: Draft, job: Job) -> Iterator[Route]:
        if draft.allows("cutensor"):
            yield partial(add_reduction, job=job, device=self.device)
        if draft.allows("kernel"):
            yield sum_route(job, self.device)

    def add_combine(self, draft: Draft, step: Combine) -> None:
        engines = {
            "cublas": add_transforms,
            "cutensor": add_elementwise,
            "kernel": add_tiled_combine,
        }
        # A forced backend does an elementwise call itself. Copies round a product are free.
        forced = draft.settings.backend if len(step.inputs) > 1 and draft.settings.op else None
        routes: list[Route] = [
            partial(add, step=step, device=self.device)
            for name, add in engines.items()
            if self.backends[name] is None and forced in (None, name)
        ]
        routes.append(partial(add_relay, step=step))
        try:
            draft.choose_engine(routes)
        except BackendError as error:
            remedy = "Omit backend=." if forced else self.backends["kernel"]
            raise BackendError(f"{error} {remedy}") from None

    def add_fill(self, draft: Draft, step: Fill) -> None:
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
        draft.steps.append(replace(step, out=out, axes=axes, engine="driver", seconds=seconds))


def _refuse_integers(draft: Draft, job: Job) -> None:
    remedy = draft.model.backends["kernel"] or "Omit backend=."
    raise BackendError(f"Only the kernel backend has {job.work} products on a GPU. {remedy}")
