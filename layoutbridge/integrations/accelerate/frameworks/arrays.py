"""The hooks and functions that NumPy and CuPy have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from layoutbridge.integrations.accelerate.calls import Call, Declined, Function, Tensors
from layoutbridge.integrations.accelerate.gates import Hook
from layoutbridge.integrations.accelerate.offers import offer, refuse
from layoutbridge.integrations.accelerate.work import Work
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.problem import Form
from layoutbridge.problem.subscripts import from_interleaved, tensordot_subscripts

# Gives all that tells an array's layout from another's.
Traits = Callable[[Any], Any]

NOT_PLAIN = "an operand is a subclass, a scalar or another library's array"
OTHER_OPTIONS = "it has options that we leave to the framework"
INTEGERS = frozenset[type]({int})
_LISTS = (list, tuple)
_LABELS = frozenset({int, type(...)})
_EINSUM_OPTIONS = frozenset({"order", "casting", "optimize", "out", "dtype"})


class Dot(Function):
    def form(self, detail: Any, shapes: Sequence[Shape]) -> Form:
        a, b = map(len, shapes)
        if not (a and b):
            raise Declined("it only scales")
        return tensordot_subscripts(a, b, (a - 1, max(b - 2, 0)))

    def trace(self, call: Call, work: Work) -> None:
        work.tensordot(call.equation.inputs[0][-1:], gapless=True)


class Tensordot(Function):
    """Its detail is ``axes``."""

    def form(self, detail: Any, shapes: Sequence[Shape]) -> Form:
        if not all(shapes):
            raise Declined("it only scales")
        return tensordot_subscripts(len(shapes[0]), len(shapes[1]), detail)

    def repeat(self, call: Call, tensors: Tensors, out: Any) -> Any:
        return self.original(*tensors, call.detail)

    def trace(self, call: Call, work: Work) -> None:
        modes, axes = call.equation.inputs[0], call.detail
        listed = range(len(modes) - axes, len(modes)) if type(axes) is int else axes[0]
        listed = [listed] if type(listed) is int else listed
        work.tensordot([modes[axis] for axis in listed], gapless=True)


class Einsum(Function):
    """Its detail is the subscripts or the lists of labels, and then each keyword with its value."""

    # Its sums can be long even where its operands are small.
    least, large = 256, 1 << 15

    def form(self, detail: Any, shapes: Sequence[Shape]) -> Form:
        labels = detail[0]
        return labels if type(labels) is str else from_interleaved(arranged(labels, shapes))[0]

    def options(self, call: Call) -> dict[str, Any]:
        return dict(call.detail[1:])

    def repeat(self, call: Call, tensors: Tensors, out: Any) -> Any:
        options = self.options(call) | ({} if out is None else {"out": out})
        if options.get("optimize", False) is not False:
            # A search would find another order for other extents.
            options["optimize"] = ["einsum_path", *(self.path(call) or ())]
        return self.original(*arranged(call.detail[0], tensors), **options)


def arranged(labels: Any, operands: Tensors) -> list[Any]:
    """The positional arguments of ``einsum``."""
    if type(labels) is str:
        return [labels, *operands]
    lists = [*map(list, labels)]
    return [
        *(x for pair in zip(operands, lists, strict=False) for x in pair),
        *lists[len(operands) :],
    ]


def frozen(value: Any, kinds: frozenset[type]) -> Any:
    """Lists of these kinds of value as tuples. Anything else raises ``TypeError``."""
    if type(value) in kinds:
        return value
    if type(value) not in _LISTS and type(value) is not range:
        raise TypeError
    if kinds.issuperset(map(type, value)):
        return tuple(value)
    return tuple([frozen(x, kinds) for x in value])


def pair_hook(function: Function, array: type, traits: Traits) -> Hook:
    """For ``matmul`` and ``dot``."""

    def hook(a: Any = None, b: Any = None, /, *more: Any, **keywords: Any) -> Any:
        if type(a) is not array or type(b) is not array:
            return refuse(function, NOT_PLAIN)
        if not (more or keywords):
            return offer((function, None, traits(a), traits(b)), (a, b))
        if len(more) + len(keywords) == 1:
            out = more[0] if more else keywords.get("out", ...)
            if out is None:
                return offer((function, None, traits(a), traits(b)), (a, b))
            if type(out) is array:
                return offer((function, None, traits(a), traits(b), traits(out)), (a, b), out)
        return refuse(function, OTHER_OPTIONS)

    return hook


def tensordot_hook(function: Function, array: type, traits: Traits) -> Hook:
    def hook(a: Any = None, b: Any = None, /, *more: Any, **keywords: Any) -> Any:
        if type(a) is not array or type(b) is not array:
            return refuse(function, NOT_PLAIN)
        try:
            if len(more) + len(keywords) > 1:
                raise TypeError
            axes = frozen(more[0] if more else keywords["axes"] if keywords else 2, INTEGERS)
        except (TypeError, KeyError):
            return refuse(function, OTHER_OPTIONS)
        return offer((function, axes, traits(a), traits(b)), (a, b))

    return hook


def einsum_hook(
    function: Function, array: type, traits: Traits, options: frozenset[str] = _EINSUM_OPTIONS
) -> Hook:
    plain, words = frozenset({array}), frozenset({str, int, bool, float})

    def hook(*arguments: Any, **keywords: Any) -> Any:
        out, written = None, None
        try:
            if type(labels := arguments[0]) is str:
                operands = arguments[1:]
            else:
                paired = len(arguments) // 2 * 2
                operands = arguments[:paired:2]
                labels = frozen(arguments[1::2] + arguments[paired:], _LABELS)
            if not operands or not plain.issuperset(map(type, operands)):
                return refuse(function, NOT_PLAIN)
            detail: tuple[Any, ...] = (labels,)
            for name in keywords:
                value = keywords[name]
                if name not in options or type(value) in (int, float):
                    raise TypeError
                if name not in ("out", "dtype"):
                    detail += ((name, frozen(value, words)),)
                elif name == "out" and type(value) is array:
                    out, written = value, traits(value)
                elif value is not None:
                    raise TypeError
        except (TypeError, IndexError):
            return refuse(function, OTHER_OPTIONS)
        return offer((function, detail, written, *map(traits, operands)), operands, out)

    return hook
