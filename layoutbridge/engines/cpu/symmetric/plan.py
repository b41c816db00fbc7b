"""Plan a product whose result is symmetric or Hermitian, so that it comes out exactly so."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from math import isqrt, prod
from typing import TypeGuard

from layoutbridge.core.dtypes import DType
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blas import NUMPY
from layoutbridge.engines.cpu.blas.library import Library
from layoutbridge.engines.cpu.blas.steps import has_blas
from layoutbridge.engines.cpu.groups.plan import with_engine
from layoutbridge.engines.cpu.simd.dots import has_units
from layoutbridge.engines.cpu.simd.steps import TiledProduct
from layoutbridge.engines.cpu.symmetric import KERNELS, LIBRARY
from layoutbridge.engines.cpu.symmetric.steps import Mirror, Triangle
from layoutbridge.engines.multipliers import mirrors_serially
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import Axis, fold
from layoutbridge.planning.modes import Contraction, axes_of, terms_of
from layoutbridge.planning.product import Product
from layoutbridge.planning.routes import Model, NotApplicable
from layoutbridge.planning.schedule import Schedule, scale_of, schedule
from layoutbridge.planning.sizes import TRIANGLE_PRODUCTS
from layoutbridge.planning.step import Gemm, ProductStep
from layoutbridge.planning.symmetry import Symmetry, symmetry_of
from layoutbridge.problem.problem import Problem
from layoutbridge.problem.settings import Factor

# The sides of the blocks on the diagonal, for the kernels and for one thread of a library.
_KERNEL_SIDE, _LIBRARY_SIDE = 64, 256
# With shorter rows, the kernels compute the second triangle sooner than they copy the first.
_FEWEST_BYTES = 384
# With fewer terms, NumPy's mirroring takes a good part of the time.
_SLOW_MIRROR_TERMS = 512


def plan_symmetric(
    problem: Problem, model: Model, usual: Callable[[Problem], Schedule]
) -> Schedule:
    """``usual`` gives the plan that takes no notice of the symmetry."""
    if (symmetry := symmetry_of(problem)) is None or problem.work.is_exact:
        return usual(problem)
    m, k = (prod(problem.equation.extents[i] for i in modes) for modes in symmetry[1:4:2])
    large = prod(problem.equation.extents) >= TRIANGLE_PRODUCTS
    tall = large and m >= 2 * _KERNEL_SIDE
    own = cache(partial(_triangle, problem, model, symmetry))
    if tall and _repays_mirror(k, problem.work) and _compiles(steps := own()):
        return steps
    on_torch = problem.settings.rules == "torch"
    if on_torch and mirrors_serially(m, k, problem.work.accumulator):
        # So small a product wakes none of NumPy's threads, and its own mirroring is the cheapest.
        on_numpy = problem._replace(settings=problem.settings._replace(rules="numpy"))
        whole = usual(on_numpy)._replace(problem=problem, links=None)
    else:
        whole = usual(problem)
    by_numpy = _numpy_mirrors(whole, symmetry)
    if _sums_alike(whole, symmetry) or (by_numpy and not large):
        return whole
    if k < _SLOW_MIRROR_TERMS and _compiles(steps := own()):
        return steps
    if by_numpy:
        return whole
    # The library's blocks would widen half types many times over, and miss the matrix units.
    if tall and (steps := own()) and (_compiles(steps) or problem.work.itemsize > 2):
        return steps
    out = terms_of(problem)["out"]
    extents = problem.equation.extents
    batch, rows, columns = (
        tuple(Axis(extents[mode], (out.strides[mode],)) for mode in modes) for modes in symmetry[:3]
    )
    seconds = costs.STEP_SECONDS + prod(problem.out.shape) * costs.UFUNC_LOOP_SECONDS
    threads = model.machine.cores if on_torch else 1  # type: ignore[attr-defined]
    mirror = Mirror(
        *(out.buffer, fold(batch), rows, columns, symmetry.hermitian, threads),
        engine=LIBRARY,
        seconds=seconds,
    )
    return whole._replace(steps=(*whole.steps, mirror), links=None)


def _repays_mirror(k: int, work: DType) -> bool:
    return k * work.itemsize >= _FEWEST_BYTES


def _compiles(steps: Schedule | None) -> TypeGuard[Schedule]:
    return steps is not None and steps.steps[-1].engine.compiles


def _sums_alike(steps: Schedule, symmetry: Symmetry) -> bool:
    """Whether these steps add the terms of every element in one order, as the kernels do."""
    products = [step for step in steps.launched if isinstance(step, ProductStep)]
    if symmetry.k or products:
        return bool(products) and all(isinstance(step, TiledProduct) for step in products)
    return steps.problem.work.kind == "f" and steps.problem.settings.alpha == Factor.ONE


def _numpy_mirrors(steps: Schedule, symmetry: Symmetry) -> bool:
    """NumPy sees the symmetry of real matrices that it is given in place."""
    problem, launched = steps.problem, steps.launched
    gemm = launched[0]
    if len(launched) > 1 or not isinstance(gemm, Gemm) or gemm.engine != NUMPY:
        return False
    p, extents = gemm.product, problem.equation.extents
    whole = p.sizes.m == p.sizes.n == prod(extents[mode] for mode in symmetry.m)
    return whole and problem.out_is_new and p.a.dtype.kind == "f" and has_blas(p.a.dtype)


def _triangle(problem: Problem, model: Model, symmetry: Symmetry) -> Schedule | None:
    if not problem.settings.copy:
        return None
    try:
        return schedule(problem, model, add=partial(_add_triangle, symmetry=symmetry))
    except BackendError:
        return None


def _product(builder: PlanBuilder, problem: Problem, symmetry: Symmetry) -> Product:
    """The product with one axis in each of m, n and k, and with the rows of out along n."""
    a, b, out = terms_of(problem).values()
    if out.fastest in symmetry.m:
        a, b, symmetry = b, a, symmetry._replace(m=symmetry.n, n=symmetry.m)
    terms, extents = (a, b, out), builder.extents
    batch, m, n, k = (axes_of(modes, terms, extents) for modes in symmetry[:4])
    if len(m) > 1 or len(n) > 1 or len(k) > 1 or n[0].strides[-1] != 1:
        raise NotApplicable("the result is no stack of matrices with adjacent columns")
    if out.negated and problem.settings.activation:
        raise NotApplicable("a negated view takes no activation")
    work = Contraction(a, b, out, problem.work, scale_of(problem, 0))
    product = builder.product(work._replace(epilogue=problem.epilogue))  # type: ignore[arg-type]
    return product._replace(batch=batch, m=m, n=n, k=k or (Axis(1, (0, 0, 0)),))


def _add_triangle(builder: PlanBuilder, problem: Problem, symmetry: Symmetry) -> None:
    p, machine = _product(builder, problem, symmetry), builder.model.machine  # type: ignore[attr-defined]
    _, m, _, k = p.sizes
    step = with_engine(builder, Triangle(p, builder.model, builder.settings, symmetry.hermitian, m))
    by_kernels, wide = step.engine.compiles, p.work.accumulator
    if _repays_mirror(k, p.work) or not by_kernels:
        # The matrix units multiply a small block sooner than it is packed.
        packed = _KERNEL_SIDE * (1 + has_units(p, machine))
        step = replace(step, side=packed if by_kernels else _LIBRARY_SIDE * isqrt(machine.cores))
    seconds = Library(machine).seconds(p.sizes, wide) * (m + step.side) / (2 * m)
    engine = KERNELS if by_kernels else LIBRARY
    builder.steps.append(replace(step, engine=engine, seconds=seconds))
