"""The schedule of a problem whose slices have given lengths."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice, product

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import FLOAT64, DType
from layoutbridge.core.integers import round_up
from layoutbridge.core.layout import TensorSpec, alignment_of, compact_strides
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.modes import Contraction, terms_of
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule, scale_of, schedule
from layoutbridge.planning.scratch import SCRATCH_ALIGNMENT
from layoutbridge.planning.slicing.cuts import Lengths, slice_count
from layoutbridge.planning.slicing.step import Block, Piece, Sliced, SlicedMode
from layoutbridge.planning.staging import finish
from layoutbridge.planning.step import Copied, Engine, Step
from layoutbridge.problem.operands import Operand, Role
from layoutbridge.problem.problem import Problem
from layoutbridge.problem.settings import Factor

Planner = Callable[[Problem], Schedule]

# Parts are added one after another, which single precision does not survive for long.
_SHORT_SUM = 64


def sliced(
    problem: Problem, model: Model, plan: Planner, lengths: Lengths, reason: str, every: bool
) -> Schedule:
    """Without ``every``, the shorter last slices are left out, and the result cannot run."""
    extents, output = problem.equation.extents, problem.equation.output
    slowest_first = terms_of(problem)["out"].ordered(range(len(extents)))
    cut = {
        m: _sliced_mode(problem, m, lengths[m]) for m in slowest_first if lengths[m] < extents[m]
    }
    kept, summed = ([mode for mode in cut if (mode in output) == x] for x in (True, False))
    aligned, tensors = _aligned(problem, [*cut.values()]), len(problem.operands)

    def variants(modes: list[int]) -> Iterable[tuple[int, ...]]:
        return islice(product(*(cut[mode].slices for mode in modes)), None if every else 1)

    part = problem.work.accumulator
    is_long = slice_count(extents, lengths, summed) > _SHORT_SUM and not part.is_exact
    total = dtypes.promote(part, FLOAT64) if is_long else part
    blocks = {}
    for outer in variants(kept):
        block = _shortened(aligned, dict(zip(kept, outer, strict=True)))
        if not summed:
            blocks[outer] = Block((), {(): (Piece(plan(block), tuple(range(tensors))),)}, ())
            continue
        sums = _Sums(block, model, _scratch(block, "part", part), _scratch(block, "total", total))
        add = sums.addition()
        parts = {
            inner: (sums.product(plan, dict(zip(summed, inner, strict=True))), add)
            for inner in variants(summed)
        }
        blocks[outer] = Block((sums.start(),), parts, (sums.end(),))
    offsets = [0]
    for dtype in (part, total) if summed else ():
        nbytes = dtype.itemsize * slice_count(lengths, (1,) * len(lengths), output)
        offsets.append(offsets[-1] + round_up(nbytes, SCRATCH_ALIGNMENT))
    step = Sliced(
        tuple(cut[mode] for mode in kept),
        tuple(cut[mode] for mode in summed),
        blocks,
        tensors,
        tuple(offsets),
        reason=reason,
    )
    return _as_schedule(problem, model, step)


def first_piece(step: Sliced) -> Piece:
    """What contracts a slice of full length."""
    return next(step.pieces)[0]


def _as_schedule(problem: Problem, model: Model, step: Sliced) -> Schedule:
    pieces, first = [*step.pieces], first_piece(step).schedule
    step = replace(
        step,
        engine=Engine("slices", first.backend, "layoutbridge.engines.slices"),
        seconds=sum(x.schedule.seconds * times for x, times in pieces),
        copied_bytes=sum(x.schedule.copied_bytes * times for x, times in pieces),
    )
    steps: list[Step] = [
        Copied(name, copied_bytes=problem.specs[name].nbytes, reason=why)
        for name, why in problem.settings.copied
    ]
    size = step.offsets[-1] + max(x.schedule.scratch_bytes for x, _ in pieces)
    return Schedule(problem, model, (*steps, step), (0,), size, first.notes)


def _sliced_mode(problem: Problem, mode: int, length: int) -> SlicedMode:
    strides = [x.strides.get(mode, 0) * x.buffer.unit for x in terms_of(problem).values()]
    name = next(
        f"axis {x.modes.index(mode)} of {x.name}"
        for x in (problem.operands[-1], *problem.factors)
        if mode in x.modes and x.spec.shape[x.modes.index(mode)] > 1
    )
    return SlicedMode(name, problem.equation.extents[mode], length, tuple(strides))


def _aligned(problem: Problem, modes: Sequence[SlicedMode]) -> Problem:
    """The problem with only as much alignment as every slice has, and none of its own copies."""
    operands = []
    for slot, operand in enumerate(problem.operands):
        steps = (mode.length * mode.strides[slot] for mode in modes)
        spec = operand.spec._replace(alignment=alignment_of(operand.spec.alignment, *steps))
        operands.append(operand._replace(spec=spec, same_as=None if modes else operand.same_as))
    settings = problem.settings._replace(copied=(), memory_limit=None, progress=False)
    return problem._replace(operands=tuple(operands), settings=settings, out_is_new=False)


def _shortened(problem: Problem, lengths: dict[int, int]) -> Problem:
    extents = tuple(lengths.get(mode, n) for mode, n in enumerate(problem.equation.extents))
    operands = []
    for x in problem.operands:
        shape = (
            min(n, lengths.get(mode, n)) for mode, n in zip(x.modes, x.spec.shape, strict=True)
        )
        operands.append(x._replace(spec=x.spec._replace(shape=tuple(shape))))
    equation = problem.equation._replace(extents=extents)
    return problem._replace(equation=equation, operands=tuple(operands))


def _scratch(block: Problem, name: str, dtype: DType) -> Operand:
    """A compact tensor with the shape of ``out``, and with its axes in the same order."""
    out = block.operands[-1]
    order = terms_of(block)["out"].ordered(out.modes)
    strides = compact_strides([block.equation.extents[mode] for mode in order])
    turned = tuple(strides[order.index(mode)] for mode in out.modes)
    spec = TensorSpec(out.spec.shape, turned, dtype, out.spec.device)
    return Operand(name, Role.FACTOR, spec, out.modes)


class _Sums:
    """The pieces of a block whose sum is sliced. The result is still rounded only once."""

    def __init__(self, block: Problem, model: Model, part: Operand, total: Operand) -> None:
        self.block, self.model, self.part, self.total = block, model, part, total
        self.part_slot, self.total_slot = len(block.operands), len(block.operands) + 1

    def product(self, plan: Planner, lengths: dict[int, int]) -> Piece:
        problem = _shortened(self.block, lengths)
        bare = problem._replace(
            operands=(*problem.factors, self.part._replace(name="out", role=Role.OUT)),
            work=self.part.spec.dtype,
            settings=problem.settings._replace(factors=(Factor.ONE, Factor.ZERO), activation=None),
        )
        return Piece(plan(bare), (*range(len(bare.factors)), self.part_slot))

    def start(self) -> Piece:
        def add(builder: PlanBuilder, problem: Problem) -> None:
            builder.fill(terms_of(problem)["total"], 0)

        return self._piece(add, (self.total,), (self.total_slot,))

    def addition(self) -> Piece:
        def add(builder: PlanBuilder, problem: Problem) -> None:
            part, total = terms_of(problem).values()
            builder.combine([(total, ONE), (part, ONE)], total, total.buffer.dtype)

        return self._piece(add, (self.part, self.total), (self.part_slot, self.total_slot))

    def end(self) -> Piece:
        def add(builder: PlanBuilder, problem: Problem) -> None:
            terms = terms_of(problem)
            total, out = terms["total"], terms["out"]
            c = None if problem.settings.beta == Factor.ZERO else terms.get("c", out)
            alpha, beta = scale_of(problem, 0), scale_of(problem, 1)
            epilogue = problem.epilogue.map(terms.__getitem__)
            work = Contraction(total, total, out, total.buffer.dtype, alpha, c, beta, epilogue)
            finish(builder, work, total)

        count = len(self.block.factors)
        slots = self.total_slot, *range(count, self.part_slot)
        return self._piece(add, (self.total, *self.block.operands[count:]), slots)

    def _piece(
        self,
        add: Callable[[PlanBuilder, Problem], None],
        operands: tuple[Operand, ...],
        slots: tuple[int, ...],
    ) -> Piece:
        equation = self.block.equation._replace(inputs=(self.total.modes,))
        problem = self.block._replace(equation=equation, operands=operands)
        return Piece(schedule(problem, self.model, add=add), slots)
