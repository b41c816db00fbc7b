"""Check an intercepted call from shapes and types alone, and give its expression."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from layoutbridge.calls.options import Choices, Request
from layoutbridge.calls.scalar_operands import read_call
from layoutbridge.conversion.convert import convert
from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import CPU, TensorSpec, compact_strides
from layoutbridge.errors import ExchangeError, LayoutBridgeError, OptionError
from layoutbridge.integrations.expression import ADDENDS, Expression, all_labels
from layoutbridge.problem.problem import Form, Problem, operand_names, pose

# What validation needs of a tensor.
Outline = tuple[tuple[Any, ...], DType]


class Arguments(NamedTuple):
    """A call with its scalar operands folded away, and each tensor named as its errors name it.

    ``given`` holds the names of the options that were passed.
    """

    form: Form
    tensors: dict[str, Any]
    request: Request
    given: tuple[str, ...]


def read_arguments(
    form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]
) -> Arguments:
    form, operands, request = read_call(form, operands, options, out is not None)
    if request.stream is not None:
        raise OptionError(
            "stream= cannot be used on tensors that are differentiated, traced or distributed: "
            "their framework chooses the stream. Omit it."
        )
    names = operand_names(form, len(operands)) + request.choices.extras
    tensors = dict(zip(names, operands + request.extras, strict=True))
    return Arguments(form, tensors, request, tuple(options))


def require_new_result(framework: str, why: str, out: Any, request: Request) -> None:
    like = request.choices.like
    if out is not None:
        raise ExchangeError(f"Cannot use out: {why}. Omit out= and use the result.")
    if like is not None and like.name != framework:
        raise ExchangeError(f"Cannot give a {like.name} result: {why}. Omit like=.")


def converted(name: str, x: Any, framework: str, **options: Any) -> Any:
    """An operand of another framework, as one of the framework that follows the call."""
    try:
        return convert(x, framework, **options)
    except ExchangeError as error:
        raise ExchangeError(
            f"Cannot use {name} beside a differentiated, traced or distributed tensor. {error}"
        ) from error


def outline_of(x: Any) -> Outline:
    """For any array whose ``dtype`` is NumPy's."""
    return tuple(x.shape), dtypes.named(x.dtype.name)


def expression_of(
    arguments: Arguments,
    outline: Callable[[Any], Outline],
    rules: str,
    promoted: DType | None = None,
    copied: Mapping[str, str] | None = None,
) -> tuple[Expression, list[Any]]:
    """A call's expression and that one's tensors. ``copied`` says why any of them is a copy."""
    form, named, request, given = arguments
    outlines = tuple(map(outline, named.values()))
    rest = request.choices, given, rules, promoted
    try:
        expression = _checked(form, _pattern(outlines), *rest)
    except LayoutBridgeError:
        expression = None
    # An error must name the real extents.
    expression = expression or _checked(form, outlines, *rest)
    _, alpha, beta = request.scalars
    if alpha != 1 or beta != 0:
        expression = expression._replace(alpha=1 if expression.zero_operand else alpha, beta=beta)
    if request.progress is not None:
        expression = expression._replace(progress=request.progress)
    if not (expression.extras or copied):
        return expression, [*named.values()]
    names = [*islice(named, len(expression.inputs)), *expression.extras]
    if copied:
        expression = expression._replace(copied=tuple((names.index(x), copied[x]) for x in copied))
    tensors = [named[name] for name in names]
    for slot in range(len(expression.inputs), expression.linear_slots):
        # Only a scale of one element may have more axes than the result.
        if tensors[slot].ndim > len(expression.output):
            tensors[slot] = tensors[slot].reshape(())
    return expression, tensors


def _pattern(outlines: Sequence[Outline]) -> tuple[Outline, ...]:
    """Small stand-ins for the extents. A check asks only which are equal, and which are 1."""
    numbers = {1: 1}
    number = numbers.setdefault
    return tuple(
        [(tuple([number(n, len(numbers) + 1) for n in shape]), dtype) for shape, dtype in outlines]
    )


@lru_cache(maxsize=1024)
def _checked(
    form: Form,
    outlines: tuple[Outline, ...],
    choices: Choices,
    given: tuple[str, ...],
    rules: str,
    promoted: DType | None,
) -> Expression:
    settings = choices.settings._replace(rules=rules, promoted=promoted)
    specs = [compact_spec(outline, CPU) for outline in outlines]
    problem = problem_of(form, specs, choices._replace(settings=settings))
    equation, dtype = problem.equation, problem.out.dtype
    letters = [*islice(all_labels(), len(equation.extents))]
    *inputs, output = (
        "".join(letters[mode] for mode in modes) for modes in (*equation.inputs, equation.output)
    )
    # Each option in a spelling that can be hashed, and stored as text.
    plain = {
        "activation": settings.activation,
        "allow_transposed_out": settings.allow_transposed_out,
        "backend": settings.backend,
        "casting": settings.casting,
        "copy": None if settings.copy else False,
        "dtype": settings.dtype,
        "like": choices.like and choices.like.name,
        "memory_limit": settings.memory_limit,
        "optimize": settings.path,
        "order": settings.order,
        "precision": settings.precision,
    }
    return Expression(
        inputs=tuple(inputs),
        output=output,
        dtype=dtype,
        extras=tuple(sorted(choices.extras, key=ADDENDS.__contains__)),
        options=tuple((name, plain[name]) for name in plain if name in given),
        zero_operand=settings.zero_operand,
        inherits_dtype=settings.dtype is None
        and not dtype.is_exact
        and all(x.spec.dtype == dtype for x in problem.factors),
    )


def compact_spec(outline: Outline, device: str) -> TensorSpec:
    shape, dtype = outline
    return TensorSpec(shape, compact_strides(shape), dtype, device)


def problem_of(
    form: Form, specs: Sequence[TensorSpec], choices: Choices, same_memory: bool = False
) -> Problem:
    """The problem of a call with a new result. ``specs`` are in the order of their slots."""
    split = len(specs) - len(choices.extras)
    keyed = dict(zip(choices.extras, specs[split:], strict=True))
    return pose(form, specs[:split], keyed, choices.settings, same_memory)
