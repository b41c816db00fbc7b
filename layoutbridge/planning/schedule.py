"""One planner for every call: a problem becomes a schedule of steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, NamedTuple

from layoutbridge.core import dtypes
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import add_sum
from layoutbridge.planning.family import add_by_family
from layoutbridge.planning.loops import ONE, Scale
from layoutbridge.planning.modes import Contraction, Term, terms_of
from layoutbridge.planning.order import bits_of, contraction_order
from layoutbridge.planning.pairs import in_pairs, modes_of
from layoutbridge.planning.routes import Model, NotApplicable
from layoutbridge.planning.scratch import place
from layoutbridge.planning.staging import staged_out
from layoutbridge.planning.step import Compound, Copied, ProductStep, Reduce, Step
from layoutbridge.problem.problem import Problem
from layoutbridge.problem.settings import Factor
from layoutbridge.problem.types import operand_type


class Schedule(NamedTuple):
    """A problem's steps. Slots are its tensors, then one for each of ``scratch_offsets``."""

    problem: Problem
    model: Model
    steps: tuple[Step, ...]
    scratch_offsets: tuple[int, ...]
    scratch_bytes: int
    notes: tuple[str, ...]
    # The matrix products that do all the work, or their staging, if a rule chose them.
    links: Any = None

    @property
    def launched(self) -> tuple[Step, ...]:
        """The steps that are left for engines to run."""
        return tuple(step for step in self.steps if step.engine.launcher)

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def copied_bytes(self) -> int:
        return sum(step.copied_bytes for step in self.steps)

    @property
    def backend(self) -> str:
        """The backend of the costliest product, or else of the costliest step."""
        main = max(
            self.launched,
            key=lambda step: (isinstance(step, ProductStep | Reduce | Compound), step.seconds),
            default=None,
        )
        chosen = next(iter(self.model.backends)) if main is None else main.engine.backend
        return self.problem.settings.backend or chosen

    def __str__(self) -> str:
        lines = [
            f"{x.name}: {x.spec}{f', in the memory of {x.same_as}' if x.same_as else ''}"
            for x in self.problem.operands
        ]
        lines += [f"{i}. [{step.engine.name}] {step}" for i, step in enumerate(self.steps, 1)]
        lines += dict.fromkeys(self.notes)
        lines.append(f"copied: {self.copied_bytes:,} bytes; scratch: {self.scratch_bytes:,} bytes")
        return "\n".join(lines)


def schedule(
    problem: Problem,
    model: Model,
    rank: int = 0,
    add: Callable[[PlanBuilder, Problem], None] | None = None,
) -> Schedule:
    """Plan a problem for a device. The same problem and model always give the same steps.

    ``add`` appends the steps, if a rule has decided them already.
    """
    builder = _begin(problem, model, rank)
    try:
        if 0 not in problem.out.shape:
            (add or (_elementwise if problem.settings.op else _contraction))(builder, problem)
    except NotApplicable as error:
        forced = problem.settings.backend
        remedies = ["Omit backend=."] if forced else filter(None, model.backends.values())
        who = f"backend={forced!r} cannot" if forced else "No installed backend can"
        raise BackendError(f"{who} do this ({error}). {' '.join(remedies)}".strip()) from None
    if not problem.settings.copy:
        builder.require_no_copy()
    offsets, size = place(builder)
    return Schedule(problem, model, tuple(builder.steps), offsets, size, tuple(builder.notes))


def size_of(problem: Problem) -> tuple[int, int]:
    """The bytes of its tensors, and its flops if it is one product."""
    flops = 2 * prod(problem.equation.extents) if len(problem.factors) == 2 else 0
    return sum(operand.spec.nbytes for operand in problem.operands), flops


def _begin(problem: Problem, model: Model, rank: int) -> PlanBuilder:
    settings, extents, specs = problem.settings, problem.equation.extents, problem.specs
    if settings.backend is not None:
        if settings.backend not in model.backends:
            raise BackendError(
                f"backend={settings.backend!r} does not run on {problem.out.device}. "
                f"Choose from {', '.join(model.backends)}, or omit it."
            )
        if remedy := model.backends[settings.backend]:
            raise BackendError(f"backend={settings.backend!r} is not available. {remedy}")
    builder = PlanBuilder(model, settings, dict(enumerate(extents)), len(specs), False, rank)
    builder.weigh(*size_of(problem))
    builder.steps += [
        Copied(name, copied_bytes=specs[name].nbytes, reason=why) for name, why in settings.copied
    ]
    return builder


def scale_of(problem: Problem, position: int) -> Scale:
    return ONE if problem.settings.factors[position] == Factor.ONE else Scale(position + 1)


def _elementwise(builder: PlanBuilder, problem: Problem) -> None:
    terms, settings = terms_of(problem), problem.settings
    inputs = [
        (terms[operand.name], scale_of(problem, i))
        if settings.factors[i] != Factor.ZERO
        else (builder.constant(0, problem.work), ONE)
        for i, operand in enumerate(problem.factors)
    ]
    builder.combine(inputs, terms["out"], problem.work.accumulator, settings.op or "")


def _contraction(builder: PlanBuilder, problem: Problem) -> None:
    terms, settings = terms_of(problem), problem.settings
    out, epilogue = terms["out"], problem.epilogue.map(terms.__getitem__)
    c = None if settings.beta == Factor.ZERO else terms.get("c", out)
    alpha, beta = scale_of(problem, 0), scale_of(problem, 1)
    if settings.alpha == Factor.ZERO or 0 in problem.equation.extents:
        addends = [(x, scale) for x, scale in ((c, beta), (epilogue.bias, ONE)) if x is not None]
        if epilogue.activation and not addends:
            addends = [(builder.constant(0, problem.work), ONE)]
        if not addends:
            builder.fill(out, 0)
        elif epilogue or c is not out or beta != ONE:
            builder.combine(addends, out, problem.work.accumulator, activation=epilogue.activation)
        return
    factors = [_as_cast(builder, terms[operand.name]) for operand in problem.factors]
    whole = Contraction(factors[0], factors[0], out, problem.work, alpha, c, beta, epilogue)
    # Only casting="unsafe" gets here with a result that drops a fraction or a phase.
    lossy = not dtypes.fits_kind(problem.work, problem.out.dtype) and not problem.work.is_exact
    reason = f"casting='unsafe' casts the {problem.work} product" if lossy else None
    with staged_out(builder, whole, reason, problem.work) as work:
        _contract_all(builder, problem, factors, work)


def _as_cast(builder: PlanBuilder, term: Term) -> Term:
    dtype = operand_type(term.buffer.dtype, builder.settings)
    if dtype == term.buffer.dtype:
        return term
    return builder.pack(term, dtype, f"casting='unsafe' casts it to {dtype}", term.modes)


def _contract_all(
    builder: PlanBuilder, problem: Problem, factors: list[Term], whole: Contraction
) -> None:
    """Contract the factors in pairs. The last pair takes the place of those of ``whole``."""
    order = list(_order(problem, factors, whole.out))
    if problem.settings.zero_operand:
        # The zero joins last, and so takes the number that the first result had.
        count = len(factors)
        order = [(i + (i >= count), j + (j >= count)) for i, j in order]
        order.append((count + len(order) if order else 0, count))
        factors = [*factors, builder.constant(0, problem.work)]
    if len(factors) == 1:
        add_by_family(builder, add_sum, whole)
        return
    # Intermediates are partial sums, so they are kept in the accumulator's type.
    work, wide, waiting = whole.work, whole.work.accumulator, dict(enumerate(factors))
    for number, term in enumerate(factors):
        needed = modes_of([*(waiting[i] for i in waiting if i != number), whole.out])
        if len(kept := [mode for mode in term.modes if mode in needed]) < len(term.strides):
            waiting[number], work = (
                builder.temporary(f"sum of {term.buffer.name}", wide, kept),
                wide,
            )
            add_by_family(builder, add_sum, Contraction(term, term, waiting[number], wide))
    pairs = in_pairs(builder, waiting.values(), order, whole._replace(work=work))
    builder.model.add_pairs(builder, pairs)


def _order(problem: Problem, factors: list[Term], out: Term) -> Iterable[tuple[int, int]]:
    inputs = tuple(bits_of(term.strides) for term in factors)
    extents, path = problem.equation.extents, problem.settings.path
    return contraction_order(inputs, bits_of(out.strides), extents, path)
