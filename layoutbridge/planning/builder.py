"""A plan in the making: its steps so far, its scratch memory, and the choice between routes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import lcm, prod
from typing import Any, TypeVar

from layoutbridge.core.dtypes import UINT8, DType
from layoutbridge.core.integers import round_up
from layoutbridge.core.layout import GPU_LINE_BYTES, PLAN_ALIGNMENT
from layoutbridge.errors import CopyRequiredError, ExchangeError
from layoutbridge.planning.loops import ONE, Buffer, Scale
from layoutbridge.planning.modes import Contraction, Groups, Term, axes_of
from layoutbridge.planning.product import OUT, Product
from layoutbridge.planning.routes import Model, NotApplicable, Route
from layoutbridge.planning.step import Combine, Fill, Step
from layoutbridge.problem.settings import Settings

Work = TypeVar("Work")
Routes = Callable[["PlanBuilder", Work], Iterable[Route]]
# A route, with the function that offered it.
Choice = tuple[Routes[Any], Route]

_RIVALS_SHOWN = 3
_LONG_ROW = 4 * GPU_LINE_BYTES


@dataclass(slots=True)
class PlanBuilder:
    """``may_compile`` says that the work is large enough to weigh a wait for a compiler.

    ``rank`` takes the route so many places behind the favourite, which is how tuning sees them.
    ``choices`` are the routes taken so far. A ``script`` holds routes to take without a search,
    the next one last.
    """

    model: Model
    settings: Settings
    extents: dict[int, int]
    first_scratch_slot: int
    may_compile: bool
    rank: int = 0
    scratch: list[int] = field(default_factory=list)
    script: list[Choice] | None = None
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum([step.seconds for step in self.steps])

    @property
    def copied_bytes(self) -> int:
        return sum([step.copied_bytes for step in self.steps])

    @property
    def compiles(self) -> bool:
        return any(step.engine.compiles for step in self.steps)

    def weigh(self, nbytes: int, flops: int) -> None:
        """Decide ``may_compile`` for the work that comes next."""
        asked = self.settings.reused or self.settings.backend == "kernel"
        self.may_compile = asked or self.model.worth_compiling(nbytes, flops)

    @property
    def weighs_kernels(self) -> bool:
        return self.may_compile and self.allows("kernel")

    def allows(self, backend: str) -> bool:
        """Whether a product may run on a backend: it is installed, and no other is forced."""
        return self.model.backends[backend] is None and self.settings.backend in (None, backend)

    def volume(self, modes: Iterable[int]) -> int:
        return prod([self.extents[mode] for mode in modes])

    def new_mode(self, extent: int) -> int:
        mode = max(self.extents, default=0) + 1
        self.extents = self.extents | {mode: extent}
        return mode

    def reserve(self, name: str, dtype: DType, count: int) -> Buffer:
        """Scratch memory for ``count`` elements, which lives from its first use to its last."""
        self.scratch.append(count * dtype.itemsize)
        slot = self.first_scratch_slot + len(self.scratch) - 1
        return Buffer(name, slot, dtype, dtype.itemsize, PLAN_ALIGNMENT)

    def temporary(
        self, name: str, dtype: DType, *groups: Sequence[int], padded: Sequence[int] = ()
    ) -> Term:
        """A scratch tensor with these groups of modes, slowest first.

        ``padded`` rounds the sizes of the last groups up to these multiples. Long rows that are
        padded to vectors also fill whole lines.
        """
        strides, count = {}, 1
        multiples = [1] * (len(groups) - len(padded)) + list(padded)
        if padded and padded[-1] > 1 and self.volume(groups[-1]) * dtype.itemsize >= _LONG_ROW:
            multiples[-1] = lcm(padded[-1], GPU_LINE_BYTES // dtype.itemsize)
        for modes, multiple in zip(reversed(groups), reversed(multiples), strict=True):
            unit = count
            for mode in reversed(modes):
                strides[mode] = count
                count *= self.extents[mode]
            count = round_up(count, unit * multiple)
        spare = bool(padded) and padded[-1] * dtype.itemsize % PLAN_ALIGNMENT == 0
        return Term(self.reserve(name, dtype, count)._replace(padded=spare), strides, own=True)

    def fill(self, out: Term, value: int) -> None:
        self.model.add_fill(
            self, Fill(out.buffer, axes_of(out.strides, [out], self.extents), value)
        )

    def constant(self, value: int, dtype: DType, modes: Iterable[int] = ()) -> Term:
        """One element, broadcast along ``modes``."""
        term = self.temporary("ones" if value else "zeros", dtype)
        self.fill(term, value)
        return term._replace(strides=dict.fromkeys(modes, 0))

    def combine(
        self,
        inputs: Sequence[tuple[Term, Scale]],
        out: Term,
        work: DType | None = None,
        op: str = "add",
        reason: str = "",
        activation: str | None = None,
    ) -> None:
        """Write scaled inputs to ``out``. With a ``reason``, it counts as a copy."""
        terms = [term for term, _ in inputs]
        scales = [scale.negated(term.negated) for term, scale in inputs]
        if out.negated and activation:
            raise ExchangeError(
                "out is a negated view, which takes no activation. Pass a plain one."
            )
        if out.negated:
            signed = 1 if op == "multiply" else len(scales)
            scales[:signed] = [scale.negated(True) for scale in scales[:signed]]
            op = {"max": "min", "min": "max"}.get(op, op)
        if activation and out.buffer.dtype.is_exact:
            # Integers wrap round before their activation.
            work = out.buffer.dtype
        step = Combine(
            tuple(term.buffer for term in terms),
            out.buffer,
            axes_of(out.strides, [*terms, out], self.extents),
            tuple(scales),
            work or out.buffer.dtype.accumulator,
            op,
            activation,
            copied_bytes=self.volume(out.strides) * out.buffer.dtype.itemsize if reason else 0,
            reason=reason,
        )
        self.add_combine(step)

    def add_combine(self, step: Combine) -> None:
        self.choose_engine(_combine_routes, step)

    def pack(
        self,
        term: Term,
        dtype: DType,
        reason: str,
        *groups: Sequence[int],
        padded: Sequence[int] = (),
    ) -> Term:
        """Copy a tensor to scratch memory, with these groups of modes, slowest first."""
        packed = self.temporary(f"{term.buffer.name}'", dtype, *groups, padded=padded)
        reason = "" if term.own else reason
        if not (dtype.is_float8 and dtype == term.buffer.dtype):
            self.combine([(term, ONE)], packed, reason=reason)
            return packed
        # float8 is moved as bytes: it has no arithmetic, and a cast would lose its infinities.
        source, target = (Term(x.buffer._replace(dtype=UINT8), x.strides) for x in (term, packed))
        self.combine([(source, ONE)], target, reason=reason)
        return packed._replace(negated=term.negated)

    def product(self, work: Contraction, groups: Groups | None = None) -> Product:
        """A contraction as loops. A ``c`` laid out unlike ``out`` is first written there."""
        a, b, out, c, epilogue = work.a, work.b, work.out, work.c, work.epilogue
        if epilogue and any(term.negated for term in (out, *epilogue.tensors)):
            raise NotApplicable("a negated view cannot take part in a fused epilogue")
        if c is not None and (
            c.strides != out.strides
            or (c.buffer.dtype, c.buffer.unit) != (out.buffer.dtype, out.buffer.unit)
            or c.buffer.conjugated
            or c.buffer.irregularity
        ):
            self.combine([(c, ONE)], out)
            c = out
        terms = a, b, out, *epilogue.tensors
        batch, m, n, k = (axes_of(x, terms, self.extents, OUT) for x in groups or work.groups)
        return Product(
            *(a.buffer, b.buffer, out.buffer, None if c is None else c.buffer, batch, m, n, k),
            work.alpha.negated(a.negated ^ b.negated ^ out.negated),
            work.beta.negated(c is not None and c.negated ^ out.negated),
            work.work,
            self.settings.precision,
            epilogue.map(lambda term: term.buffer),
        )

    def branch(self) -> PlanBuilder:
        """An empty builder whose steps can be adopted later, or dropped."""
        return PlanBuilder(
            *(self.model, self.settings, self.extents, self.first_scratch_slot),
            *(self.may_compile, self.rank, self.scratch.copy(), self.script),
        )

    def attempt(self, route: Route, work: Any) -> PlanBuilder:
        """What a route would append, leaving this builder as it is."""
        trial = self.branch()
        route.add(trial, work)
        return trial

    def adopt(self, trial: PlanBuilder) -> None:
        self.steps += trial.steps
        self.scratch, self.extents = trial.scratch, trial.extents
        self.notes += trial.notes
        self.choices += trial.choices

    def choose_engine(self, routes: Routes[Work], work: Work) -> None:
        """Append the fastest of several ways to run one step."""
        if not self._follow_script(routes, work):
            ranked, _ = self._ranked(routes, work)
            self._take(routes, *ranked[0])

    def choose(self, routes: Routes[Work], work: Work) -> None:
        """Append the route that is estimated to be fastest among those permitted, and say why."""
        if self._follow_script(routes, work):
            return
        ranked, reasons = self._ranked(routes, work)
        if not self.settings.copy:
            fewest = min((trial for _, trial in ranked), key=lambda trial: trial.copied_bytes)
            fewest.require_no_copy()
            ranked = [(route, trial) for route, trial in ranked if not trial.copied_bytes]
        best = ranked.pop(min(self.rank, len(ranked) - 1))
        self._take(routes, *best)
        if rivals := dict.fromkeys(_summary(*rival) for rival in ranked[:_RIVALS_SHOWN]):
            self.notes.append(f"chose {_summary(*best)} over {', '.join(rivals)}")
        self.notes += [f"passed over {reason}" for reason in reasons]

    def require_no_copy(self) -> None:
        if copies := "; ".join(str(step) for step in self.steps if step.copied_bytes):
            raise CopyRequiredError(
                f"copy=False forbids what this call needs ({copies}). "
                "Allow it with copy=None, or change that tensor's layout or type."
            )

    def _follow_script(self, routes: Routes[Work], work: Work) -> bool:
        if self.script is None:
            return False
        offered_by, route = self.script.pop() if self.script else (None, None)
        if route is None or offered_by is not routes:
            raise NotApplicable("this size needs other steps than its family")
        route.add(self, work)
        return True

    def _take(self, routes: Routes[Any], route: Route, trial: PlanBuilder) -> None:
        self.choices.append((routes, route._replace(trial=None)))
        self.adopt(trial)

    def _ranked(
        self, routes: Routes[Work], work: Work
    ) -> tuple[list[tuple[Route, PlanBuilder]], list[str]]:
        """The routes that apply, best first, and why each of the others does not."""
        tried, reasons, refused = [], dict[str, None](), ""
        for route in routes(self, work):
            try:
                tried.append((route, route.trial or self.attempt(route, work)))
            except NotApplicable as error:
                # The error itself would keep every caller's frame, and its tensors, in a cycle.
                reasons[f"{route.name}: {error}"] = None
            except CopyRequiredError as error:
                refused = refused or str(error)
        if not tried and refused:
            raise CopyRequiredError(refused)
        if not tried:
            raise NotApplicable("; ".join(reasons) or "no backend offers it")
        if len(tried) > 1:
            tried.sort(key=lambda x: (_compiles_needlessly(x[1]), self.model.handicapped(x[1])))
        return tried, list(reasons)


def _combine_routes(builder: PlanBuilder, step: Combine) -> Iterable[Route]:
    return builder.model.combine_routes(builder, step)


def _compiles_needlessly(trial: PlanBuilder) -> bool:
    return not trial.may_compile and trial.compiles


def _summary(route: Route, trial: PlanBuilder) -> str:
    remarks = [f"about {trial.seconds * 1e6:,.0f} us"]
    remarks += [f"copies {trial.copied_bytes:,} bytes"] * bool(trial.copied_bytes)
    remarks += ["too small to be worth compiling"] * _compiles_needlessly(trial)
    return f"{route.name} ({', '.join(remarks)})"
