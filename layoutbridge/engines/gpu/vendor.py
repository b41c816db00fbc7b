"""What the CUDA backends share: type codes, host scalars, descriptors' lifetimes and loops."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from itertools import product as grid
from typing import Any

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.core.memory import address_of
from layoutbridge.engines.registry import Run
from layoutbridge.planning.loops import Axes, Buffer, Scale

WORKSPACE_LIMIT = 32 << 20

# cudaDataType_t
DATA_TYPES = {
    "float32": 0,
    "float64": 1,
    "float16": 2,
    "int8": 3,
    "complex64": 4,
    "complex128": 5,
    "int32": 10,
    "bfloat16": 14,
    "float8_e4m3fn": 28,
    "float8_e5m2": 29,
}


class Descriptors:
    """Owns library objects, and destroys them when the launch that holds it is dropped."""

    def __init__(self) -> None:
        self._owned: list[tuple[Callable[[int], None], int]] = []
        weakref.finalize(self, _destroy, self._owned).atexit = False

    def own(self, handle: int, destroy: Callable[[int], None]) -> int:
        self._owned.append((destroy, handle))
        return handle


def _destroy(owned: list[tuple[Callable[[int], None], int]]) -> None:
    for destroy, handle in reversed(owned):
        destroy(handle)


class HostScalars:
    """Scales in host memory, where the libraries read them. ``None`` stands for zero."""

    def __init__(self, scales: Sequence[Scale | None], dtype: DType) -> None:
        self._scales, self._dtype = scales, dtype
        varies = any(scale is not None and scale.position for scale in scales)
        self.fixed = None if varies else self.of((1,))

    def of(self, scalars: tuple[complex, ...]) -> tuple[Any, ...]:
        """The addresses, followed by what keeps them valid. Each call gets its own memory."""
        values = [
            dtypes.scalar(0 if scale is None else scale.value(scalars), self._dtype)
            for scale in self._scales
        ]
        return *map(address_of, values), values


def looped(run: Run, axes: Axes, buffers: Sequence[tuple[Buffer, int]]) -> Run:
    """Repeat ``run`` along axes. Each buffer comes with its position among their strides.

    ``run`` finds the buffers' addresses in that order, followed by the workspace's.
    """
    ranges = [range(axis.extent) for axis in axes]
    steps = [[axis.strides[at] * buffer.unit for axis in axes] for buffer, at in buffers]

    def loop(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        starts = [pointers[buffer.slot] + buffer.offset for buffer, _ in buffers]
        for index in grid(*ranges):
            moved = [
                start + sum(map(int.__mul__, index, step))
                for start, step in zip(starts, steps, strict=True)
            ]
            run([*moved, pointers[-1]], scalars, stream)

    return loop
