"""The host: NumPy's own BLAS and ufuncs, on views of the operands' memory.

Going through NumPy shares its thread pool, so neither slows the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.engines.cpu.blas.blocked import blocked_gemm
from layoutbridge.engines.cpu.blas.gemm import gemm
from layoutbridge.engines.cpu.blas.views import blocks, viewer
from layoutbridge.engines.cpu.steps import BlockedGemm, SpreadGemm
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.step import Combine, Fill, Gemm, Reduce, Step
from layoutbridge.problem.epilogue import ACTIVATIONS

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
        SpreadGemm: gemm,
        BlockedGemm: blocked_gemm,
        Combine: _combine,
        Reduce: _reduce,
        Fill: _fill,
    }
    return Launch(makers[type(step)](step))


def _fill(step: Fill) -> Run:
    out = viewer(step.out, step.axes, 0)
    return lambda pointers, scalars, stream: out(pointers).fill(step.value)


def _activate(x: Any, activation: str) -> Any:
    return ACTIVATIONS[activation].formula(
        x, lambda y: np.maximum(y, y.dtype.type(0)), lambda y: 1 / (1 + np.exp(-y))
    )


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
