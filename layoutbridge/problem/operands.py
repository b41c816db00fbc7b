"""The tensors of a call, each with the role that it plays."""

from __future__ import annotations

from enum import StrEnum
from math import prod
from typing import NamedTuple

from layoutbridge.core.layout import TensorSpec
from layoutbridge.errors import ShapeError
from layoutbridge.problem.equation import Equation, broadcast


class Role(StrEnum):
    FACTOR = "factor"
    C = "c"
    BIAS = "bias"
    SCALE = "scale"
    OUT = "out"


# The tensors that a call takes by keyword, in the order of their slots.
KEYWORD_ROLES = {
    "c": Role.C,
    "bias": Role.BIAS,
    "scale_a": Role.SCALE,
    "scale_b": Role.SCALE,
    "out": Role.OUT,
}
# The mode of an axis of extent 1 that stands for no axis of the result.
NO_MODE = -1
# For each scale, the axis of the result along which it is constant, and its form as a vector.
_SCALE_FORMS = {"scale_a": (-1, "row: (m, 1)"), "scale_b": (-2, "column: (1, n)")}


class Operand(NamedTuple):
    """``modes`` has one mode of the equation for each axis.

    ``same_as`` names an earlier operand that starts at the same address, as in ``x @ x.T``.
    """

    name: str
    role: Role
    spec: TensorSpec
    modes: tuple[int, ...]
    same_as: str | None = None


def keyword_operand(name: str, spec: TensorSpec, equation: Equation) -> Operand:
    """A tensor whose axes align with the last axes of the result."""
    role, shape = KEYWORD_ROLES[name], equation.shape
    if role is Role.OUT and spec.shape != shape:
        raise ShapeError(f"out has shape {spec.shape}, but the result has shape {shape}.")
    if role is not Role.SCALE or prod(spec.shape) != 1:
        if broadcast([spec.shape, shape]) != shape:
            raise ShapeError(
                f"{name} has shape {spec.shape}, which does not broadcast to the result's {shape}."
            )
        if role is Role.SCALE and len(shape) > 1:
            constant, form = _SCALE_FORMS[name]
            if (1, *spec.shape)[constant] != 1:
                raise ShapeError(
                    f"{name} has shape {spec.shape}, and the result has shape {shape}. "
                    f"Pass one number, or one for each {form}."
                )
    modes = (NO_MODE,) * len(spec.shape) + equation.output
    return Operand(name, role, spec, modes[len(modes) - len(spec.shape) :])
