"""Fills by the driver's memset."""

from __future__ import annotations

from layoutbridge.core import dtypes
from layoutbridge.cuda.driver import check, cu
from layoutbridge.engines.gpu.vendor import looped
from layoutbridge.engines.registry import Launch, Run
from layoutbridge.planning.loops import volume
from layoutbridge.planning.step import Fill

_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}


def prepare(step: Fill, index: int) -> Launch:
    return Launch(_ones(step) if step.value else _zeros(step))


def _zeros(step: Fill) -> Run:
    *loops, pitched, run = step.axes
    width, pitch = run.extent * step.out.dtype.itemsize, pitched.strides[0] * step.out.unit

    def zero(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        if pitched.extent == 1:
            check(cu.cuMemsetD8Async(pointers[0], 0, width, stream))
        else:
            check(cu.cuMemsetD2D8Async(pointers[0], pitch, 0, width, pitched.extent, stream))

    return looped(zero, tuple(loops), [(step.out, 0)])


def _ones(step: Fill) -> Run:
    """Only compact scratch memory is set to one. A wide one has a single word that is not zero."""
    count, slot, size = volume(step.axes), step.out.slot, step.out.dtype.itemsize
    word = min(size, 4)
    words = dtypes.scalar(1, step.out.dtype).reshape(1).view(f"u{word}").tolist()
    value, memset = max(words), _MEMSETS[word]
    offset = word * words.index(value)

    def fill(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        if size == word:
            check(memset(pointers[slot], value, count, stream))
        else:
            check(memset(pointers[slot], 0, count * len(words), stream))
            check(cu.cuMemsetD2D32Async(pointers[slot] + offset, size, value, 1, count, stream))

    return fill
