"""Distances in units in the last place."""

from __future__ import annotations

from typing import Any

import numpy as np

from layoutbridge.errors import DTypeError, OptionError, ShapeError
from layoutbridge.problem.equation import broadcast
from layoutbridge.testing.values import PYTHON_VALUES, Array, type_of, values_of, worst_index

# Further than any two numbers are apart, the two infinities of float64 included.
NAN_DISTANCE = 2**64 - 1


def ulp_distance(x: Any, y: Any) -> Array:
    """How many steps between representable values lead from ``x`` to ``y``, as uint64.

    Both zeros are one value, and infinity is one step past the largest number. Two NaNs are 0
    apart; a NaN is ``NAN_DISTANCE`` from all else. Complex numbers give their further part.
    """
    return _distance(*_pair(x, y))


def assert_max_ulp(x: Any, y: Any, max_ulp: float) -> None:
    """Raise ``AssertionError``, naming the worst element, if any distance exceeds ``max_ulp``."""
    __tracebackhide__ = True
    if not max_ulp >= 0:
        raise OptionError(f"max_ulp={max_ulp!r} is not valid. Pass a count of 0 or more.")
    x, y = _pair(x, y)
    distance = _distance(x, y)
    if count := np.count_nonzero(distance > max_ulp):
        at = worst_index(distance)
        raise AssertionError(
            f"{count:,} of {distance.size:,} {x.dtype} elements differ by more than {max_ulp} ulp. "
            f"The worst is at {at}: x is {x[at].item()!r} and y is {y[at].item()!r}, "
            f"{describe(distance[at])}."
        )


def describe(distance: Any) -> str:
    return "only one of them NaN" if distance == NAN_DISTANCE else f"{int(distance):,} ulp apart"


def _pair(x: Any, y: Any) -> tuple[Array, Array]:
    """Both as arrays of one type and shape. Python numbers take the other's inexact type."""
    first, second = values_of("x", x), values_of("y", y)
    if type(y) in PYTHON_VALUES:
        second = _adopt(second, first)
    if type(x) in PYTHON_VALUES:
        first = _adopt(first, second)
    if first.dtype != second.dtype:
        raise DTypeError(
            f"x is {first.dtype} but y is {second.dtype}, and each has its own last place. "
            "Cast one to the other's type."
        )
    shape = broadcast([first.shape, second.shape])
    if shape is None:
        raise ShapeError(f"x (shape {first.shape}) and y (shape {second.shape}) do not broadcast.")
    return np.broadcast_to(first, shape), np.broadcast_to(second, shape)


def _adopt(numbers: Array, other: Array) -> Array:
    kind = type_of(other.dtype).kind
    if kind == "c" or (kind == "f" and numbers.dtype.kind != "c"):
        with np.errstate(over="ignore"):
            return numbers.astype(other.dtype)
    return numbers


def _distance(x: Array, y: Array) -> Array:
    if x.dtype.kind == "c":
        return np.asarray(np.maximum(_distance(x.real, y.real), _distance(x.imag, y.imag)))
    first, second = _ordinal(x), _ordinal(y)
    # The difference may pass 2**63, so it is taken without a sign.
    high, low = (np.asarray(f(first, second)).view(np.uint64) for f in (np.maximum, np.minimum))
    with np.errstate(invalid="ignore"):
        x_nan, y_nan = np.isnan(x), np.isnan(y)
    apart = np.uint64(NAN_DISTANCE) * (x_nan != y_nan)
    return np.where(x_nan | y_nan, apart, np.subtract(high, low))


def _ordinal(x: Array) -> Array:
    """Integers that count through the values of a type in order."""
    dtype = type_of(x.dtype)
    if dtype.is_exact:
        return x.astype(np.int64 if dtype.kind == "i" else np.uint64)
    if dtype == "float8_e8m0fnu":
        return x.view(np.uint8).astype(np.int64)
    bits = x.view(f"i{dtype.itemsize}").astype(np.int64)
    magnitude = bits & (2 ** (8 * dtype.itemsize - 1) - 1)
    return np.where(bits < 0, -magnitude, magnitude)
