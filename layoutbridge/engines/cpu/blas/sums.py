"""Long sums, added in short runs so that their error grows with the logarithm of their length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np

from layoutbridge.core.memory import address_of, view
from layoutbridge.engines.cpu.blas.views import Array, Matmul

_RUN = 32
_FEW_ELEMENTS, _EINSUM_AXES = 1024, 32
# Elements that one reduction reads, which bounds its temporaries.
_MOST_ELEMENTS = 1 << 21


def _short_total(values: Array, axes: Sequence[int], dtype: np.dtype[Any]) -> Array:
    if values.size < _FEW_ELEMENTS or values.dtype != dtype or values.ndim > _EINSUM_AXES:
        return np.asarray(np.add.reduce(values, tuple(axes), dtype, keepdims=True))
    # A short inner loop takes ``reduce`` three times as long.
    kept = [axis for axis in range(values.ndim) if axis not in axes]
    result = np.empty([n if axis in kept else 1 for axis, n in enumerate(values.shape)], dtype)
    np.einsum(values, [*range(values.ndim)], kept, out=result.squeeze(tuple(axes)))
    return result


def _folded(values: Array, axes: Sequence[int]) -> Array:
    """The same elements, with summed axes that continue one another as one."""
    shape, strides = [*values.shape], values.strides
    long = sorted([axis for axis in axes if shape[axis] > 1], key=lambda axis: abs(strides[axis]))
    if len(long) < 2:
        return values
    inner = long[0]
    for axis in long[1:]:
        if strides[axis] == strides[inner] * shape[inner]:
            shape[inner], shape[axis] = shape[inner] * shape[axis], 1
        else:
            inner = axis
    return view(address_of(values), tuple(shape), strides, values.dtype)


def total(values: Array, axes: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """The sum over some axes, which are kept with an extent of 1."""
    if dtype.kind not in "fc" or prod([values.shape[axis] for axis in axes]) <= _RUN:
        return _short_total(values, axes, dtype)
    # The view owns nothing, so the array must be held.
    _held, values = values, _folded(values, axes)
    axis = max(axes, key=lambda axis: (values.shape[axis] > 1, abs(values.strides[axis])))
    before, extent = (slice(None),) * axis, values.shape[axis]
    if values.size > _MOST_ELEMENTS:
        result = total(values[(*before, slice(extent // 2))], axes, dtype)
        result += total(values[(*before, slice(extent // 2, None))], axes, dtype)
        return result
    steps = [abs(s) for n, s in zip(values.shape, values.strides, strict=True) if n > 1]
    # Along its inner loop, NumPy adds in pairs by itself.
    inner = 0 < abs(values.strides[axis]) == min(steps) and steps.count(min(steps)) == 1
    if inner or extent <= _RUN:
        return total(np.add.reduce(values, axis, dtype, keepdims=True), axes, dtype)
    runs, rest = divmod(extent, _RUN)
    folded = values[(*before, slice(rest, None))].reshape(
        *values.shape[:axis], _RUN, runs, *values.shape[axis + 1 :]
    )
    shorter = np.add.reduce(folded, axis, dtype)
    shorter[(*before, 0)] += np.add.reduce(values[(*before, slice(rest))], axis, dtype)
    return total(shorter, axes, dtype)


def add_into(result: Array, terms: Iterable[Array]) -> None:
    """Add arrays to one. Each may be overwritten once the next is asked for."""
    # The first level is the latest run. Each further one holds the sum of whole runs of the last.
    levels = [result]
    for number, term in enumerate(terms, 1):
        if number % _RUN:
            result += term
            continue
        level = 0
        while number % _RUN == 0:
            number, level = number // _RUN, level + 1
            if level == len(levels):
                levels.append(np.zeros_like(result))
            levels[level] += levels[level - 1]
            levels[level - 1][...] = 0
        result[...] = term
    for higher in levels[1:]:
        result += higher


def in_runs(matmul: Matmul, length: int) -> Matmul:
    """A ``matmul`` that hands BLAS at most ``length`` terms of a sum at once, or all for 0."""

    def multiply(x: Array, y: Array, out: Array) -> Array:
        (*batch, m, k), n = x.shape, y.shape[-1]
        runs, rest = divmod(k, length)
        if not runs:
            matmul(x, y, out)
            return out
        xs = x[..., rest:].reshape(*batch, m, runs, length).swapaxes(-2, -3)
        ys = y[..., rest:, :].reshape(*y.shape[:-2], runs, length, n)
        parts = np.empty((*out.shape[:-2], runs + bool(rest), m, n), out.dtype)
        matmul(xs, ys, parts[..., :runs, :, :])
        if rest:
            matmul(x[..., :rest], y[..., :rest, :], parts[..., runs, :, :])
        out[...] = total(parts, [parts.ndim - 3], out.dtype)[..., 0, :, :]
        return out

    return multiply if length else matmul
