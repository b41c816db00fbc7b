"""The CPU's abilities and costs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

from layoutbridge.errors import BackendError
from layoutbridge.planning.draft import Draft, Job, Route
from layoutbridge.planning.host_blas import blas_routes, in_place, is_dense, ufunc_seconds
from layoutbridge.planning.host_copies import tiled_copy
from layoutbridge.planning.host_kernels import kernel_routes, unknown_type
from layoutbridge.planning.host_machine import KERNEL_SECONDS, STEP_SECONDS, Machine
from layoutbridge.planning.modes import axes_of, group
from layoutbridge.planning.steps import ONE, Combine, Fill, Reduce

_REMEDY = "The CPU kernels need Numba: pip install '.[fast]'."


@dataclass(frozen=True, slots=True)
class HostModel:
    """Plans for NumPy's BLAS and ufuncs, and for our own kernels if Numba is there."""

    machine: Machine = field(default_factory=Machine)

    @property
    def backends(self) -> Mapping[str, str | None]:
        return {"blas": None, "kernel": None if self.machine.has_numba else _REMEDY}

    def product_routes(self, draft: Draft, job: Job) -> Iterator[Route]:
        machine = self.machine
        if not draft.allows("blas"):
            if not machine.can_compile():
                raise BackendError(
                    "The CPU kernels cannot run: Numba fails to import, or NUMBA_ variables stop "
                    "it from compiling for this processor. Mend that, or omit backend=."
                )
            yield from kernel_routes(draft, job, machine)
            return
        kernels = _may_use_kernels(draft) and unknown_type(job, machine) is None
        gemm = in_place(draft, job, machine) if kernels else None
        # Planning takes time too, so routes that cannot win are left out. The kernels never beat
        # BLAS at its best, and BLAS earns back its copies only there.
        if gemm is not None and (
            is_dense(gemm.product.sizes, gemm.product.a.dtype) or gemm.seconds < KERNEL_SECONDS
        ):
            kernels = False
        kernels = kernels and machine.can_compile()
        groups = group(job.a, job.b, job.out.strides)
        dense = is_dense([draft.volume(modes) for modes in groups], job.work.accumulator)
        if not groups.k and job.c is None and not any(x.buffer.irregularity for x in job[:3]):
            inputs = [(job.a, job.alpha), (job.b, ONE)]
            yield lambda draft: draft.combine(inputs, job.out, job.work.accumulator, "multiply")
        elif not kernels or dense or job.work.is_exact:
            yield from blas_routes(draft, job, machine)
        elif gemm is not None:
            yield next(blas_routes(draft, job, machine))
        if kernels:
            yield from kernel_routes(draft, job, machine)

    def sum_routes(self, draft: Draft, job: Job) -> Iterator[Route]:
        if draft.allows("blas"):
            yield partial(_reduce, job=job)

    def add_combine(self, draft: Draft, step: Combine) -> None:
        if draft.settings.op and draft.settings.backend == "kernel":
            raise BackendError("The CPU kernels have no elementwise operation. Omit backend=.")
        seconds = ufunc_seconds(step.axes, [buffer.dtype for buffer in step.buffers])
        # A kernel must be clearly faster to be worth its compiling, unless it was asked for.
        limit = seconds / 1.5 if draft.allows("blas") else inf
        hopeful = _may_use_kernels(draft) and limit > KERNEL_SECONDS
        tiled = tiled_copy(step, self.machine) if hopeful else None
        if tiled is not None and tiled.seconds < limit and self.machine.can_compile():
            draft.steps.append(tiled)
        else:
            draft.steps.append(replace(step, engine="numpy", seconds=seconds))

    def add_fill(self, draft: Draft, step: Fill) -> None:
        draft.steps.append(replace(step, engine="numpy", seconds=STEP_SECONDS))


def _may_use_kernels(draft: Draft) -> bool:
    return draft.may_compile and draft.allows("kernel")


def _reduce(draft: Draft, job: Job) -> None:
    terms = job.a, job.out
    summed = [mode for mode in job.a.strides if mode not in job.out.strides]
    wide = job.work.accumulator
    step = Reduce(
        job.a.buffer,
        job.out.buffer,
        axes_of(job.out.strides, terms, draft.extents),
        axes_of(summed, terms, draft.extents),
        job.alpha.negated(job.a.negated ^ job.out.negated),
        wide,
        engine="numpy",
        seconds=2 * STEP_SECONDS
        + ufunc_seconds(axes_of(job.a.strides, [job.a], draft.extents), [job.a.buffer.dtype, wide]),
    )
    draft.steps.append(step)
