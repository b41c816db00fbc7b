"""Plans that users hold: explained, pickled, run on new operands, or bound to fixed ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from layoutbridge.calls import dispatch, stored
from layoutbridge.calls.bound import bound
from layoutbridge.calls.options import Choices, Request, read_stream
from layoutbridge.calls.preparing import schedule_for
from layoutbridge.calls.reading import home_of, read
from layoutbridge.calls.scalar_operands import without_scalars
from layoutbridge.calls.tuning import fastest
from layoutbridge.core.imports import load
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.errors import DeviceError, DTypeError, OptionError, ShapeError
from layoutbridge.exchange.registry import adapter_named, adapter_of
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule
from layoutbridge.problem.problem import Form, Problem
from layoutbridge.problem.settings import Factor, Settings

# The forms of the plans that a trace holds for these functions.
_GROUPED = ("ragged_matmul", "gather_matmul", "grouped_matmul")


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How one product will run on operands of given layouts. It holds no tensor."""

    _form: Form
    _count: int
    _settings: Settings
    _schedule: Schedule
    _scalars: tuple[complex, ...]
    _like: str | None
    _stream: int | None
    # For a tuned plan, how many places behind the favourite of the cost model its route stood.
    _rank: int | None = None
    _progress: Callable[[float], object] | None = None

    @property
    def backend(self) -> str:
        """``"blas"``, ``"cublas"``, ``"cutensor"`` or ``"kernel"``."""
        return self._schedule.backend

    @property
    def copied_bytes(self) -> int:
        """Bytes written by casts and repacks of the operands and the result."""
        return self._schedule.copied_bytes

    @property
    def scratch_bytes(self) -> int:
        """Memory for copies and intermediates at its peak, without the libraries' workspace."""
        return self._schedule.scratch_bytes

    def __str__(self) -> str:
        return f"{self._title()}\n{self._schedule}"

    def __repr__(self) -> str:
        return f"<Plan: {self._title()}, copying {self.copied_bytes:,} bytes>"

    def _title(self) -> str:
        name = "matmul" if self._form is None else f"einsum '{self._form}'"
        name = str(self._form) if self._form in _GROUPED else name
        precision = self._settings.precision
        traits = f" with precision={precision!r}" * (precision != "full")
        return f"{name} on {self.backend}{traits}{' (tuned)' * (self._rank is not None)}"

    def _require_runnable(self) -> None:
        if self._form in _GROUPED:
            raise OptionError(
                f"This plan only describes a call of {self._form}. Call that function itself."
            )

    def __getstate__(self) -> stored.Record:
        self._require_runnable()
        return stored.record_of(vars(self))

    def __setstate__(self, record: stored.Record) -> None:
        vars(self).update(stored.fields_of(record))

    def __call__(self, *operands: Any, out: Any = None, stream: Any = None, **extras: Any) -> Any:
        """Run on operands with the planned layouts. Pass ``c`` if the plan was made with one."""
        form, operands, request = self._request(operands, out, stream, extras)
        return dispatch.call(form, operands, out, request)

    def bind(
        self, *operands: Any, out: Any = None, stream: Any = None, **extras: Any
    ) -> Callable[[], Any]:
        """Check these tensors once, and return the cheapest callable that runs the plan on them."""
        form, operands, request = self._request(operands, out, stream, extras)
        settings = request.choices.settings._replace(reused=True)
        request = request._replace(
            choices=request.choices._replace(settings=settings), scalars=request.reporting()
        )
        return bound(read(form, operands, out, request), request)

    def _request(
        self, operands: tuple[Any, ...], out: Any, stream: Any, extras: dict[str, Any]
    ) -> tuple[Form, tuple[Any, ...], Request]:
        self._require_runnable()
        problem = self._schedule.problem
        names = problem.keywords
        given = {name for name, tensor in extras.items() if tensor is not None}
        if len(operands) != self._count or given != set(names):
            wanted = " and ".join([f"{self._count} operand(s)", *(f"{n}=" for n in names)])
            raise OptionError(f"This plan takes {wanted}. Its other options were fixed by lb.plan.")
        if out is None and "c" not in names and problem.settings.factors[1] != Factor.ZERO:
            raise OptionError("This plan adds to out, so pass out=.")
        like = None if self._like is None else adapter_named(self._like)
        settings = self._settings
        if settings.dtype is None and settings.casting is None:
            settings = settings._replace(dtype=problem.out.dtype)
        request = Request(
            Choices(settings, like, names, self),
            self._scalars,
            tuple(extras[name] for name in names),
            self._stream if stream is None else read_stream(stream),
            self._progress,
        )
        return without_scalars(self._form, operands, request)

    def require_same_layouts(self, problem: Problem) -> None:
        """Refuse tensors that differ from the planned ones in anything but alignment."""
        planned = self._schedule.problem.specs
        if planned.keys() != problem.specs.keys():
            raise ShapeError("The plan was made with scalars for other operands than these.")
        for name, spec in problem.specs.items():
            given, wanted = (
                x.canonical()._replace(alignment=PLAN_ALIGNMENT) for x in (spec, planned[name])
            )
            if given != wanted:
                error = (
                    DeviceError if given.device != wanted.device
                    else DTypeError if given.dtype != wanted.dtype
                    else ShapeError
                )  # fmt: skip
                raise error(
                    f"{name} is {spec}, but the plan is for {planned[name]}. "
                    "Make a plan for these tensors, or call the function itself."
                )

    def schedule_if_same(self, problem: Problem, model: Model) -> Schedule | None:
        """The plan's own steps, unless alignment, the machine or binding calls for new ones."""
        own = self._schedule
        same = (
            problem.operands == own.problem.operands
            and problem.settings.factors == own.problem.settings.factors
            and problem.settings.zero_operand == own.problem.settings.zero_operand
            and problem.settings.rules == own.problem.settings.rules
            and problem.settings.copied == own.problem.settings.copied
            and problem.work == own.problem.work
            and problem.settings.extreme_factor == own.problem.settings.extreme_factor
            and model == own.model
        )
        kept = same and (self._rank is not None or not problem.settings.reused)
        return own._replace(problem=problem) if kept else None


# Pickles name the class so, which leaves this module free to move.
Plan.__module__ = "layoutbridge"


def plan_of(
    form: Form, count: int, request: Request, steps: Schedule, rank: int | None = None
) -> Plan:
    choices = request.choices
    like = None if choices.like is None else choices.like.name
    given = request.scalars, like, request.stream, rank, request.progress
    return Plan(form, count, choices.settings, steps, *given)


def make_plan(
    form: Form, operands: tuple[Any, ...], out: Any, request: Request, tune: bool = False
) -> Plan:
    choices = request.choices
    if out is None and (choices.like or home_of([*map(adapter_of, operands)])).rules == "jax":
        promoted, _ = load("layoutbridge.exchange.jax.adapter").promotion(operands)
        settings = choices.settings._replace(promoted=promoted)
        request = request._replace(choices=choices._replace(settings=settings))
    folded_form, tensors, folded = without_scalars(form, operands, request)
    reading = read(folded_form, tensors, out, folded, layouts_only=True)
    steps, rank = fastest(reading, folded) if tune else (schedule_for(reading), None)
    return plan_of(form, len(operands), request, steps, rank)
