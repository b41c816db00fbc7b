"""The host: NumPy's own BLAS and ufuncs, on views of the operands' memory.

Going through NumPy shares its thread pool, so neither slows the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.engines.cpu.blas.blocked import blocked_gemm
from layoutbridge.engines.cpu.blas.epilogue import activate
from layoutbridge.engines.cpu.blas.gemm import gemm
from layoutbridge.engines.cpu.blas.passes import is_plain
from layoutbridge.engines.cpu.blas.steps import BlockedGemm, HostGemm
from layoutbridge.engines.cpu.blas.sums import total
from layoutbridge.engines.cpu.blas.views import blocks, viewer
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.engines.short_loops import apply, cast
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.step import Combine, Fill, Gemm, Reduce, Step

# Elements in one block of workspace.
_ELEMENTWISE_BLOCK = 1 << 16

_OPERATIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def prepare(step: Step, index: None) -> Launch:
    makers: dict[type, Callable[[Any], Run]] = {
        Gemm: gemm,
        HostGemm: gemm,
        BlockedGemm: blocked_gemm,
        Combine: _combine,
        Reduce: _reduce,
        Fill: _fill,
    }
    return Launch(makers[type(step)](step))


def _fill(step: Fill) -> Run:
    out = viewer(step.out, step.axes, 0)
    return lambda pointers, scalars, stream: out(pointers).fill(step.value)


def _combine(step: Combine) -> Run:
    *inputs, out = (viewer(buffer, step.axes, i) for i, buffer in enumerate(step.buffers))
    work, operation = dtypes.to_numpy(step.work), _OPERATIONS[step.op]

    def copy(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        cast(out(pointers), inputs[0](pointers))

    def pair(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        x, y = (view(pointers) for view in inputs)
        apply(operation, x, y, out(pointers), dtype=work, casting="unsafe")

    def in_blocks(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        arrays, target = [view(pointers) for view in inputs], out(pointers)
        for block in blocks(target.shape, _ELEMENTWISE_BLOCK):
            result: Any = None
            for array, buffer, scale in zip(arrays, step.inputs, step.scales, strict=True):
                value = array[block].astype(work)
                if buffer.conjugated:
                    np.conjugate(value, out=value)
                if scale != ONE:
                    value *= dtypes.scalar(scale.value(scalars), step.work)
                result = value if result is None else operation(result, value, out=result)
            if step.activation is not None:
                result = activate(result, step.activation)
            cast(target[block], np.conjugate(result) if step.out.conjugated else result)

    return {1: copy, 2: pair}[len(inputs)] if is_plain(step) else in_blocks


def _reduce(step: Reduce) -> Run:
    source = viewer(step.source, (*step.kept, *step.summed), 0)
    out = viewer(step.out, step.kept, 1)
    summed = tuple(range(len(step.kept), len(step.kept) + len(step.summed)))
    work = dtypes.to_numpy(step.work)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        values, target = source(pointers), out(pointers)
        for block in blocks(target.shape, _ELEMENTWISE_BLOCK):
            sums = total(values[(*block[1:], ...)], summed, work).reshape(target[block].shape)
            if step.source.conjugated:
                np.conjugate(sums, out=sums)
            if step.scale != ONE:
                sums *= dtypes.scalar(step.scale.value(scalars), step.work)
            cast(target[block], np.conjugate(sums) if step.out.conjugated else sums)

    return run
