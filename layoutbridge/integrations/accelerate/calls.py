"""A framework's call as data, and what we need to know of a framework to stand in for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.problem.equation import Equation, Shape
from layoutbridge.problem.problem import Form, equation_of
from layoutbridge.problem.settings import Path

if TYPE_CHECKING:
    from layoutbridge.integrations.accelerate.work import Work

Tensors = Sequence[Any]
# Runs our plan on a call's tensors and its ``out``. It gives ``None`` if they do not suit the plan.
Run = Callable[[Tensors, Any], Any]


class Mode(IntEnum):
    """How calls are chosen. Among open sessions the highest holds."""

    MEASURING = 0
    WAITING = 1
    EVERYTHING = 2


class Declined(Exception):
    """A call stays with its framework. The message says why, for the report."""


class Outline(NamedTuple):
    """What a framework returns for a call, but for the values."""

    spec: TensorSpec
    is_scalar: bool = False
    owns_memory: bool = False
    # For each tensor, whether autograd keeps that very memory, and so minds if it is changed.
    saved: tuple[bool, ...] = ()


class Framework:
    """``title`` is its name in a report. ``reader`` lists what ``gate_records.Reader`` names."""

    title: str
    adapter: Adapter
    reader: tuple[Any, ...] = ()
    # Whether its products are sure to be calls of the BLAS that our plans call too.
    shares_blas = True

    def size(self, x: Any) -> int:
        return int(x.size)

    def gpu_of(self, x: Any) -> int | None:
        return None

    def same_memory(self, tensors: Tensors) -> bool:
        """Whether there are two that start at one address, as in ``x @ x.T``."""
        return False

    def spec(self, x: Any) -> TensorSpec:
        return self.adapter.describe(self.adapter.probe(self.adapter.for_inspection(x))[0])

    def obstacle(self, tensors: Tensors, out: Any) -> str | None:
        """Why a call must be left alone just now, whatever its layouts."""
        raise NotImplementedError

    def must_repeat(self) -> bool:
        """Whether the program has asked for the same bits every time."""
        return False

    def needs_gradients(self, tensors: Tensors) -> tuple[bool, ...]:
        return ()

    def zeros(self, spec: TensorSpec, like: Any) -> Any:
        """A tensor with this shape and these strides, and otherwise as ``like`` is."""
        raise NotImplementedError

    def outline(self, result: Any) -> Outline:
        return Outline(self.spec(result))

    def rehearse(self, call: Call, tensors: Tensors, out: Any) -> Outline:
        """Have the framework make a call on other tensors, and describe its result."""
        return self.outline(call.function.repeat(call, tensors, out))

    def checked_bytes(self, call: Call, outline: Outline) -> int:
        """How much memory ``finished`` has to read again after each call."""
        return 0

    def result_adapter(self, outline: Outline) -> Adapter:
        return self.adapter

    def finished(self, run: Run, call: Call, outline: Outline) -> Run:
        """``run``, with whatever else makes it mean what the framework's call does."""
        return run


class Function:
    """One of a framework's functions. Its ``detail`` is a call's arguments but for the tensors.

    A call on fewer elements than ``least`` is over before we could have decided anything. One on
    ``large`` or more may take so long that it is worth a look before it has ever been made.
    """

    least, large = 2048, 1 << 18
    # Whether a call on smaller tensors shows how its result lies.
    has_miniature = True
    # The names of the tensors that follow the factors.
    keywords: tuple[str, ...] = ()
    # How many frames, that of its hook included, lie between a call and its offer.
    depth = 1
    # The class that decides on its calls, if that is not ``Choice``.
    choice: Any = None

    def __init__(self, name: str, framework: Framework, original: Any) -> None:
        self.name, self.framework, self.original = name, framework, original

    def form(self, detail: Any, shapes: Sequence[Shape]) -> Form:
        return None

    def path(self, call: Call) -> Path | None:
        """The order in which the framework contracts, if that is in pairs."""
        return None

    def repeat(self, call: Call, tensors: Tensors, out: Any) -> Any:
        """Make the framework's call on other tensors."""
        return self.original(*tensors) if out is None else self.original(*tensors, out=out)

    def alternatives(self, call: Call) -> list[tuple[str, Call]]:
        """Other ways to ask the framework for the same, each with the words for the change."""
        return []

    def trace(self, call: Call, work: Work) -> None:
        """Enter in ``work`` what the framework does for a call."""
        raise NotImplementedError


class Call(NamedTuple):
    """All that a choice may depend on. It holds no tensor."""

    function: Function
    detail: Any
    form: Form
    equation: Equation
    specs: tuple[TensorSpec, ...]
    out: TensorSpec | None
    needs_gradients: tuple[bool, ...]
    same_memory: bool

    @property
    def factors(self) -> tuple[TensorSpec, ...]:
        return self.specs[: len(self.equation.inputs)]

    @property
    def on_host(self) -> bool:
        return self.specs[0].device == CPU

    @property
    def regroups(self) -> bool:
        """Whether a plan may factor the sum, after which infinities could meet in other ways."""
        inputs, output, _ = self.equation
        if len(inputs) != 2:
            return len(inputs) > 2
        return bool(set(inputs[0]).symmetric_difference(inputs[1]).difference(output))


def describe(function: Function, detail: Any, tensors: Tensors, out: Any) -> Call:
    framework = function.framework
    specs = tuple(map(framework.spec, tensors))
    shapes = [spec.shape for spec in specs[: len(specs) - len(function.keywords)]]
    form, needs = function.form(detail, shapes), framework.needs_gradients(tensors)
    written = None if out is None else framework.spec(out)
    equation, same = equation_of(form, shapes), framework.same_memory(tensors)
    return Call(function, detail, form, equation, specs, written, needs, same)
