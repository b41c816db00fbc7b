"""The host: NumPy's own BLAS and ufuncs, on views of the operands' memory.

Going through NumPy shares its thread pool, so neither slows the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product as grid
from typing import Any

import numpy as np

from layoutbridge import dtypes, memory
from layoutbridge.backends import Launch, Run
from layoutbridge.layout import Layout, leading_dimension
from layoutbridge.planning.gemm import matrices
from layoutbridge.planning.steps import (
    GELU_CUBIC,
    GELU_SLOPE,
    ONE,
    Axes,
    Buffer,
    Combine,
    Fill,
    Gemm,
    Reduce,
    Step,
)

Array = np.ndarray[Any, Any]
Viewer = Callable[[list[int]], Array]

# Elements in one block of workspace.
_ELEMENTWISE_BLOCK = 1 << 16
_GEMM_BLOCK = 1 << 20
_GEMM_BLOCK_WIDTH = 1 << 11

_OPERATIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def prepare(step: Step, index: None) -> Launch:
    makers: dict[type, Callable[[Any], Run]] = {
        Gemm: _gemm,
        Combine: _combine,
        Reduce: _reduce,
        Fill: _fill,
    }
    return Launch(makers[type(step)](step))


def viewer(buffer: Buffer, axes: Axes, position: int, matrix: Layout | None = None) -> Viewer:
    """A function from a call's addresses to the buffer's array: ``axes``, then ``matrix``."""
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
    slot, offset, view = buffer.slot, buffer.offset, memory.view
    return lambda pointers: view(pointers[slot] + offset, shape, byte_strides, dtype)


def blocks(shape: Sequence[int], size: int, width: int | None = None) -> Iterator[tuple[Any, ...]]:
    """Indices that cover a shape in blocks of at most ``size`` elements and ``width`` columns."""
    cuts: list[list[slice]] = []
    for extent in reversed(shape):
        side = min(extent, size if cuts or width is None else width)
        cuts.append([slice(start, start + side) for start in range(0, extent, side)])
        size = max(size // side, 1)
    return ((..., *block) for block in grid(*reversed(cuts)))


def _fill(step: Fill) -> Run:
    out = viewer(step.out, step.axes, 0)
    return lambda pointers, scalars, stream: out(pointers).fill(step.value)


def _activate(x: Any, activation: str) -> Any:
    if activation == "relu":
        return np.maximum(x, x.dtype.type(0))
    return 0.5 * x * (1 + np.tanh(GELU_SLOPE * (x + GELU_CUBIC * x * x * x)))


def _combine(step: Combine) -> Run:
    *inputs, out = (viewer(buffer, step.axes, i) for i, buffer in enumerate(step.buffers))
    work, operation = dtypes.to_numpy(step.work), _OPERATIONS[step.op]
    plain = set(step.scales) == {ONE} and not any(buffer.conjugated for buffer in step.buffers)
    plain = plain and step.activation is None

    def copy(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        np.copyto(out(pointers), inputs[0](pointers), casting="unsafe")

    def pair(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        x, y = (view(pointers) for view in inputs)
        operation(x, y, out=out(pointers), dtype=work, casting="unsafe")

    def in_blocks(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        arrays, target = [view(pointers) for view in inputs], out(pointers)
        for block in blocks(target.shape, _ELEMENTWISE_BLOCK):
            total = None
            for array, buffer, scale in zip(arrays, step.inputs, step.scales, strict=True):
                value = array[block].astype(work)
                if buffer.conjugated:
                    np.conjugate(value, out=value)
                if scale != ONE:
                    value *= dtypes.scalar(scale.value(scalars), step.work)
                total = value if total is None else operation(total, value, out=total)
            if step.activation is not None:
                total = _activate(total, step.activation)
            target[block] = np.conjugate(total) if step.out.conjugated else total  # type: ignore[arg-type]

    return {1: copy, 2: pair}.get(len(inputs), in_blocks) if plain else in_blocks


def _reduce(step: Reduce) -> Run:
    source = viewer(step.source, (*step.kept, *step.summed), 0)
    out = viewer(step.out, step.kept, 1)
    summed = tuple(range(len(step.kept), len(step.kept) + len(step.summed)))
    work = dtypes.to_numpy(step.work)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        values, target = source(pointers), out(pointers)
        for block in blocks(target.shape, _ELEMENTWISE_BLOCK):
            total = np.asarray(np.add.reduce(values[block[1:]], axis=summed, dtype=work))
            if step.source.conjugated:
                np.conjugate(total, out=total)
            if step.scale != ONE:
                total *= dtypes.scalar(step.scale.value(scalars), step.work)
            target[block] = np.conjugate(total) if step.out.conjugated else total

    return run


def _conjugating_matmul(a: Array, b: Array, out: Array, conjugated: tuple[bool, bool]) -> None:
    """NumPy cannot ask BLAS to conjugate. torch can, and only torch makes conjugated views."""
    import torch

    with torch.no_grad():
        for index in np.ndindex(out.shape[:-2]):
            x, y = torch.from_numpy(a[index]), torch.from_numpy(b[index])
            x, y = x.conj() if conjugated[0] else x, y.conj() if conjugated[1] else y
            torch.mm(x, y, out=torch.from_numpy(out[index]))


def _gemm(step: Gemm) -> Run:
    p = step.product
    layouts = matrices(p)
    a, b, out = (viewer(x, p.batch, i, layouts[i]) for i, x in enumerate(p[:3]))
    c = None if p.c is None else viewer(p.c, p.batch, 2, layouts[2])
    conjugated = p.a.conjugated, p.b.conjugated
    multiply: Any = (
        partial(_conjugating_matmul, conjugated=conjugated) if any(conjugated) else np.matmul
    )
    dtype = p.out.dtype

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        x, y, z = a(pointers), b(pointers), out(pointers)
        # Given interleaved arrays, NumPy would copy the whole result to be safe.
        if c is None and not np.may_share_memory(z, x) and not np.may_share_memory(z, y):
            multiply(x, y, z)
            if p.alpha != ONE:
                z *= dtypes.scalar(p.alpha.value(scalars), dtype)
            return
        for block in blocks(z.shape, _GEMM_BLOCK, _GEMM_BLOCK_WIDTH):
            *batch, rows, columns = block
            total = np.empty_like(z[block], order="C")
            multiply(x[(*batch, rows, slice(None))], y[(*batch, slice(None), columns)], total)
            if p.alpha != ONE:
                total *= dtypes.scalar(p.alpha.value(scalars), dtype)
            if c is not None:
                addend = c(pointers)[block]
                total += (
                    addend
                    if p.beta == ONE
                    else addend * dtypes.scalar(p.beta.value(scalars), dtype)
                )
            z[block] = total

    return run
