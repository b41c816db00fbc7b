"""Python and NumPy scalars among einsum's operands. They multiply alpha, on any device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from layoutbridge.calls.options import DEFAULTS, Request, is_extreme, read_options, read_scalar
from layoutbridge.core.dtypes import FLOAT64, DType, named
from layoutbridge.errors import DTypeError
from layoutbridge.problem.problem import Form
from layoutbridge.problem.settings import Factor, Path
from layoutbridge.problem.subscripts import (
    ELLIPSIS,
    Subscripts,
    parse,
    rank_mismatch,
    require_count,
)

SCALAR_TYPES = (int, float, complex, np.generic)


def read_call(
    form: Form, operands: tuple[Any, ...], options: Mapping[str, Any], has_out: bool
) -> tuple[Form, tuple[Any, ...], Request]:
    """A call with its options read, and with tensors as its only operands."""
    return without_scalars(form, operands, read_options(options, has_out) if options else DEFAULTS)


def without_scalars(
    form: Form, operands: tuple[Any, ...], request: Request
) -> tuple[Form, tuple[Any, ...], Request]:
    if form is not None:
        for operand in operands:
            if isinstance(operand, SCALAR_TYPES):
                return fold_scalars(form, operands, request)
    return form, operands, request


def fold_scalars(
    form: str | Subscripts, operands: Sequence[Any], request: Request
) -> tuple[str | Subscripts, tuple[Any, ...], Request]:
    """The same call with tensors as its only operands."""
    scalar = [isinstance(operand, SCALAR_TYPES) for operand in operands]
    if all(scalar):
        return form, tuple(map(np.asarray, operands)), request
    subscripts = parse(form) if isinstance(form, str) else form
    require_count(subscripts, len(operands))
    (one, alpha, beta), settings = request.scalars, request.choices.settings
    types: list[DType] = []
    for number, (labels, operand) in enumerate(zip(subscripts.inputs, operands, strict=True)):
        if not scalar[number]:
            continue
        if set(labels) - {ELLIPSIS}:
            raise rank_mismatch(number, labels, ())
        if isinstance(operand, np.generic):
            types.append(dtype := _type_of(operand.dtype))
            if dtype.kind == "?":
                raise DTypeError(f"operand {number} is a {dtype} scalar, which is not supported.")
        else:
            # An integer of more than 64 bits has no type of its own.
            dtype = _type_of(np.asarray(operand).dtype)
            types.append(FLOAT64 if dtype.kind == "?" else dtype)
        if settings.factors[0] != Factor.ZERO:
            alpha *= read_scalar(f"operand {number}", operand)[0]
    alpha, factor = read_scalar("alpha", alpha)
    # Libraries skip their operands at a zero alpha, and a zero operand must leave NaNs to appear.
    zero = factor == Factor.ZERO != settings.factors[0]
    # A scalar must not hide that alpha itself does not fit the result.
    factor = Factor.ONE if zero else max(factor, settings.factors[0])
    settings = settings._replace(
        factors=(factor, settings.factors[1]),
        scalar_types=tuple(types),
        zero_operand=zero,
        path=settings.path and _path_without(settings.path, scalar),
        extreme_factor=settings.extreme_factor or is_extreme(alpha),
    )
    kept = [i for i in range(len(operands)) if not scalar[i]]
    return (
        subscripts._replace(inputs=tuple(subscripts.inputs[i] for i in kept)),
        tuple(operands[i] for i in kept),
        request._replace(
            choices=request.choices._replace(settings=settings), scalars=(one, alpha, beta)
        ),
    )


@lru_cache(maxsize=64)
def _type_of(dtype: np.dtype[Any]) -> DType:
    return named(dtype.name)


def _path_without(path: Path, scalar: list[bool]) -> Path:
    """The same order among the tensors alone. The planner refuses a step that is not valid."""
    steps: list[tuple[int, ...]] = []
    for step in path:
        if not set(step) <= set(range(len(scalar))):
            return (*steps, step)
        tensors = tuple(i - sum(scalar[:i]) for i in step if not scalar[i])
        scalar = [*(x for i, x in enumerate(scalar) if i not in step), not tensors]
        steps += [tensors] * bool(tensors)
    return tuple(steps)
