"""A product's exact value, and how far floating-point arithmetic may stray from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import expm1, log1p, prod, sqrt
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import FLOAT32, DType
from layoutbridge.testing.values import Array, type_of

# The relative error that each pairwise float32 product takes on before it is summed.
OPERAND_ERRORS = {"full": 0.0, "split": 2.0**-20, "tf32": (1 + 2.0**-10) ** 2 - 1}
# Tensor cores keep 13 fraction bits while they sum a run of up to 128 float8 products.
_FLOAT8_EPSILON, _FLOAT8_RUN = 2.0**-13, 128
# The steepest slope of GELU, and the error of the tanh instruction that GPUs use for float32.
_GELU_GAIN, _TANH_ERROR = 1.13, 2.0**-11


class Format(NamedTuple):
    epsilon: float
    subnormal: float
    normal: float
    largest: float


@cache
def format_of(dtype: DType) -> Format:
    info = ml_dtypes.finfo(dtypes.to_numpy(dtype.component))
    return Format(*map(float, (info.eps, info.smallest_subnormal, info.smallest_normal, info.max)))


class Reference(NamedTuple):
    """``bound`` is that of a computed result, and ``doubt`` that of ``value`` itself."""

    value: Array
    bound: Array
    doubt: Array


@dataclass(frozen=True, slots=True)
class Product:
    """``activation(prod(factors) * contract(*operands) + beta * c + bias)``.

    Each element sums ``terms`` terms. ``reordered`` says that sums may be taken before products.
    """

    contract: Callable[..., Any]
    operands: Sequence[Array]
    shape: tuple[int, ...]
    terms: int
    dtype: DType
    work: DType
    reordered: bool = False
    factors: Sequence[complex] = ()
    addends: Sequence[tuple[complex, Array]] = ()
    # Factors that vary from element to element, and broadcast to the result.
    scales: Sequence[Array] = ()
    activation: str | None = None
    precision: str = "full"

    @property
    def _is_read(self) -> bool:
        return self.terms > 0 and 0 not in self.factors and 0 not in self.shape

    def exact(self) -> Array:
        """The result for an integer or bool type, which wraps round but never rounds."""
        is_bool, total = self.dtype.kind == "b", np.zeros(self.shape, np.uint64)
        if self._is_read:
            # BLAS is far quicker than integer loops, and exact while sums stay below 2**53.
            peaks = (max(int(x.max()), -int(x.min()), 1) for x in self.operands)
            if is_bool or self.terms * prod(peaks) < 2**53:
                sums = self.contract(*(x.astype(np.float64) for x in self.operands))
                total += np.asarray(sums != 0 if is_bool else sums.astype(np.int64)).astype("u8")
            else:
                total += self.contract(*(x.astype(np.uint64) for x in self.operands))
            total *= np.uint64(prod(int(factor.real) for factor in self.factors) % 2**64)
            for scale in self.scales:
                total *= scale.astype(np.uint64)
        for factor, addend in self.addends:
            total += np.multiply(addend.astype(np.uint64), np.uint64(int(factor.real) % 2**64))
        result = total.astype(dtypes.to_numpy(self.dtype))
        return np.maximum(result, result.dtype.type(0)) if self.activation else result

    def reference(self, real: type[np.floating[Any]] = np.float64) -> Reference:
        """Evaluate in ``real``, or in its complex type. NumPy's warnings must be off."""
        wide = np.result_type(real, 1j) if self.dtype.kind == "c" else np.dtype(real)
        summed = format_of(self.work.accumulator)
        size: Any = 0.0
        value, underflow, error = np.zeros(self.shape, wide), 1.0, 0.0
        if self._is_read:
            operands = [x.astype(wide) for x in self.operands]
            value += self.contract(*operands)
            for factor in (*self.factors, *(x.astype(wide) for x in self.scales)):
                value *= factor
            size, underflow, error = self._product_sizes(operands, summed)
        for factor, addend in self.addends:
            addend = addend.astype(wide)
            value += addend if factor == 1 else factor * addend
            size = size + (abs(factor) + summed.normal) * _magnitude(addend)[0]
            underflow += 1 + abs(factor)
        growth = self._growth(summed.epsilon)
        floor = 4 * underflow * (1 + growth) * summed.subnormal
        bound = size * growth + error * (1 + growth) + floor
        bound = np.where(size + bound <= summed.largest, bound, np.inf)
        doubt = size * self._growth(float(np.finfo(real).eps) / 2)
        if self.activation:
            value, bound, doubt = self._activate(value, bound, doubt, summed)
        # Conversions from float64 to a half type may pass through float32.
        final = format_of(self.dtype)
        rounding = final.epsilon / 2 + (2.0**-23 if final.epsilon > 2.0**-23 else 0)
        bound = bound + rounding * (_magnitude(value)[0] + bound) + final.subnormal
        return Reference(value, np.asarray(bound, np.float64), doubt)

    def _product_sizes(self, operands: list[Array], summed: Format) -> tuple[Any, float, Any]:
        """The sum of the terms' magnitudes, the weight of underflows, and the operands' error."""
        magnitudes, peaks = zip(*map(_magnitude, operands), strict=True)
        relative = 0.0
        if self.precision != "full" and self.work.accumulator.component == FLOAT32:
            relative = (1 + OPERAND_ERRORS[self.precision]) ** max(len(operands) - 1, 1) - 1
            # A subnormal number loses as much as the smallest normal one does.
            magnitudes = tuple(x + summed.normal for x in magnitudes)
        if all(type_of(x.dtype).startswith("float8") for x in self.operands):
            relative += min(self.terms, _FLOAT8_RUN) * _FLOAT8_EPSILON
        size = np.abs(self.contract(*magnitudes))
        size = np.where(size <= summed.largest, size, np.inf)
        scales = [_magnitude(x.astype(operands[0].dtype)) for x in self.scales]
        if self.factors or scales:
            sizes: list[Any] = [*map(abs, self.factors), *(x for x, _ in scales)]
            size = size * (prod(sizes) + summed.normal)
        peaks += tuple(peak for _, peak in scales)
        # A product of two factors underflows, and the others then magnify what it lost.
        gains = sorted(max(peak, 1.0) for peak in (*peaks, *map(abs, self.factors)))
        underflow = self.terms * len(gains) * prod(gains[2:])
        return size, underflow, size * relative if relative else 0.0

    def _growth(self, unit: float) -> float:
        """The relative error of a term that passes every rounding, each off by ``unit``."""
        casts = sum(x.dtype.kind in "iu" and x.itemsize == 8 for x in self.operands)
        scalings = 2 * (len(self.factors) + len(self.scales)) + 3 * len(self.addends)
        roundings = self.terms + len(self.operands) - 1 + casts + scalings
        # Each part of a complex sum has twice the terms.
        times, gain = (2, sqrt(2)) if self.dtype.kind == "c" else (1, 1.0)
        return gain * expm1(min(times * roundings * log1p(unit), 500))

    def _activate(self, x: Array, bound: Array, doubt: Any, summed: Format) -> tuple[Any, ...]:
        if self.activation == "relu":
            unsure = ~np.isfinite(x) & self.reordered
            return np.maximum(x, 0), np.where(unsure, np.inf, bound), doubt
        value = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))
        own = 8 * summed.epsilon + (_TANH_ERROR / 2 if self.work.accumulator == FLOAT32 else 0)
        # Some of cuBLAS's fused kernels round to a half result's type before they activate.
        own += _GELU_GAIN * format_of(self.dtype).epsilon / 2 if self.dtype.itemsize == 2 else 0
        size = _magnitude(x)[0] + bound
        # The formula makes NaN of minus infinity, where the function tends to zero.
        unsure = (x == -np.inf) | (~np.isfinite(x) & self.reordered)
        bound = np.where(unsure, np.inf, _GELU_GAIN * bound + own * size)
        return value, bound, _GELU_GAIN * doubt + 4 * np.finfo(x.dtype).eps * size


def _magnitude(x: Array) -> tuple[Array, float]:
    """Absolute values and the largest. NaN and infinity count as zero: they are judged apart."""
    size = np.abs(x).astype(np.float64, copy=False)
    peak = float(size.max(initial=0))
    if peak < np.inf:
        return size, peak
    size = np.where(np.isfinite(x), np.minimum(size, np.finfo(np.float64).max), 0)
    return size, float(size.max())
