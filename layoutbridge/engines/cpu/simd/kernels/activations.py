"""The table's activations on vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from layoutbridge.core import dtypes
from layoutbridge.engines.cpu.simd.kernels.vectors import Vectors
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Value
from layoutbridge.problem.epilogue import ACTIVATIONS

# Terms of the exponential's series that reach the last place, by the size of the type.
_TERMS = {4: 8, 8: 14}
# The logarithm of 2 in two parts. Small multiples of the first are exact.
_LN2 = 0.693359375, -2.1219444005469058e-4


class _Number:
    """A vector with the operators that a formula may use."""

    def __init__(self, v: Vectors, value: Value) -> None:
        self.v, self.value = v, value

    def _of(self, other: _Number | float) -> Value:
        return other.value if isinstance(other, _Number) else self.v.constant(other)

    def __add__(self, other: _Number | float) -> _Number:
        return _Number(self.v, self.v.add(self.value, self._of(other)))

    def __mul__(self, other: _Number | float) -> _Number:
        return _Number(self.v, self.v.multiply(self.value, self._of(other)))

    __radd__, __rmul__ = __add__, __mul__

    def rectify(self) -> _Number:
        return _Number(self.v, self.v.extreme(">", self.value, self.v.zero))

    def logistic(self) -> _Number:
        v = self.v
        divisor = v.add(v.constant(1), _exponential(v, v.builder.fneg(self.value)))
        return _Number(v, v.builder.fdiv(v.constant(1), divisor))


def _exponential(v: Vectors, x: Value) -> Value:
    """``2**n * exp(rest)``, with a rest so small that its series is short."""
    builder, constant, limits = v.builder, v.constant, np.finfo(dtypes.to_numpy(v.work))
    bias = limits.maxexp - 1
    highest = constant(bias * math.log(2))
    overflows = builder.fcmp_ordered(">", x, highest)
    # Far below zero, the result vanishes beside the 1 that it is added to.
    x = v.extreme(">", v.extreme("<", x, highest), constant(-64))
    # Adding this rounds to an integer, and leaves a biased exponent in the lowest bits.
    shifter = 1.5 * 2**limits.nmant + bias
    shifted = v.multiply_add(x, constant(1 / math.log(2)), constant(shifter))
    n = builder.fsub(shifted, constant(shifter))
    for part in _LN2:
        x = v.multiply_add(n, constant(-part), x)
    series = v.zero
    for i in reversed(range(_TERMS[v.work.itemsize])):
        series = v.multiply_add(series, x, constant(1 / math.factorial(i)))
    integers = ir.VectorType(ir.IntType(limits.bits), v.lanes)
    bits = builder.shl(builder.bitcast(shifted, integers), integers([limits.nmant] * v.lanes))
    power = builder.bitcast(bits, v.type)
    return builder.select(overflows, constant(math.inf), v.multiply(series, power))


def activated(v: Vectors, values: Sequence[Value], activation: str | None) -> list[Value]:
    """The formula stands once in a loop, as a copy for each vector would be slow to compile."""
    if activation is None:
        return list(values)

    def apply(value: Value) -> Value:
        formula = ACTIVATIONS[activation].formula
        return formula(_Number(v, value), _Number.rectify, _Number.logistic).value

    if len(values) == 1:
        return [apply(values[0])]
    size = v.lanes * v.work.itemsize
    room = v.builder.ptrtoint(v.function.room(ir.ArrayType(v.type, len(values))), WORD)
    places = [v.at(room, i * size) for i in range(len(values))]
    for value, place in zip(values, places, strict=True):
        v.store(value, place, v.work)
    with v.loop(room, v.at(room, len(values) * size), size) as place:
        v.store(apply(v.load(place, v.work)), place, v.work)
    return [v.load(place, v.work) for place in places]
