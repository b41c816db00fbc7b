"""A plan in the making: its steps so far, its scratch memory, and the choice between routes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple, Protocol

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.errors import BackendError, CopyRequiredError, ExchangeError
from layoutbridge.planning.modes import Groups, Term, axes_of
from layoutbridge.planning.step import (
    ONE,
    Axis,
    Buffer,
    Combine,
    Fill,
    Fused,
    Product,
    ProductStep,
    Scale,
    Step,
)
from layoutbridge.problem.problem import Settings

# The backend that each engine belongs to, by the names that ``backend=`` takes.
BACKENDS = {
    "numpy": "blas",
    "numba": "kernel",
    "cublas": "cublas",
    "driver": "cublas",
    "cutensor": "cutensor",
    "triton": "kernel",
}

# Estimates are rough and copies take memory, so a route with copies must be clearly faster:
# by a few microseconds, and by this fraction or else by the time of its copies.
_COPY_HANDICAP = 0.15
_COPY_SECONDS = 5e-6
# So must a GPU kernel of ours, since the libraries need no compiler.
_KERNEL_HANDICAP = 1.05


class Epilogue(NamedTuple):
    """The product is multiplied by ``scales``; then ``bias`` is added, and the sum activated."""

    bias: Term | None
    activation: str | None
    scales: tuple[Term | None, ...]


class Contraction(NamedTuple):
    """``out = alpha * sum(a * b) + beta * c``, summed over the modes that ``out`` lacks."""

    a: Term
    b: Term
    out: Term
    work: DType
    alpha: Scale = ONE
    c: Term | None = None
    beta: Scale = ONE
    epilogue: Epilogue | None = None


# Appends one way to do some work to a builder. It raises BackendError if it cannot.
Route = Callable[["PlanBuilder"], None]


class Model(Protocol):
    """A device's abilities and costs. Models are plain data, so any can be planned for."""

    @property
    def backends(self) -> Mapping[str, str | None]:
        """Each backend of this kind of device, with what to install if it is missing."""

    def product_routes(self, builder: PlanBuilder, contraction: Contraction) -> Iterable[Route]: ...

    def sum_routes(self, builder: PlanBuilder, contraction: Contraction) -> Iterable[Route]:
        """Routes for a contraction whose ``b`` is all ones and need not be read, and which has no ``c``."""

    def add_combine(self, builder: PlanBuilder, step: Combine) -> None:
        """Give the step an engine and a cost, splitting it if need be, and append it."""

    def add_fill(self, builder: PlanBuilder, step: Fill) -> None: ...


@dataclass(slots=True)
class PlanBuilder:
    """``may_compile`` says that the work is worth a wait for a compiler.

    ``rank`` takes the route so many places behind the favourite, which is how tuning sees them.
    """

    model: Model
    settings: Settings
    extents: dict[int, int]
    first_scratch_slot: int
    may_compile: bool
    rank: int = 0
    steps: list[Step] = field(default_factory=list)
    scratch: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def copied_bytes(self) -> int:
        return sum(step.copied_bytes for step in self.steps)

    def allows(self, backend: str) -> bool:
        """Whether a product may run on a backend: it is installed, and no other is forced."""
        return self.model.backends[backend] is None and self.settings.backend in (None, backend)

    def volume(self, modes: Iterable[int]) -> int:
        return prod(self.extents[mode] for mode in modes)

    def reserve(self, name: str, dtype: DType, count: int) -> Buffer:
        """Scratch memory for ``count`` elements, which lives from its first use to its last."""
        self.scratch.append(count * dtype.itemsize)
        slot = self.first_scratch_slot + len(self.scratch) - 1
        return Buffer(name, slot, dtype, dtype.itemsize, PLAN_ALIGNMENT)

    def temporary(
        self, name: str, dtype: DType, *groups: Sequence[int], padded: Sequence[int] = ()
    ) -> Term:
        """A scratch tensor with these groups of modes, slowest first.

        ``padded`` rounds the sizes of the last groups up to these multiples.
        """
        strides, count = {}, 1
        multiples = [1] * (len(groups) - len(padded)) + list(padded)
        for modes, multiple in zip(reversed(groups), reversed(multiples), strict=True):
            unit = count
            for mode in reversed(modes):
                strides[mode] = count
                count *= self.extents[mode]
            count += -count % (unit * multiple)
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
        self.model.add_combine(self, step)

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
        # float8 is moved as it is: it has no arithmetic, and a cast would lose its infinities.
        as_is = dtype.itemsize == 1 and dtype == term.buffer.dtype
        source = term._replace(negated=False) if as_is else term
        work = dtype if as_is else dtype.accumulator
        self.combine([(source, ONE)], packed, work, reason="" if term.own else reason)
        return packed._replace(negated=as_is and term.negated)

    def product(self, contraction: Contraction, groups: Groups) -> Product:
        """The contraction as loops. A ``c`` that is laid out unlike ``out`` is first written there."""
        a, b, out, work, alpha, c, beta = contraction[:7]
        if c is not None and (
            c.strides != out.strides
            or (c.buffer.dtype, c.buffer.unit) != (out.buffer.dtype, out.buffer.unit)
            or c.buffer.conjugated
            or c.buffer.irregularity
        ):
            self.combine([(c, ONE)], out)
            c = out
        batch, m, n, k = (axes_of(modes, [a, b, out], self.extents) for modes in groups)
        return Product(
            *(a.buffer, b.buffer, out.buffer, None if c is None else c.buffer, batch, m, n, k),
            alpha.negated(a.negated ^ b.negated ^ out.negated),
            beta.negated(c is not None and c.negated ^ out.negated),
            work,
            self.settings.precision,
            None
            if contraction.epilogue is None
            else self._fused(contraction, contraction.epilogue),
        )

    def _fused(self, contraction: Contraction, epilogue: Epilogue) -> Fused:
        bias, activation, scales = epilogue
        if any(term is not None and term.negated for term in (contraction.out, bias, *scales)):
            raise BackendError("A negated view cannot take part in a fused epilogue.")
        axes = () if bias is None else axes_of(bias.strides, [*contraction[:3], bias], self.extents)
        if bias is not None and [axis.strides[3] for axis in axes] != [1]:
            raise BackendError("Only a compact bias along one axis can be fused.")
        axis = Axis(axes[0].extent, axes[0].strides[:3]) if axes else None
        buffers = [None if term is None else term.buffer for term in (bias, *scales)]
        return Fused(buffers[0], axis, activation, tuple(buffers[1:]))

    def unstage(self, staged: Term, out: Term, reason: str) -> None:
        """Copy a result that had to be computed elsewhere to its place."""
        self.combine(
            [(staged, ONE)], out, staged.buffer.dtype.accumulator, reason="" if out.own else reason
        )

    def attempt(self, route: Route) -> PlanBuilder:
        """What a route would append, leaving this builder as it is."""
        trial = replace(self, steps=[], scratch=self.scratch.copy(), notes=[])
        route(trial)
        return trial

    def _ranked(self, routes: Iterable[Route]) -> list[PlanBuilder]:
        trials, obstacles = [], []
        for route in routes:
            try:
                trials.append(self.attempt(route))
            except BackendError as error:
                # The error itself would keep every caller's frame, and its tensors, in a cycle.
                obstacles.append(str(error))
        if not trials:
            raise BackendError(obstacles[0])
        return sorted(trials, key=PlanBuilder._merit)

    def adopt(self, trial: PlanBuilder) -> None:
        """Append what ``attempt`` found."""
        self.steps += trial.steps
        self.scratch, self.extents = trial.scratch, trial.extents
        self.notes += trial.notes

    def choose_engine(self, routes: Iterable[Route]) -> None:
        """Append the fastest of several ways to run one step."""
        self.adopt(self._ranked(routes)[0])

    def choose(self, routes: Iterable[Route]) -> None:
        """Append the route that is estimated to be fastest among those permitted, and say why."""
        trials = self._ranked(routes)
        if not self.settings.copy:
            fewest = min(trials, key=lambda trial: trial.copied_bytes)
            trials = [trial for trial in trials if not trial.copied_bytes]
            if not trials:
                copies = "; ".join(str(step) for step in fewest.steps if step.copied_bytes)
                raise CopyRequiredError(
                    f"copy=False forbids what this call needs ({copies}). "
                    "Allow it with copy=None, or change that tensor's layout or type."
                )
        best = trials.pop(min(self.rank, len(trials) - 1))
        self.adopt(best)
        rivals = dict.fromkeys(trial._summary() for trial in trials[:3])
        if rivals:
            self.notes.append(f"chose {best._summary()} over {', '.join(rivals)}")

    def _compiles_needlessly(self) -> bool:
        return not self.may_compile and any(BACKENDS[s.engine] == "kernel" for s in self.steps)

    def _merit(self) -> tuple[bool, float]:
        seconds = self.seconds
        if self.copied_bytes:
            copying = sum(step.seconds for step in self.steps if step.copied_bytes)
            seconds += _COPY_SECONDS + min(_COPY_HANDICAP * seconds, copying)
        if any(step.engine == "triton" and isinstance(step, ProductStep) for step in self.steps):
            seconds *= _KERNEL_HANDICAP
        return self._compiles_needlessly(), seconds

    def _summary(self) -> str:
        engines = " + ".join(dict.fromkeys(step.engine for step in self.steps))
        remarks = [f"about {self.seconds * 1e6:,.0f} us"]
        remarks += [f"copies {self.copied_bytes:,} bytes"] * bool(self.copied_bytes)
        remarks += ["too small to be worth compiling"] * self._compiles_needlessly()
        return f"{engines} ({', '.join(remarks)})"


def input_obstacle(term: Term, dtype: DType) -> str | None:
    """Why an engine that reads ``dtype`` cannot read this tensor whatever its strides."""
    if term.buffer.dtype != dtype:
        return f"it is {term.buffer.dtype} and the product needs {dtype}"
    return term.buffer.irregularity


def output_obstacle(contraction: Contraction, writable: Sequence[DType]) -> str | None:
    """Why an engine that writes these types cannot write ``out`` whatever its strides."""
    out = contraction.out.buffer
    if out.dtype not in writable:
        return f"the product is {writable[-1]} and the result is {out.dtype}"
    if (
        contraction.c is not None
        and dtypes.promote(contraction.c.buffer.dtype, out.dtype) != out.dtype
    ):
        return f"c is {contraction.c.buffer.dtype}, and the sum is rounded to {out.dtype} only once"
    return "it is a conjugated view" if out.conjugated else out.irregularity


def staging_type(contraction: Contraction, writable: Sequence[DType]) -> DType:
    """The type of a staged result: ``out``'s own, unless that would round twice."""
    dtype = contraction.out.buffer.dtype
    exact_c = contraction.c is None or dtypes.promote(contraction.c.buffer.dtype, dtype) == dtype
    return dtype if dtype in writable and exact_c else writable[-1]
