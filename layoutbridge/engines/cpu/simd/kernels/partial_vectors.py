"""Loads and stores of a vector's first ``count`` elements, which touch no other memory.

AVX-512 masks any of them, and AVX2 those with elements of 4 bytes or more. LLVM would move the rest
one element at a time, so they go in pieces here: one for each bit of the count.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from layoutbridge.core.integers import power_of_two
from layoutbridge.engines.cpu.simd.kernels.arithmetic import INDEX, has_feature, pick, vector_name
from layoutbridge.engines.cpu.simd.kernels.words import Function, Value, Word


def mask(builder: Any, vector: Any, count: Value) -> Value:
    """It is compared in elements as wide as the data, and so needs no cast."""
    element = ir.IntType(8 * _itemsize(vector))
    numbers = ir.VectorType(element, vector.count)
    limit = builder.insert_element(numbers(None), builder.trunc(count, element), INDEX(0))
    limits = pick(builder, limit, limit, [0] * vector.count)
    return builder.icmp_signed("<", numbers([*range(vector.count)]), limits)


def load(f: Function, vector: Any, address: Value, count: Value) -> Value:
    """The other elements are zero. The vector's length is a power of two."""
    builder, number = f.builder, Word(f.builder, count)
    pointer = builder.inttoptr(address, vector.as_pointer())
    if _can_mask(vector):
        name, wanted = f"llvm.masked.load.{vector_name(vector)}.p0", mask(builder, vector, count)
        return f.intrinsic(name, vector, pointer, INDEX(1), wanted, vector(None))
    slot = f.room(vector)
    with builder.if_else((number >= vector.count).value, likely=True) as (full, partly):
        with full:
            builder.store(builder.load(pointer, align=1), slot)
        with partly:
            builder.store(vector(None), slot)
            for size in _sizes(vector):
                with f.when((number & size).differs(0)):
                    piece = builder.load(_piece(vector, address, number, size), align=1)
                    piece = pick(builder, piece, piece, [i % size for i in range(vector.count)])
                    # The shorter pieces lie after this one.
                    order = [*range(size), *range(vector.count, 2 * vector.count - size)]
                    builder.store(pick(builder, piece, builder.load(slot), order), slot)
    return builder.load(slot)


def store(f: Function, value: Value, address: Value, count: Value) -> None:
    builder, vector, number = f.builder, value.type, Word(f.builder, count)
    pointer = builder.inttoptr(address, vector.as_pointer())
    if _can_mask(vector):
        name, wanted = f"llvm.masked.store.{vector_name(vector)}.p0", mask(builder, vector, count)
        f.intrinsic(name, ir.VoidType(), value, pointer, INDEX(1), wanted)
        return
    with builder.if_else((number >= vector.count).value, likely=True) as (full, partly):
        with full:
            builder.store(value, pointer, align=1)
        with partly:
            for size in reversed(_sizes(vector)):
                low, high = (pick(builder, value, value, range(i, i + size)) for i in (0, size))
                builder.store(low, rest := f.room(low.type))
                with f.when((number & size).differs(0)):
                    builder.store(low, _piece(vector, address, number, size), align=1)
                    builder.store(high, rest)
                value = builder.load(rest)


def _can_mask(vector: Any) -> bool:
    return has_feature("avx2" if _itemsize(vector) >= 4 else "avx512bw")


def _itemsize(vector: Any) -> int:
    """The names are such as ``i8`` and ``f32``."""
    return int(vector.element.intrinsic_name[1:]) // 8


def _sizes(vector: Any) -> list[int]:
    return [1 << i for i in range(power_of_two(vector.count).bit_length() - 1)]


def _piece(vector: Any, address: Value, count: Word, size: int) -> Value:
    """A pointer to the piece of so many elements, which follows the longer ones."""
    builder, offset = count.builder, (count & -2 * size) * _itemsize(vector)
    place = builder.add(address, offset.value)
    return builder.inttoptr(place, ir.VectorType(vector.element, size).as_pointer())
