"""NumPy arrays over the memory that a step names, whole or block by block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import product as grid
from typing import Any

import numpy as np

from layoutbridge.core import dtypes, memory
from layoutbridge.core.layout import Layout, leading_dimension
from layoutbridge.planning.loops import Axes, Buffer

Array = np.ndarray[Any, Any]
# Takes a, b and out, as ``numpy.matmul`` does.
Matmul = Callable[..., Any]
Viewer = Callable[[list[int]], Array]


def view_at(
    buffer: Buffer, axes: Axes, position: int, matrix: Layout | None = None
) -> Callable[[int], Array]:
    """A function from a slot's address to the buffer's array: ``axes``, then ``matrix``."""
    shape = tuple(axis.extent for axis in axes)
    strides = tuple(axis.strides[position] for axis in axes)
    if matrix is not None:
        # NumPy hands a matrix to BLAS only if even its unused strides are legal.
        by_rows = leading_dimension(matrix.T)
        shape += matrix.shape
        strides += (by_rows, 1) if by_rows else (1, leading_dimension(matrix) or 0)
    dtype = dtypes.to_numpy(buffer.dtype)
    dtype = dtype.newbyteorder() if buffer.byte_swapped else dtype
    byte_strides = tuple(stride * buffer.unit for stride in strides)
    offset = buffer.offset

    # Loops meet the same few addresses again and again. A view owns nothing, so any tensor with
    # this layout at that address can use it.
    @lru_cache(maxsize=4)
    def view(address: int) -> Array:
        return memory.view(address + offset, shape, byte_strides, dtype)

    return view


def viewer(buffer: Buffer, axes: Axes, position: int) -> Viewer:
    """Like ``view_at``, for a function that takes the addresses of all a call's slots."""
    view, slot = view_at(buffer, axes, position), buffer.slot
    return lambda pointers: view(pointers[slot])


@lru_cache(maxsize=64)
def type_of(dtype: np.dtype[Any]) -> dtypes.DType:
    return dtypes.named(dtype.name)


def blocks(shape: Sequence[int], size: int, width: int | None = None) -> Iterator[tuple[Any, ...]]:
    """Indices that cover a shape in blocks of at most ``size`` elements and ``width`` columns."""
    cuts: list[list[slice]] = []
    for extent in reversed(shape):
        side = min(extent, size if cuts or width is None else width)
        cuts.append([slice(start, start + side) for start in range(0, extent, side)])
        size = max(size // side, 1)
    return ((..., *block) for block in grid(*reversed(cuts)))
