"""Routes through BLAS: on whole matrices, on panels, or block by block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from layoutbridge.core.dtypes import BFLOAT16, FLOAT16, DType
from layoutbridge.engines.cpu.blas.blocking import add_blocked
from layoutbridge.engines.cpu.blas.library import Library, alternates, is_dots, library_for
from layoutbridge.engines.cpu.blas.steps import has_blas
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.multipliers import SERIAL_GEMM
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.gemm import arrangements, blas_arguments
from layoutbridge.planning.gemm_routes import GemmTypes, gemm_routes
from layoutbridge.planning.loops import ONE, Axis
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.routes import NotApplicable, Route, refusal
from layoutbridge.planning.staging import input_obstacle, output_obstacle
from layoutbridge.planning.step import Gemm
from layoutbridge.problem.epilogue import NO_EPILOGUE

# With m, n and k all this large, BLAS runs near its peak: in a lone GEMM, and in each of a stack.
_DENSE, _DENSE_STACKED = 96, 384
# OpenBLAS takes dot products in place if they have at least _THIN terms and are this few.
_SMALL_DOTS = 1200
_THIN = 32
# Whole tensors are staged only within this much memory. Larger ones go block by block.
WHOLE_BYTES = 8 << 20
# Elements below which blocks are not worth planning, by whether they are integers.
_FEWEST_BLOCKED = {False: 1 << 18, True: 1 << 10}


def in_place(builder: PlanBuilder, work: Contraction, machine: Machine) -> Gemm | None:
    """The fastest way for BLAS to do a contraction's sum as it lies."""
    wide, library = work.work.accumulator, library_for(builder, work, machine)
    if any(input_obstacle(term, wide) for term in work.factors) or output_obstacle(work, [wide]):
        return None
    product = builder.product(work._replace(c=None, epilogue=NO_EPILOGUE))
    steps = (library.gemm(*found) for found in arrangements(product))
    return min(steps, key=lambda step: step.seconds, default=None)


def is_dense(sizes: Sequence[int], dtype: DType) -> bool:
    """Whether a product with these sizes of batch, m, n and k is what BLAS is made for."""
    count, *sides = sizes
    return min(sides) >= (_DENSE_STACKED if count > 1 else _DENSE) and has_blas(dtype)


def blas_routes(builder: PlanBuilder, work: Contraction, machine: Machine) -> Iterator[Route]:
    """Routes in place first, then with whole copies, then in panels and in blocks."""
    library = library_for(builder, work, machine)
    for dtype in _types(work, library):
        for route in gemm_routes(builder, work, library, GemmTypes(dtype, (dtype,))):
            if route.trial and sum(route.trial.scratch) - sum(builder.scratch) > WHOLE_BYTES:
                yield refusal(route.name, "whole copies would take too much memory")
            else:
                yield route
    is_dot = not (work.groups.m or work.groups.n)
    if is_dot and (gemm := in_place(builder, work, machine)) and alternates(gemm.product):
        return
    largest = max(builder.volume(term.strides) for term in work.factors)
    if machine.small_gemms and largest > SERIAL_GEMM // _THIN:
        yield Route("BLAS on panels", partial(_add_panels, library=library))
    # A block of ones would be staged for every run, so the library's own sum is the better rival.
    if not (library.sums and work.c is None and builder.weighs_kernels):
        yield from blocked_routes(builder, work, machine)


def blocked_routes(builder: PlanBuilder, work: Contraction, machine: Machine) -> Iterator[Route]:
    elements = sum(builder.volume(term.strides) for term in work.matrices)
    if elements > _FEWEST_BLOCKED[work.work.is_exact]:
        library = library_for(builder, work, machine)
        yield Route("BLAS on blocks", partial(add_blocked, library=library))


def _types(work: Contraction, library: Library) -> Iterator[DType]:
    """The types to call a GEMM on. Those for half types sum in float32, but cannot scale."""
    yield work.work.accumulator
    terms = (*work.matrices, work.c or work.out)
    if work.alpha != ONE or any(term.negated for term in terms):
        return
    if work.work == FLOAT16 and work.c is None:
        yield FLOAT16
    units = library.on_torch and library.machine.bfloat16_units
    if units and work.work == BFLOAT16 and all(term.buffer.dtype == BFLOAT16 for term in terms):
        yield BFLOAT16


def _add_panels(builder: PlanBuilder, work: Contraction, library: Library) -> None:
    """Cut a few rows times many columns into GEMMs so small that BLAS does not repack them."""
    gemm = in_place(builder, work, library.machine) if work.c is None else None
    if gemm is None or gemm.product.a.dtype.kind != "f" or not is_dots(gemm.arguments):
        raise NotApplicable("these are no real dot products in place")
    p, (_, m, n, k) = gemm.product, gemm.product.sizes
    name, thin = ("m", n) if m > n else ("n", m)
    width = min(_SMALL_DOTS // thin, SERIAL_GEMM // (thin * k))
    if not (1 < thin <= _THIN and k >= _THIN and 8 <= width < max(m, n)):
        raise NotApplicable("BLAS has no kernel for panels of this size")
    ((extent, strides),) = getattr(p, name)
    count, rest = divmod(extent, width)
    panels = Axis(count, tuple(stride * width for stride in strides))
    parts = [p._replace(batch=(*p.batch, panels), **{name: (Axis(width, strides),)})]  # type: ignore[arg-type]
    if rest:
        a, b, out = (
            x.shifted(count * s * x.unit) for x, s in zip(p.matrices, panels.strides, strict=True)
        )
        parts.append(p._replace(a=a, b=b, out=out, **{name: (Axis(rest, strides),)}))  # type: ignore[arg-type]
    builder.steps += [library.gemm(x, blas_arguments(x) or gemm.arguments) for x in parts]
