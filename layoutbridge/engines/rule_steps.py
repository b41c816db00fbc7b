"""Plan a problem: by rule if one serves it, with steps that say so, and otherwise by search."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from layoutbridge.core.dtypes import DType
from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU, PLAN_ALIGNMENT, compact_strides
from layoutbridge.engines.cpu.blas import NUMPY, TORCH
from layoutbridge.engines.cpu.blas.steps import HostGemm
from layoutbridge.engines.gpu.cublas import CUBLAS
from layoutbridge.engines.gpu.triton.matvec.plan import add_matvec
from layoutbridge.engines.rule_staging import Staging, staging_of
from layoutbridge.engines.rules import (
    interleaves,
    is_bare,
    is_matvec,
    is_plain,
    is_regular,
    links_of,
    rule_for,
    runs_on_torch,
    shares_stack,
)
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import reduction
from layoutbridge.planning.loops import ONE, Axis
from layoutbridge.planning.modes import Contraction, Term, terms_of
from layoutbridge.planning.product import Product
from layoutbridge.planning.recipes import Link, Modes, Recipe, result_steps
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule, scale_of, schedule
from layoutbridge.planning.staging import finish, input_obstacle, output_obstacle, staged_out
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
    if model.backends.get("cublas"):
        return None
    rule = rule_for(given[0].dtype, out.device, len(inputs), settings.rules, lambda: model)
    return links_of(inputs, output, given, settings.path, rule) if rule else None


def plan(problem: Problem, model: Model, rank: int = 0) -> Schedule:
    if problem.factors[-1].same_as:
        plan_symmetric = load(model.symmetric_planner).plan_symmetric
        return plan_symmetric(problem, model, partial(_plan, model=model, rank=rank))
    return _plan(problem, model, rank)


def _plan(problem: Problem, model: Model, rank: int) -> Schedule:
    if (links := links_for(problem, model)) is not None:
        return schedule(problem, model, add=partial(_add_plain, links=links))._replace(links=links)
    if (staging := staging_for(problem)) is not None:
        return schedule(problem, model, add=partial(_add_staged, staging=staging))._replace(
            links=staging
        )
    return schedule(problem, model, rank)


def staging_for(problem: Problem) -> Staging | None:
    if not problem.out_is_new or problem.factors[-1].same_as:
        return None
    inputs, output, _ = problem.equation
    given = [operand.spec for operand in problem.operands[:-1]]
    return staging_of(inputs, output, given, problem.keywords, problem.settings)


def _add_plain(builder: PlanBuilder, problem: Problem, links: list[Link]) -> None:
    named = terms_of(problem)
    terms = [(named[x.name], x.modes) for x in problem.factors]
    work = _whole(problem, named, problem.work)
    bare = len(links) == 1 and work.alpha == ONE and is_bare(links[0][2])
    _add_links(builder, problem, links, terms, work, bare)


def _whole(problem: Problem, named: dict[str, Term], dtype: DType) -> Contraction:
    """All of a problem but its factors."""
    out, alpha, beta = named["out"], scale_of(problem, 0), scale_of(problem, 1)
    epilogue = problem.epilogue.map(named.__getitem__)
    return Contraction(out, out, out, dtype, alpha, named.get("c"), beta, epilogue)


def _add_staged(builder: PlanBuilder, problem: Problem, staging: Staging) -> None:
    named, wide, terms = terms_of(problem), staging.wide, []
    work, out = _whole(problem, named, wide), named["out"]
    builder.may_compile = False
    for term, view in zip(named.values(), staging.views, strict=False):
        kept = [mode for mode in view.modes if mode in term.strides]
        if view.summed:
            name = f"sum of {term.buffer.name}"
            if staging.casts_on_torch(term.buffer.dtype, view.shape, summed=True):
                why = f"it is {term.buffer.dtype} and the sum needs {wide}"
                term = builder.pack(term, wide, why, term.modes)
            total = builder.temporary(name, wide, kept) if staging.links else out
            step = reduction(builder, Contraction(term, term, total, wide))
            builder.steps.append(replace(step, engine=NUMPY))
            term = total
        elif not staging.links:
            builder.combine([(term, ONE)], out, wide)
        elif reason := input_obstacle(term, wide):
            term = builder.pack(term, wide, reason, kept)
        terms.append((term, view.modes))
    reason = output_obstacle(work._replace(c=None), [wide]) if staging.links else None
    if staging.finishes:
        reason = reason or ""
    with staged_out(builder, work, reason, wide, unfinished=True) as bare:
        _add_links(builder, problem, staging.links, terms, bare, False)


def _add_links(
    builder: PlanBuilder,
    problem: Problem,
    links: list[Link],
    terms: list[tuple[Term, Modes]],
    whole: Contraction,
    bare: bool,
) -> None:
    dtype, alpha = whole.work, whole.alpha
    on_host, of_torch = problem.out.device == CPU, problem.settings.rules == "torch"
    builder.may_compile = False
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
        out = whole.out if is_last else builder.temporary(f"intermediate {number}", dtype, kept)
        epilogue = whole.epilogue if is_last else NO_EPILOGUE
        work = Contraction(
            factors[0], factors[1], out, dtype, alpha if is_last else ONE, epilogue=epilogue
        )
        in_place = on_host and interleaves(pair, recipe.m, recipe.n, recipe.k, dtype, of_torch)
        reason = "BLAS writes its axes in another order" if pair.turn and not in_place else None
        with staged_out(builder, work, reason, dtype, kept) as staged:
            _add_product(builder, staged, recipe, on_host, bare, in_place)
        terms.append((out, pair.modes))
    builder.notes.append("went to the library by rule, with no search")
    if not on_host and builder.scratch:
        builder.notes.append("on their own current stream, torch and CuPy make such copies")


def _add_product(
    builder: PlanBuilder,
    work: Contraction,
    recipe: Recipe,
    on_host: bool,
    bare: bool,
    interleaved: bool,
) -> None:
    _, batch, _, m, n, k, (a_turned, lda), (b_turned, ldb), *_ = recipe
    biased = (0,) * len(work.epilogue.tensors) if not on_host else ()
    compact = compact_strides([*[extent for extent, _, _ in batch], m, n])[:-1]
    *steps, ldc = result_steps(recipe) if interleaved else compact
    stacked = [
        Axis(extent, (*strides, step, *biased))
        for (extent, *strides), step in zip(batch, steps, strict=True)
    ]
    (a_m, a_k), (b_k, b_n) = ((1, ld) if t else (ld, 1) for t, ld in (recipe.left, recipe.right))
    lines = (
        Axis(m, (a_m, 0, ldc, *biased)),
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
        *("NT"[b_turned], "NT"[a_turned], n, m, k, ldb, lda, ldc),
        *(number, b_step, a_step, steps[-1] if batch else 0, True),
    )
    engine, rules = CUBLAS, builder.settings.rules
    if on_host:
        suits = bare or shares_stack(recipe, work.work.itemsize, rules, lambda: builder.model)
        engine = TORCH if runs_on_torch(m, n, k, work.work, rules, suits) else NUMPY
    builder.steps.append((HostGemm if on_host else Gemm)(product, arguments, engine=engine))
    if on_host and work.epilogue:
        finish(builder, work._replace(alpha=ONE), work.out)
        if engine is TORCH and bare:
            builder.notes.append("torch.addmm does both steps")
