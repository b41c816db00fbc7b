"""Plan a problem: by rule if one serves it, with steps that say so, and otherwise by search."""

from __future__ import annotations

from functools import partial

from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU, PLAN_ALIGNMENT
from layoutbridge.engines.cpu.blas import NUMPY, TORCH
from layoutbridge.engines.cpu.blas.steps import HostGemm
from layoutbridge.engines.gpu.cublas import CUBLAS
from layoutbridge.engines.gpu.triton.matvec.plan import add_matvec
from layoutbridge.engines.rules import (
    is_bare,
    is_matvec,
    is_plain,
    is_regular,
    links_of,
    rule_for,
    runs_on_torch,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE, Axis
from layoutbridge.planning.modes import Contraction, terms_of
from layoutbridge.planning.product import Product
from layoutbridge.planning.recipes import Link, Recipe
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule, scale_of, schedule
from layoutbridge.planning.staging import finish, staged_out
from layoutbridge.planning.step import Gemm
from layoutbridge.problem.epilogue import NO_EPILOGUE
from layoutbridge.problem.problem import Problem

_NO_MATRIX = "its axes do not fold into matrices that BLAS can use"


def links_for(problem: Problem, model: Model) -> list[Link] | None:
    *given, out = (operand.spec for operand in problem.operands)
    (inputs, output, _), settings = problem.equation, problem.settings
    if problem.keywords not in ((), ("bias",)) or not is_plain(settings, given[0].dtype):
        return None
    if out.alignment < PLAN_ALIGNMENT or not (is_regular(out, given[0]) and out.layout.is_compact):
        return None
    rule = rule_for(given[0].dtype, out.device, len(inputs), settings.rules, lambda: model)
    return links_of(inputs, output, given, settings.path, rule) if rule else None


def plan(problem: Problem, model: Model, rank: int = 0) -> Schedule:
    on_host = "blas" in model.backends
    # The GPU's triangle has no fitted costs, so it must be asked for.
    if problem.factors[-1].same_as and (on_host or problem.settings.backend == "kernel"):
        folder = "cpu.symmetric" if on_host else "gpu.triton.triangle"
        plan_symmetric = load(f"layoutbridge.engines.{folder}.plan").plan_symmetric
        return plan_symmetric(problem, model, partial(_plan, model=model, rank=rank))
    return _plan(problem, model, rank)


def _plan(problem: Problem, model: Model, rank: int) -> Schedule:
    if (links := links_for(problem, model)) is None:
        return schedule(problem, model, rank)
    return schedule(problem, model, add=partial(add_links, links=links))._replace(links=links)


def add_links(builder: PlanBuilder, problem: Problem, links: list[Link]) -> None:
    named, dtype, alpha = terms_of(problem), problem.work, scale_of(problem, 0)
    terms = [(named[x.name], x.modes) for x in problem.factors]
    builder.may_compile = False
    # A bound plan makes its views once.
    is_fixed = problem.settings.reused and not problem.out_is_new
    bare = len(links) == 1 and alpha == ONE and not is_fixed and is_bare(links[0][2])
    for number, (i, j, recipe) in enumerate(links, 1):
        pair, is_last = recipe.pair, number == len(links)
        factors = []
        for (term, modes), side, copied in zip(
            (terms[j], terms[i]) if pair.swapped else (terms[i], terms[j]),
            (pair.left, pair.right),
            (recipe.copies_left, recipe.copies_right),
            strict=True,
        ):
            order = [mode for mode in side.pick(modes) if mode in term.strides] if copied else []
            factors.append(builder.pack(term, dtype, _NO_MATRIX, order) if copied else term)
        kept = [mode for mode in pair.modes if builder.extents[mode] > 1]
        out = named["out"] if is_last else builder.temporary(f"intermediate {number}", dtype, kept)
        epilogue = problem.epilogue.map(named.__getitem__) if is_last else NO_EPILOGUE
        work = Contraction(
            factors[0], factors[1], out, dtype, alpha if is_last else ONE, epilogue=epilogue
        )
        reason = "BLAS writes its axes in another order" if pair.turn else None
        with staged_out(builder, work, reason, dtype, kept) as staged:
            _add_product(builder, staged, recipe, problem.out.device == CPU, bare)
        terms.append((out, pair.modes))
    builder.notes.append("went to the library by rule, with no search")
    if problem.out.device != CPU and builder.scratch:
        builder.notes.append("on their own current stream, torch and CuPy make such copies")


def _add_product(
    builder: PlanBuilder, work: Contraction, recipe: Recipe, on_host: bool, bare: bool
) -> None:
    _, batch, _, m, n, k, (a_turned, lda), (b_turned, ldb), *_ = recipe
    biased = (0,) * len(work.epilogue.tensors) if not on_host else ()
    stacked, stride = list[Axis](), m * n
    for extent, *strides in reversed(batch):
        stacked.insert(0, Axis(extent, (*strides, stride, *biased)))
        stride *= extent
    (a_m, a_k), (b_k, b_n) = ((1, ld) if t else (ld, 1) for t, ld in (recipe.left, recipe.right))
    lines = (
        Axis(m, (a_m, 0, n, *biased)),
        Axis(n, (0, b_n, 1, *(1 for _ in biased))),
        Axis(k, (a_k, b_k, 0, *biased)),
    )
    rows, columns, terms = ((axis,) if axis.extent > 1 else () for axis in lines)
    product = Product(
        *(
            work.a.buffer,
            work.b.buffer,
            work.out.buffer,
            None,
            tuple(stacked),
            rows,
            columns,
            terms,
        ),
        *(work.alpha, ONE, work.work, "full"),
        NO_EPILOGUE if on_host else work.epilogue.map(lambda term: term.buffer),
    )
    if not on_host and is_matvec(recipe):
        add_matvec(builder, product, builder.model.device)  # type: ignore[attr-defined]
        return
    number, a_step, b_step = batch[-1] if batch else (1, 0, 0)
    arguments = GemmArgs(
        *("NT"[b_turned], "NT"[a_turned], n, m, k, ldb, lda, n),
        *(number, b_step, a_step, m * n if batch else 0, True),
    )
    engine = NUMPY if on_host else CUBLAS
    if on_host and runs_on_torch(m * n * k, builder.settings.rules, bare):
        engine = TORCH
    builder.steps.append((HostGemm if on_host else Gemm)(product, arguments, engine=engine))
    if on_host and work.epilogue:
        finish(builder, work._replace(alpha=ONE), work.out)
        if engine is TORCH and bare:
            builder.notes.append("torch.addmm does both steps")
