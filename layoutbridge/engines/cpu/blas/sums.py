"""Long sums, added in short runs so that their error grows with the logarithm of their length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from layoutbridge.core.integers import ceil_div
from layoutbridge.core.memory import address_of, view
from layoutbridge.engines.cpu.blas.views import Array, Matmul
from layoutbridge.engines.short_loops import loops_of
from layoutbridge.problem.equation import Shape

# ``einsum`` adds adjacent real numbers in several lanes, so each lane gets no longer a run.
_RUN, _RUN_IN_LANES = 32, 256
_FEW_ELEMENTS, _MANY_ELEMENTS, _EINSUM_AXES = 1 << 10, 1 << 17, 32
# ``reduce`` takes three times as long to start an inner loop, and makes up for it over this many.
_LONG_LOOP = 128
# A sum along so many adjacent bytes is worth a loop of its own.
_LINE_BYTES = 128
# Elements that one reduction reads, which bounds its temporaries.
_MOST_ELEMENTS = 1 << 21


def _reduced(values: Array, axes: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return np.asarray(np.add.reduce(values, tuple(axes), dtype, keepdims=True))


def _short_total(values: Array, axes: Sequence[int], dtype: np.dtype[Any]) -> Array:
    if values.size < _FEW_ELEMENTS or values.dtype != dtype or values.ndim > _EINSUM_AXES:
        return _reduced(values, axes, dtype)
    if (layout := _for_einsum(values.shape, values.strides, tuple(axes))) is None:
        return _reduced(values, axes, dtype)
    kept, first = layout
    # In another order than that of the values, the result would decide the inner loop.
    result = np.empty_like(values[first])
    np.einsum(values, [*range(values.ndim)], kept, out=result.squeeze(tuple(axes)))
    return result


@lru_cache(maxsize=256)
def _for_einsum(shape: Shape, strides: Shape, axes: Shape) -> tuple[list[int], Any] | None:
    """The kept axes and the index of each sum's first term, unless ``reduce`` is the quicker."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    written = tuple([step * (axis in kept) for axis, step in enumerate(strides)])
    length, (_, step) = loops_of(shape, strides, written)[0]
    first = tuple([slice(None if axis in kept else 1) for axis in range(len(shape))])
    return None if step and length >= _LONG_LOOP else (kept, first)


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
    shape, size = values.shape, values.size
    steps = [abs(s) if n > 1 else -1 for n, s in zip(shape, values.strides, strict=True)]
    axis, least = max(axes, key=steps.__getitem__), min([step for step in steps if step >= 0])
    before, extent, inner = (slice(None),) * axis, shape[axis], steps.index(least)
    along = inner in axes and least > 0 and steps.count(least) == 1
    if size > _MOST_ELEMENTS:
        result = total(values[(*before, slice(extent // 2))], axes, dtype)
        result += total(values[(*before, slice(extent // 2, None))], axes, dtype)
        return result
    line = shape[inner] * dtype.itemsize
    if along and values.dtype == dtype and least == dtype.itemsize and line >= _LINE_BYTES:
        in_lanes = dtype.kind == "f" and values.strides[inner] > 0
        if shape[inner] <= (_RUN_IN_LANES if in_lanes else _RUN):
            return total(_short_total(values, [inner], dtype), axes, dtype)
        if in_lanes and size >= _MANY_ELEMENTS:
            run = shape[inner] // ceil_div(shape[inner], _RUN_IN_LANES)
            return total(_shortened(values, inner, run, dtype, adjacent=True), axes, dtype)
    if along and axis == inner:
        # Along its inner loop, ``reduce`` adds in pairs by itself, but not in lanes.
        return _reduced(values, [axis], dtype)
    if extent <= _RUN:
        return total(_short_total(values, [axis], dtype), axes, dtype)
    return total(_shortened(values, axis, _RUN, dtype, adjacent=False), axes, dtype)


def _shortened(values: Array, axis: int, run: int, dtype: np.dtype[Any], adjacent: bool) -> Array:
    """The totals of runs along an axis, whose terms are ``adjacent`` or else evenly spread."""
    before, (runs, rest) = (slice(None),) * axis, divmod(values.shape[axis], run)
    folded = values[(*before, slice(rest, None))].reshape(
        *values.shape[:axis], *((runs, run) if adjacent else (run, runs)), *values.shape[axis + 1 :]
    )
    shorter = _short_total(folded, [axis + adjacent], dtype).squeeze(axis + adjacent)
    if rest:
        shorter[(*before, slice(1))] += _short_total(values[(*before, slice(rest))], [axis], dtype)
    return shorter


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
