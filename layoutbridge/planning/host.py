"""The CPU's abilities and costs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from layoutbridge.dtypes import FLOAT16
from layoutbridge.planning.draft import Draft, Job, Route
from layoutbridge.planning.gemm_routes import GemmTypes, gemm_routes
from layoutbridge.planning.modes import axes_of
from layoutbridge.planning.steps import ONE, Combine, Fill, Gemm, GemmArgs, Product, Reduce, volume

_STEP_SECONDS = 3e-6
_BLAS_CALL_SECONDS = 1e-7
_BYTES_PER_SECOND = 2e10
_FLOAT32_FLOPS = 1.5e11
_LOOP_FLOPS = 1e9


@dataclass(frozen=True, slots=True)
class HostModel:
    """Plans for NumPy's BLAS and ufuncs."""

    @property
    def backends(self) -> Mapping[str, str | None]:
        return {"blas": None}

    def product_routes(self, draft: Draft, job: Job) -> Iterator[Route]:
        wide = job.work.accumulator
        plain = job.c is None and job.alpha == ONE
        summed = (job.a.strides.keys() | job.b.strides.keys()) - job.out.strides.keys()
        regular = not any(term.buffer.irregularity for term in job[:3])
        if not summed and job.c is None and regular:
            inputs = [(job.a, job.alpha), (job.b, ONE)]
            yield lambda draft: draft.combine(inputs, job.out, wide, "multiply")
            return
        yield from gemm_routes(draft, job, self, GemmTypes(wide, (wide,)))
        # NumPy's own float16 loop is slow, but it sums in float32 and needs no cast.
        if job.work == FLOAT16 and plain and not any(term.negated for term in job[:3]):
            yield from gemm_routes(draft, job, self, GemmTypes(FLOAT16, (FLOAT16,)))

    def sum_routes(self, draft: Draft, job: Job) -> Iterator[Route]:
        yield partial(_reduce, job=job)

    def roofline(self, product: Product) -> float:
        dtype = product.a.dtype
        has_blas = dtype.kind in "fc" and dtype.itemsize > 2
        rate = _FLOAT32_FLOPS * 4 / dtype.component.itemsize if has_blas else _LOOP_FLOPS
        return _STEP_SECONDS + max(product.flops / rate, product.nbytes / _BYTES_PER_SECOND)

    def gemm(self, product: Product, arguments: GemmArgs) -> Gemm:
        count, m, n, k = product.sizes
        # BLAS repacks all three matrices within its caches on every call.
        packing = (m * k + k * n + m * n) * product.a.dtype.itemsize / (2 * _BYTES_PER_SECOND)
        seconds = self.roofline(product) + (count - 1) * (_BLAS_CALL_SECONDS + packing)
        return Gemm(product, arguments, engine="numpy", seconds=seconds)

    def add_combine(self, draft: Draft, step: Combine) -> None:
        nbytes = volume(step.axes) * sum(buffer.dtype.itemsize for buffer in step.buffers)
        streams = not step.axes or (step.axes[-1].extent > 8 and max(step.axes[-1].strides) == 1)
        seconds = _STEP_SECONDS + nbytes / _BYTES_PER_SECOND * (1.5 if streams else 6)
        draft.steps.append(replace(step, engine="numpy", seconds=seconds))

    def add_fill(self, draft: Draft, step: Fill) -> None:
        draft.steps.append(replace(step, engine="numpy", seconds=_STEP_SECONDS))


def _reduce(draft: Draft, job: Job) -> None:
    terms = job.a, job.out
    summed = [mode for mode in job.a.strides if mode not in job.out.strides]
    step = Reduce(
        job.a.buffer,
        job.out.buffer,
        axes_of(job.out.strides, terms, draft.extents),
        axes_of(summed, terms, draft.extents),
        job.alpha.negated(job.a.negated ^ job.out.negated),
        job.work.accumulator,
        engine="numpy",
        seconds=_STEP_SECONDS + draft.volume(job.a.strides) / _LOOP_FLOPS,
    )
    draft.steps.append(step)
