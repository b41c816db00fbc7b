"""One planner for every call: a problem becomes a schedule of steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import BACKENDS, Contraction, Epilogue, Model, PlanBuilder, Route
from layoutbridge.planning.epilogue import Fusing, epilogue_routes
from layoutbridge.planning.modes import Term, as_term, group
from layoutbridge.planning.step import ONE, ProductStep, Reduce, Scale, Step
from layoutbridge.problem.problem import Factor, Problem

SCRATCH_ALIGNMENT = 256

# Work below both of these is small: unless its plan is bound, it never waits for a compiler.
SMALL_BYTES = 4 << 20
SMALL_FLOPS = 1 << 28


class Schedule(NamedTuple):
    """A problem's steps. Slots are its tensors, then one for each of ``scratch_offsets``."""

    problem: Problem
    model: Model
    steps: tuple[Step, ...]
    scratch_offsets: tuple[int, ...]
    scratch_bytes: int
    notes: tuple[str, ...]

    @property
    def copied_bytes(self) -> int:
        return sum(step.copied_bytes for step in self.steps)

    @property
    def backend(self) -> str:
        """The backend of the costliest product, or else of the costliest step."""
        main = max(
            self.steps, key=lambda s: (isinstance(s, ProductStep | Reduce), s.seconds), default=None
        )
        chosen = next(iter(self.model.backends)) if main is None else BACKENDS[main.engine]
        return self.problem.settings.backend or chosen

    def __str__(self) -> str:
        lines = [f"{name}: {spec}" for name, spec in self.problem.tensors.items()]
        lines += [f"{i}. [{step.engine}] {step}" for i, step in enumerate(self.steps, 1)]
        lines += self.notes
        lines.append(f"copied: {self.copied_bytes:,} bytes; scratch: {self.scratch_bytes:,} bytes")
        return "\n".join(lines)


def terms_of(problem: Problem) -> dict[str, Term]:
    """Every tensor by name. Those that are no operand align with the result's last axes."""
    inputs, output, _ = problem.equation
    terms = {}
    for slot, (name, spec) in enumerate(problem.tensors.items()):
        modes = inputs[slot] if slot < len(inputs) else (-1,) * len(spec.shape) + output
        modes = modes[len(modes) - len(spec.shape) :]
        term = as_term(name, slot, spec, modes)
        if name == "c" or (problem.settings.op and name != "out" and not problem.out_is_new):
            term = term._replace(buffer=term.buffer._replace(may_be_out=True))
        terms[name] = term
    return terms


def begin(problem: Problem, model: Model, rank: int = 0) -> PlanBuilder:
    settings, extents, tensors = problem.settings, problem.equation.extents, problem.tensors
    if settings.backend is not None:
        if settings.backend not in model.backends:
            raise BackendError(
                f"backend={settings.backend!r} does not run on {problem.out.device}. "
                f"Choose from {', '.join(model.backends)}, or omit it."
            )
        if remedy := model.backends[settings.backend]:
            raise BackendError(f"backend={settings.backend!r} is not installed. {remedy}")
    large = sum(spec.nbytes for spec in tensors.values()) >= SMALL_BYTES or (
        len(problem.operands) == 2 and 2 * prod(extents) >= SMALL_FLOPS
    )
    may_compile = large or settings.reused or settings.backend == "kernel"
    return PlanBuilder(model, settings, dict(enumerate(extents)), len(tensors), may_compile, rank)


def schedule(problem: Problem, model: Model, rank: int = 0) -> Schedule:
    """Plan a problem for a device. The same problem and model always give the same steps."""
    builder = begin(problem, model, rank)
    if 0 not in problem.out.shape:
        (_elementwise if problem.settings.op else _contraction)(builder, problem)
    offsets, size = _place(builder)
    return Schedule(problem, model, tuple(builder.steps), offsets, size, tuple(builder.notes))


def _scale(problem: Problem, position: int) -> Scale:
    return ONE if problem.settings.factors[position] == Factor.ONE else Scale(position + 1)


def _elementwise(builder: PlanBuilder, problem: Problem) -> None:
    *operands, out = terms_of(problem).values()
    work = problem.work.accumulator
    inputs = [
        (term, _scale(problem, i))
        if factor != Factor.ZERO
        else (builder.constant(0, problem.work), ONE)
        for i, (term, factor) in enumerate(zip(operands, problem.settings.factors, strict=True))
    ]
    builder.combine(inputs, out, work, problem.settings.op or "")


def _contraction(builder: PlanBuilder, problem: Problem) -> None:
    terms = terms_of(problem)
    operands, out = [terms[name] for name in problem.names], terms["out"]
    alpha_factor, beta_factor = problem.settings.factors
    c = None if beta_factor == Factor.ZERO else terms.get("c", out)
    scales = terms.get("scale_a"), terms.get("scale_b")
    bias, activation = terms.get("bias"), problem.settings.activation
    epilogue = Epilogue(bias, activation, scales) if bias or activation or any(scales) else None
    alpha, beta = _scale(problem, 0), _scale(problem, 1)
    last = partial(Contraction, out=out, alpha=alpha, c=c, beta=beta, epilogue=epilogue)
    if alpha_factor == Factor.ZERO or 0 in problem.equation.extents:
        addends = [(term, scale) for term, scale in ((c, beta), (bias, ONE)) if term is not None]
        if not addends:
            builder.fill(out, 0)
        elif epilogue or c is not out or beta != ONE:
            builder.combine(addends, out, problem.work.accumulator, activation=activation)
        return
    if problem.settings.zero_operand:
        operands.append(builder.constant(0, problem.work))
    if len(operands) == 1:
        contraction = last(operands[0], operands[0], work=problem.work)
        if epilogue is None:
            _one_operand(builder, contraction)
        else:
            builder.choose(epilogue_routes(contraction, _one_operand))
        return

    # Intermediates are partial sums, so they are kept in the accumulator's type.
    work, wide = problem.work, problem.work.accumulator
    for i, term in enumerate(operands):
        needed = _modes([*operands[:i], *operands[i + 1 :], out])
        kept = term.ordered(mode for mode in term.strides if mode in needed)
        if len(kept) < len(term.strides):
            operands[i], work = builder.temporary(f"sum of {term.buffer.name}", wide, kept), wide
            _one_operand(builder, Contraction(term, term, operands[i], wide))
    for number, pair in enumerate(_path(builder, operands, out), 1):
        b, a = (operands.pop(i) for i in sorted(pair, reverse=True))
        if operands:
            needed = _modes([*operands, out])
            batch, m, n, _ = group(a, b, [mode for mode in a.strides | b.strides if mode in needed])
            modes = a.ordered(batch), a.ordered(m), b.ordered(n)
            operands.append(builder.temporary(f"intermediate {number}", wide, *modes))
            contraction, work = Contraction(a, b, operands[-1], wide), wide
        else:
            contraction = last(a, b, work=work)
        _multiply(builder, contraction)


def _multiply(builder: PlanBuilder, contraction: Contraction) -> None:
    if contraction.epilogue is None:
        builder.choose(builder.model.product_routes(builder, contraction))
    else:
        fused = (
            builder.model.blas_routes(builder, contraction)
            if isinstance(builder.model, Fusing)
            else ()
        )
        builder.choose([*fused, *epilogue_routes(contraction, _multiply)])


def _modes(terms: Iterable[Term]) -> set[int]:
    return {mode for term in terms for mode in term.strides}


def _one_operand(builder: PlanBuilder, contraction: Contraction) -> None:
    """A copy, a diagonal or a sum of ``a``. Any of them is also a product with ones."""
    summed = [mode for mode in contraction.a.strides if mode not in contraction.out.strides]
    if not summed and contraction.c is None:
        builder.combine(
            [(contraction.a, contraction.alpha)], contraction.out, contraction.work.accumulator
        )
        return

    def with_ones(builder: PlanBuilder) -> None:
        dtype = (
            contraction.a.buffer.dtype
            if contraction.a.buffer.dtype.accumulator == contraction.work
            else contraction.work
        )
        ones = builder.constant(1, dtype, summed)
        _multiply(builder, contraction._replace(b=ones))

    routes: list[Route] = (
        [] if contraction.c is not None else list(builder.model.sum_routes(builder, contraction))
    )
    builder.choose([*routes, with_ones])


def _path(builder: PlanBuilder, operands: Sequence[Term], out: Term) -> Iterator[tuple[int, int]]:
    """Positions to contract in turn. Each result goes to the end of the list."""
    count = len(operands)
    path: Sequence[Sequence[int]] = [(0, 1)]
    if count > 2:
        from opt_einsum import paths

        # Integer modes, unlike letters, hash alike in every process, so ties break alike.
        inputs = [frozenset(term.strides) for term in operands]
        path = paths.auto(inputs, frozenset(out.strides), builder.extents)
    for positions in path:
        rest = sorted(positions)
        if len(rest) == 1:
            raise BackendError(f"opt_einsum gave an order with a lone operand: {path}.")
        other = rest.pop()
        while rest:
            yield rest.pop(), other
            count -= 1
            other = count - 1


def _place(builder: PlanBuilder) -> tuple[tuple[int, ...], int]:
    """Lay the scratch buffers out in one block, reusing the room of those no longer needed."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for number, step in enumerate(builder.steps):
        for buffer in step.buffers:
            if (i := buffer.slot - builder.first_scratch_slot) >= 0:
                first.setdefault(i, number)
                last[i] = number
    sizes = [size + -size % SCRATCH_ALIGNMENT for size in builder.scratch]
    offsets, live, total = [0] * len(sizes), list[int](), 0
    for i, start in first.items():
        live = sorted((j for j in live if last[j] >= start), key=offsets.__getitem__)
        for j in live:
            if offsets[i] + sizes[i] > offsets[j]:
                offsets[i] = offsets[j] + sizes[j]
        live.append(i)
        total = max(total, offsets[i] + sizes[i])
    return tuple(offsets), total
