"""The routes that a GPU offers, given what is installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from layoutbridge.errors import BackendError
from layoutbridge.planning.cublas import Cublas, gemm_types
from layoutbridge.planning.cuda_device import INT32_MAX, LAUNCH_SECONDS, CudaDevice
from layoutbridge.planning.draft import Draft, Job, Route
from layoutbridge.planning.gemm_routes import gemm_routes
from layoutbridge.planning.steps import Axis, Combine, Fill, volume
from layoutbridge.planning.tiling import add_tiled_combine
from layoutbridge.planning.transform import add_transforms, forwards

_INSTALL = "pip install '.[cu13]' or '.[cu12]'"


@dataclass(frozen=True, slots=True)
class CudaModel:
    device: CudaDevice

    @property
    def backends(self) -> Mapping[str, str | None]:
        return {"cublas": None}

    def product_routes(self, draft: Draft, job: Job) -> Iterator[Route]:
        if job.work.is_exact:
            raise BackendError(f"cuBLAS has no {job.work} product. Pass a floating-point dtype=.")
        for types in gemm_types(job):
            yield from gemm_routes(draft, job, Cublas(self.device), types)

    def sum_routes(self, draft: Draft, job: Job) -> Iterator[Route]:
        yield from ()

    def add_combine(self, draft: Draft, step: Combine) -> None:
        routes: list[Route] = [partial(add_transforms, step=step, device=self.device)]
        if self.device.has_triton:
            routes.append(partial(add_tiled_combine, step=step, device=self.device))
        try:
            draft.choose_engine(routes)
        except BackendError as error:
            raise BackendError(f"{error} Install Triton for this: {_INSTALL}.") from None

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
