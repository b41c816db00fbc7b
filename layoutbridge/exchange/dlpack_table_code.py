"""The native loop that asks a framework for the ``DLTensor`` of each matrix in a list."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from layoutbridge.engines.cpu.simd.kernels.words import WORD, Function, Word

# The words of a DLTensor. Its rank and its type share one.
_DATA, _DEVICE, _RANK_AND_TYPE, _SHAPE, _STRIDES, _OFFSET = _FIELDS = range(6)
_LOW_HALF = (1 << 32) - 1


def emit(module: Any) -> None:
    """``tabulate`` gives 1, or 0 if a tensor is refused or differs from the first in its kind."""
    f = Function(module, "tabulate", 4)
    describe, objects, count, table = f.arguments
    x = Word(f.builder, f.builder.ptrtoint(f.room(ir.ArrayType(WORD, len(_FIELDS))), WORD))
    device, kind = f.variable(0), f.variable(0)
    with f.range(0, count) as i:
        with f.when((describe(objects[i], x) & _LOW_HALF).differs(0)):
            f.give(0)
        with f.when(i.equals(0)):
            device.set(x[_DEVICE])
            kind.set(x[_RANK_AND_TYPE] & ~_LOW_HALF | 2)
        with f.when(x[_DEVICE].differs(device) | x[_RANK_AND_TYPE].differs(kind)):
            f.give(0)
        shape, strides = x[_SHAPE], x[_STRIDES]
        for row, value in enumerate((x[_DATA] + x[_OFFSET], shape[0], shape[1])):
            table[count * row + i] = value
        table[count * 3 + i], table[count * 4 + i] = strides[0], strides[1]
    f.give(1)
