"""The CPU's abilities and costs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

from layoutbridge.engines.cpu.blas import NUMPY
from layoutbridge.engines.cpu.blas.routes import blas_routes, in_place, is_dense, ufunc_seconds
from layoutbridge.engines.cpu.machine import KERNEL_SECONDS, STEP_SECONDS, Machine
from layoutbridge.engines.cpu.simd.copies import tiled_copy
from layoutbridge.engines.cpu.simd.routes import kernel_routes, unknown_type
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import reduction
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.modes import Contraction, axes_of
from layoutbridge.planning.routes import NotApplicable, Route, refusal
from layoutbridge.planning.staging import with_copy_handicap
from layoutbridge.planning.step import Combine, Fill

_REMEDY = "The CPU kernels need Numba: pip install '.[fast]'."


@dataclass(frozen=True, slots=True)
class HostModel:
    """Plans for NumPy's BLAS and ufuncs, and our own kernels unless ``no_kernels`` says why not."""

    machine: Machine = field(default_factory=Machine)
    no_kernels: str | None = None

    @property
    def backends(self) -> Mapping[str, str | None]:
        return {"blas": None, "kernel": self.no_kernels if self.machine.has_numba else _REMEDY}

    def without(self, backend: str, remedy: str) -> HostModel:
        return replace(self, no_kernels=remedy)

    def handicapped(self, trial: PlanBuilder) -> float:
        return with_copy_handicap(trial)

    def product_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        machine = self.machine
        if not builder.allows("blas"):
            yield from kernel_routes(work, machine)
            return
        kernels = _may_use_kernels(builder) and unknown_type(work, machine) is None
        gemm = in_place(builder, work, machine) if kernels else None
        # Planning takes time too, so routes that cannot win are left out. The kernels never beat
        # BLAS at its best, and BLAS earns back its copies only there.
        if gemm is not None and (
            is_dense(gemm.product.sizes, gemm.product.a.dtype) or gemm.seconds < KERNEL_SECONDS
        ):
            kernels = False
        groups = work.groups
        dense = is_dense([builder.volume(modes) for modes in groups], work.work.accumulator)
        if (
            not groups.k
            and work.c is None
            and not any(x.buffer.irregularity for x in work.matrices)
        ):
            yield Route("an elementwise product", _multiply)
        elif not kernels or dense or work.work.is_exact:
            yield from blas_routes(builder, work, machine)
        elif gemm is not None:
            yield next(blas_routes(builder, work, machine))
        if kernels:
            yield from kernel_routes(work, machine)

    def fused_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        return iter(())

    def sum_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        if builder.allows("blas"):
            yield Route("NumPy's sum", _reduce)

    def combine_routes(self, builder: PlanBuilder, work: Combine) -> Iterator[Route]:
        if builder.settings.op and builder.settings.backend == "kernel":
            yield refusal("simd", "the CPU kernels have no elementwise operation")
            return
        # A kernel must be clearly faster to be worth its compiling, unless it was asked for.
        limit = _ufunc_seconds(work) / 1.5 if builder.allows("blas") else inf
        hopeful = _may_use_kernels(builder) and limit > KERNEL_SECONDS
        tiled = tiled_copy(work, self.machine) if hopeful else None
        if tiled is not None and tiled.seconds < limit:
            yield Route("simd", partial(_add_tiled_copy, machine=self.machine))
        else:
            yield Route("numpy", _add_ufunc)

    def add_fill(self, builder: PlanBuilder, step: Fill) -> None:
        builder.steps.append(replace(step, engine=NUMPY, seconds=STEP_SECONDS))


def _may_use_kernels(builder: PlanBuilder) -> bool:
    return builder.may_compile and builder.allows("kernel")


def _ufunc_seconds(step: Combine) -> float:
    return ufunc_seconds(step.axes, [buffer.dtype for buffer in step.buffers])


def _add_ufunc(builder: PlanBuilder, step: Combine) -> None:
    builder.steps.append(replace(step, engine=NUMPY, seconds=_ufunc_seconds(step)))


def _add_tiled_copy(builder: PlanBuilder, step: Combine, machine: Machine) -> None:
    if (tiled := tiled_copy(step, machine)) is None:
        raise NotApplicable("the kernel has no such copy")
    builder.steps.append(tiled)


def _multiply(builder: PlanBuilder, work: Contraction) -> None:
    if work.groups.k:
        raise NotApplicable("there is a sum")
    inputs = [(work.a, work.alpha), (work.b, ONE)]
    builder.combine(inputs, work.out, work.work.accumulator, "multiply")


def _reduce(builder: PlanBuilder, work: Contraction) -> None:
    step, a = reduction(builder, work), work.a
    reading = ufunc_seconds(axes_of(a.strides, [a], builder.extents), [a.buffer.dtype, step.work])
    builder.steps.append(replace(step, engine=NUMPY, seconds=2 * STEP_SECONDS + reading))
