"""NumPy's copies and ufuncs, rearranged where their inner loop would be short.

That loop runs along the target's fastest axis, and starting it takes as long as some twenty
elements do.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from layoutbridge.core.memory import address_of, view
from layoutbridge.planning.loops import Axis, fold
from layoutbridge.problem.equation import Shape

Array = np.ndarray[Any, Any]

_MANY_ELEMENTS, _MANY_LOOPS = 1 << 12, 1 << 11
# The longest loops that are moved as one element, taken apart, and swapped with a longer one.
_SHORT_RUN, _SHORT_COPY, _SHORT_PASS = 32, 4, 12
# Elements this wide fill a vector each, and are slow to take with a stride.
_VECTOR_BYTES = 16
# What several strided passes read again should stay in the cache.
_CACHED_BYTES = 1 << 17


def cast(target: Array, source: Any) -> None:
    """Assigning a lone number would refuse one that overflows, where an array wraps round."""
    source = np.asarray(source)
    if source.ndim and source.shape == target.shape:
        copy_into(target, source)
    else:
        np.copyto(target, source, "unsafe")


def copy_into(target: Array, source: Array) -> None:
    """Both have one shape."""
    way = target.size >= _MANY_ELEMENTS and _way_to_copy(
        target.shape, target.strides, source.strides, target.dtype, source.dtype
    )
    if not way:
        target[...] = source
        return
    shape, steps, types, apart = way
    z = view(address_of(target), shape, steps[0], types[0])
    x = view(address_of(source), shape, steps[1], types[1])
    for index in range(shape[0]) if apart else [...]:
        z[index] = x[index]


def compacted(source: Array) -> Array:
    """A row-major copy."""
    if source.size < _MANY_ELEMENTS:
        return source.copy()
    copy_into(target := np.empty(source.shape, source.dtype), source)
    return target


def apply(operation: np.ufunc, x: Array, y: Array, out: Array, **options: Any) -> Array:
    """A ufunc of two arrays that broadcast to ``out``, and have its rank."""
    way = out.size >= _MANY_ELEMENTS and _way_to_apply(
        out.shape, out.strides, (x.shape, x.strides), (y.shape, y.strides), out.itemsize
    )
    if not way:
        return operation(x, y, out=out, **options)
    shape, steps, length = way
    z, a, b = (
        view(address_of(array), shape, strides, array.dtype)
        for array, strides in zip((out, x, y), steps, strict=True)
    )
    for start in range(0, shape[-1], length):
        part = ..., slice(start, start + length)
        operation(a[part], b[part], out=z[part], order="C", **options)
    return out


def loops_of(shape: Shape, *strides: Shape) -> list[Axis]:
    """NumPy's loops from the inside, ordered by the first array's strides."""
    axes = map(Axis, shape, zip(*strides, strict=True))
    return [*reversed(fold([axis for axis in axes if axis.extent > 1], leader=0))]


def _layouts(loops: list[Axis]) -> tuple[Shape, list[Shape]]:
    """The shape and each array's strides, for loops that are listed from the inside."""
    extents, steps = zip(*reversed(loops), strict=True)
    return extents, list(zip(*steps, strict=True))


@lru_cache(maxsize=256)
def _way_to_copy(
    shape: Shape, written: Shape, read: Shape, target: np.dtype[Any], source: np.dtype[Any]
) -> tuple[Shape, list[Shape], Any, bool] | None:
    """Views of both arrays, their types, and whether to copy along the first axis in Python."""
    (length, steps), *outer = loops = loops_of(shape, written, read)
    if not outer or length > _SHORT_RUN or prod(shape) < _MANY_LOOPS // 2 * length:
        return None
    as_runs = target == source and steps == (target.itemsize,) * 2
    if as_runs:
        target = source = np.dtype((np.void, length * target.itemsize))
        loops = outer
    # Taken apart, the next loop becomes the inner one.
    apart = (
        len(loops) > 1
        and loops[0].extent <= min(_SHORT_COPY, loops[1].extent // 4)
        and target.itemsize < _VECTOR_BYTES
    )
    if not (apart or as_runs):
        return None
    return *_layouts([*loops[1:], loops[0]] if apart else loops), (target, source), apart


@lru_cache(maxsize=256)
def _way_to_apply(
    shape: Shape, written: Shape, x: tuple[Shape, Shape], y: tuple[Shape, Shape], size: int
) -> tuple[Shape, list[Shape], int] | None:
    """Views of the three arrays with a long axis last, and how much of that to take at once."""
    read = (tuple([step * (n > 1) for n, step in zip(*each, strict=True)]) for each in (x, y))
    loops = loops_of(shape, written, *read)
    # NumPy's buffers lengthen the loop of one short operand, but are slow to fill for two.
    repeats = sum([0 in [steps[i] for _, steps in loops[:2]] for i in (1, 2)])
    inner, longest = loops[0].extent, _SHORT_PASS if repeats == 2 else _SHORT_COPY
    if inner > longest or size >= _VECTOR_BYTES or prod(shape) < _MANY_LOOPS * inner:
        return None
    for position, (extent, steps) in enumerate(loops):
        length = min(extent, _CACHED_BYTES // max(size, *map(abs, steps)))
        if length >= 4 * max(inner, _SHORT_COPY):
            return *_layouts([loops.pop(position), *loops]), length
    return None
