"""The CPU's abilities and costs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

from layoutbridge.engines.cpu.blas.routes import blas_routes, in_place, is_dense, ufunc_seconds
from layoutbridge.engines.cpu.machine import KERNEL_SECONDS, STEP_SECONDS, Machine
from layoutbridge.engines.cpu.simd.copies import tiled_copy
from layoutbridge.engines.cpu.simd.routes import kernel_routes, unknown_type
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import Contraction, PlanBuilder, Route
from layoutbridge.planning.modes import axes_of, group
from layoutbridge.planning.step import ONE, Combine, Fill, Reduce

_REMEDY = "The CPU kernels need Numba: pip install '.[fast]'."


@dataclass(frozen=True, slots=True)
class HostModel:
    """Plans for NumPy's BLAS and ufuncs, and for our own kernels if Numba is there."""

    machine: Machine = field(default_factory=Machine)

    @property
    def backends(self) -> Mapping[str, str | None]:
        return {"blas": None, "kernel": None if self.machine.has_numba else _REMEDY}

    def product_routes(self, builder: PlanBuilder, contraction: Contraction) -> Iterator[Route]:
        machine = self.machine
        if not builder.allows("blas"):
            if not machine.can_compile():
                raise BackendError(
                    "The CPU kernels cannot run: Numba fails to import, or NUMBA_ variables stop "
                    "it from compiling for this processor. Mend that, or omit backend=."
                )
            yield from kernel_routes(builder, contraction, machine)
            return
        kernels = _may_use_kernels(builder) and unknown_type(contraction, machine) is None
        gemm = in_place(builder, contraction, machine) if kernels else None
        # Planning takes time too, so routes that cannot win are left out. The kernels never beat
        # BLAS at its best, and BLAS earns back its copies only there.
        if gemm is not None and (
            is_dense(gemm.product.sizes, gemm.product.a.dtype) or gemm.seconds < KERNEL_SECONDS
        ):
            kernels = False
        kernels = kernels and machine.can_compile()
        groups = group(contraction.a, contraction.b, contraction.out.strides)
        dense = is_dense([builder.volume(modes) for modes in groups], contraction.work.accumulator)
        if (
            not groups.k
            and contraction.c is None
            and not any(x.buffer.irregularity for x in contraction[:3])
        ):
            inputs = [(contraction.a, contraction.alpha), (contraction.b, ONE)]
            yield lambda builder: builder.combine(
                inputs, contraction.out, contraction.work.accumulator, "multiply"
            )
        elif not kernels or dense or contraction.work.is_exact:
            yield from blas_routes(builder, contraction, machine)
        elif gemm is not None:
            yield next(blas_routes(builder, contraction, machine))
        if kernels:
            yield from kernel_routes(builder, contraction, machine)

    def sum_routes(self, builder: PlanBuilder, contraction: Contraction) -> Iterator[Route]:
        if builder.allows("blas"):
            yield partial(_reduce, contraction=contraction)

    def add_combine(self, builder: PlanBuilder, step: Combine) -> None:
        if builder.settings.op and builder.settings.backend == "kernel":
            raise BackendError("The CPU kernels have no elementwise operation. Omit backend=.")
        seconds = ufunc_seconds(step.axes, [buffer.dtype for buffer in step.buffers])
        # A kernel must be clearly faster to be worth its compiling, unless it was asked for.
        limit = seconds / 1.5 if builder.allows("blas") else inf
        hopeful = _may_use_kernels(builder) and limit > KERNEL_SECONDS
        tiled = tiled_copy(step, self.machine) if hopeful else None
        if tiled is not None and tiled.seconds < limit and self.machine.can_compile():
            builder.steps.append(tiled)
        else:
            builder.steps.append(replace(step, engine="numpy", seconds=seconds))

    def add_fill(self, builder: PlanBuilder, step: Fill) -> None:
        builder.steps.append(replace(step, engine="numpy", seconds=STEP_SECONDS))


def _may_use_kernels(builder: PlanBuilder) -> bool:
    return builder.may_compile and builder.allows("kernel")


def _reduce(builder: PlanBuilder, contraction: Contraction) -> None:
    terms = contraction.a, contraction.out
    summed = [mode for mode in contraction.a.strides if mode not in contraction.out.strides]
    wide = contraction.work.accumulator
    step = Reduce(
        contraction.a.buffer,
        contraction.out.buffer,
        axes_of(contraction.out.strides, terms, builder.extents),
        axes_of(summed, terms, builder.extents),
        contraction.alpha.negated(contraction.a.negated ^ contraction.out.negated),
        wide,
        engine="numpy",
        seconds=2 * STEP_SECONDS
        + ufunc_seconds(
            axes_of(contraction.a.strides, [contraction.a], builder.extents),
            [contraction.a.buffer.dtype, wide],
        ),
    )
    builder.steps.append(step)
