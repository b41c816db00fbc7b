"""Fills by the driver's memset."""

from __future__ import annotations

from layoutbridge.core import dtypes
from layoutbridge.cuda.driver import check, cu
from layoutbridge.engines.gpu.vendor import looped
from layoutbridge.engines.registry import Launch
from layoutbridge.planning.step import Fill


def prepare(step: Fill, index: int) -> Launch:
    *loops, pitched, run = step.axes
    size = step.out.dtype.itemsize
    width, pitch = run.extent * size, pitched.strides[0] * step.out.unit
    pattern = dtypes.scalar(step.value, step.out.dtype).tobytes()

    def zero(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        if pitched.extent == 1:
            check(cu.cuMemsetD8Async(pointers[0], 0, width, stream))
        else:
            check(cu.cuMemsetD2D8Async(pointers[0], pitch, 0, width, pitched.extent, stream))

    def constant(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        # Only single elements are set to anything but zero.
        zero(pointers, scalars, stream)
        for offset, byte in enumerate(pattern):
            if byte:
                check(cu.cuMemsetD8Async(pointers[0] + offset, byte, 1, stream))

    return Launch(looped(constant if step.value else zero, tuple(loops), [(step.out, 0)]))
