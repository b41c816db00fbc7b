"""The routes that a CPU offers, given what is installed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from layoutbridge.core.dtypes import BFLOAT16
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blas import NUMPY, TORCH
from layoutbridge.engines.cpu.blas.library import library_for
from layoutbridge.engines.cpu.blas.passes import add_combine, add_reduce, library_pass, suits_ones
from layoutbridge.engines.cpu.blas.routes import (
    WHOLE_BYTES,
    blas_routes,
    blocked_routes,
    in_place,
    is_dense,
)
from layoutbridge.engines.cpu.blas.steps import has_blas
from layoutbridge.engines.cpu.describe import this_machine
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd import chains
from layoutbridge.engines.cpu.simd.passes import pass_route
from layoutbridge.engines.cpu.simd.routes import kernel_routes
from layoutbridge.engines.cpu.tensors import is_ones
from layoutbridge.engines.rules import is_thin_layer
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import ELEMENTWISE, WITH_ONES, reduction
from layoutbridge.planning.fusion import add_apart, add_chains
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.routes import Route
from layoutbridge.planning.staging import with_copy_handicap
from layoutbridge.planning.step import Combine, Fill, Gemm

_REMEDY = "The CPU kernels need llvmlite: pip install '.[fast]'."
# Memory must not grow with the tensors, so a large whole copy is the last resort.
_WHOLE_COPY_HANDICAP = 1000


@dataclass(frozen=True, slots=True)
class HostModel:
    """Plans for NumPy or torch, and for our own kernels unless ``no_kernels`` says why not."""

    machine: Machine = field(default_factory=this_machine)
    no_kernels: str | None = None
    forgives_sizes = True
    least_itemsize = 4
    symmetric_planner = "layoutbridge.engines.cpu.symmetric.plan"

    @property
    def backends(self) -> Mapping[str, str | None]:
        return {"blas": None, "kernel": self.no_kernels if self.machine.has_compiler else _REMEDY}

    def without(self, backend: str, remedy: str) -> HostModel:
        return replace(self, no_kernels=remedy)

    def worth_compiling(self, nbytes: int, flops: int) -> bool:
        return nbytes >= costs.KERNEL_LEAST_BYTES or flops >= costs.KERNEL_LEAST_FLOPS

    def handicapped(self, trial: PlanBuilder) -> float:
        copies = [x.copied_bytes for x in trial.steps if isinstance(x, Combine) and x.copied_bytes]
        if copies or not trial.compiles:
            seconds = with_copy_handicap(trial) + bool(copies) * 1e-6 * costs.COPY_MICROSECONDS
        else:
            seconds = trial.seconds * (1 + costs.PACKING_PERCENT / 100 * bool(trial.copied_bytes))
        if trial.compiles and not trial.settings.reused:
            seconds += _least_gain(trial) + seconds * costs.KERNEL_LEAST_GAIN_PERCENT / 100
        return seconds * _WHOLE_COPY_HANDICAP if max(copies, default=0) > WHOLE_BYTES else seconds

    def product_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        gemm = self._in_place(builder, work)
        kernels = list(self._kernel_routes(builder, work, gemm))
        regular = not any(term.buffer.irregularity for term in work.matrices)
        has_kernel, has_blas = any(x.trial for x in kernels), builder.allows("blas")
        if not work.groups.k and work.c is None and regular and (has_blas or has_kernel):
            yield ELEMENTWISE
        elif not has_blas:
            pass
        elif not (regular and has_kernel and _outruns_copies(builder, work)):
            yield from blas_routes(builder, work, self.machine)
        elif gemm is not None:
            yield next(blas_routes(builder, work, self.machine))
        yield from kernels

    def fused_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        if builder.allows("blas"):
            yield from blocked_routes(builder, work, self.machine)
        yield from self._kernel_routes(builder, work, self._in_place(builder, work))

    def _in_place(self, builder: PlanBuilder, work: Contraction) -> Gemm | None:
        """The GEMM that a kernel would have to beat, if there are both."""
        both = builder.allows("blas") and _may_use_kernels(builder)
        return in_place(builder, work, self.machine) if both else None

    def _kernel_routes(
        self, builder: PlanBuilder, work: Contraction, gemm: Gemm | None
    ) -> Iterator[Route]:
        if not _may_use_kernels(builder):
            return
        # Planning takes time too, and the kernels never beat BLAS at its best.
        if gemm is not None and (builder.settings.copy or not work.epilogue):
            library = library_for(builder, work, self.machine)
            at_best = not (library.is_narrow or library.crowded)
            if at_best and is_dense(gemm.product.sizes, gemm.product.a.dtype):
                return
            thin_at_best = gemm.engine == TORCH and self.machine.thin_torch
            if thin_at_best and has_blas(work.work) and is_thin_layer(*gemm.product.sizes):
                return
            if gemm.seconds < costs.KERNEL_SECONDS + _least_gain(builder):
                return
        yield from kernel_routes(builder, work, self.machine, is_ones(work.b))

    def sum_routes(self, builder: PlanBuilder, work: Contraction) -> Iterator[Route]:
        if builder.allows("blas"):
            yield Route("the library's sum", partial(add_reduce, machine=self.machine))
        if _may_use_kernels(builder):
            yield from kernel_routes(builder, work, self.machine, sums=True)
        if not builder.allows("blas") or suits_ones(builder, reduction(builder, work)):
            yield WITH_ONES

    def combine_routes(self, builder: PlanBuilder, work: Combine) -> Iterator[Route]:
        # A forced backend does an elementwise call itself. Either may copy for a product.
        forced, machine = not builder.allows("blas"), self.machine
        if _may_use_kernels(builder) and (
            forced
            or library_pass(builder, work, machine).seconds
            > costs.KERNEL_SECONDS + _least_gain(builder)
        ):
            yield (route := pass_route(builder, work, machine))
            if forced and (route.trial or builder.settings.op):
                return
        yield Route("the library's pass", partial(add_combine, machine=machine))

    def add_pairs(self, builder: PlanBuilder, pairs: Iterable[Contraction]) -> None:
        if builder.allows("kernel"):
            worker = HostModel(replace(self.machine, cores=1))
            add_chains(builder, pairs, chains.fuser(self.machine, worker))
        else:
            add_apart(builder, pairs)

    def add_fill(self, builder: PlanBuilder, step: Fill) -> None:
        builder.steps.append(replace(step, engine=NUMPY, seconds=costs.STEP_SECONDS))


def _may_use_kernels(builder: PlanBuilder) -> bool:
    # Small work takes a kernel only if that is the one way to spare a forbidden copy.
    return (builder.may_compile or not builder.settings.copy) and builder.allows("kernel")


def _outruns_copies(builder: PlanBuilder, work: Contraction) -> bool:
    """Whether a kernel is so sure to beat BLAS on copies that weighing those would waste time."""
    wide, sizes = work.work.accumulator, [builder.volume(modes) for modes in work.groups]
    nbytes = sum(builder.volume(term.strides) for term in work.matrices) * wide.itemsize
    favours_blas = wide.is_exact or work.work == BFLOAT16 or is_dense(sizes, wide)
    return nbytes >= costs.SLOW_COPY_BYTES and not (favours_blas or builder.settings.reused)


def _least_gain(builder: PlanBuilder) -> float:
    return 0 if builder.settings.reused else 1e-6 * costs.KERNEL_LEAST_GAIN_MICROSECONDS
