"""Plans that users hold: explained, pickled, run on new operands, or bound to fixed ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from layoutbridge.calls import dispatch
from layoutbridge.calls.bound import bound
from layoutbridge.calls.options import Choices, Request, read_stream
from layoutbridge.calls.scalar_operands import SCALAR_TYPES, fold_scalars
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.errors import DeviceError, DTypeError, OptionError, ShapeError
from layoutbridge.exchange.registry import adapter_named
from layoutbridge.planning.builder import Model
from layoutbridge.planning.schedule import Schedule
from layoutbridge.problem.problem import Factor, Form, Problem, Settings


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
    _tuned: bool = False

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
        return f"{name} on {self.backend}{' (tuned)' * self._tuned}"

    def __getstate__(self) -> dict[str, Any]:
        # A stream's handle means nothing in another process.
        return vars(replace(self, _stream=None))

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
        request = request._replace(choices=request.choices._replace(settings=settings))
        reading = dispatch.read(form, operands, out, request)
        return bound(reading, dispatch.prepare(reading), request)

    def _request(
        self, operands: tuple[Any, ...], out: Any, stream: Any, extras: dict[str, Any]
    ) -> tuple[Form, tuple[Any, ...], Request]:
        problem = self._schedule.problem
        names = tuple(name for name, _ in problem.extras)
        given = {name for name, tensor in extras.items() if tensor is not None}
        if len(operands) != self._count or given != set(names):
            wanted = " and ".join([f"{self._count} operand(s)", *(f"{n}=" for n in names)])
            raise OptionError(f"This plan takes {wanted}. Its other options were fixed by lb.plan.")
        if out is None and "c" not in names and problem.settings.factors[1] != Factor.ZERO:
            raise OptionError("This plan adds to out, so pass out=.")
        like = None if self._like is None else adapter_named(self._like)
        settings = self._settings._replace(dtype=problem.out.dtype)
        request = Request(
            Choices(settings, like, names, self),
            self._scalars,
            tuple(extras[name] for name in names),
            self._stream if stream is None else read_stream(stream),
        )
        return _without_scalars(self._form, operands, request)

    def require_same_layouts(self, problem: Problem) -> None:
        """Refuse tensors that differ from the planned ones in anything but alignment."""
        planned = self._schedule.problem.tensors
        if planned.keys() != problem.tensors.keys():
            raise ShapeError("The plan was made with scalars for other operands than these.")
        for name, spec in problem.tensors.items():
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
            problem.tensors == own.problem.tensors
            and problem.settings.factors == own.problem.settings.factors
            and problem.settings.zero_operand == own.problem.settings.zero_operand
            and model == own.model
        )
        return own if same and (self._tuned or not problem.settings.reused) else None


def make_plan(
    form: Form, operands: tuple[Any, ...], out: Any, request: Request, tune: bool = False
) -> Plan:
    folded_form, tensors, folded = _without_scalars(form, operands, request)
    reading = dispatch.read(folded_form, tensors, out, folded, layouts_only=True)
    if tune:
        from layoutbridge.calls.tuning import fastest

        steps = fastest(reading, folded)
    else:
        steps = dispatch.schedule_for(reading)
    (settings, like, _, _), scalars, _, stream = request
    name = None if like is None else like.name
    return Plan(form, len(operands), settings, steps, scalars, name, stream, bool(tune))


def _without_scalars(
    form: Form, operands: tuple[Any, ...], request: Request
) -> tuple[Form, tuple[Any, ...], Request]:
    if form is not None and any(isinstance(operand, SCALAR_TYPES) for operand in operands):
        return fold_scalars(form, operands, request)
    return form, operands, request
