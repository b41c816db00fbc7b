"""Lanes of 32 bits that hold two or four terms of a sum: making and multiplying them."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from layoutbridge.core.dtypes import BFLOAT16, DType
from layoutbridge.engines.cpu.machine import LEAST_RANK
from layoutbridge.engines.cpu.simd.kernels.arithmetic import INDEX, has_feature, vector_name
from layoutbridge.engines.cpu.simd.kernels.vectors import Vectors
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Value, Word
from layoutbridge.engines.cpu.simd.records import Frame
from layoutbridge.engines.cpu.simd.steps import Use

_HALF = ir.IntType(16)
# The top bit of each byte in a lane.
TOP_BITS = 0x80808080 - (1 << 32)
# By lanes, the feature and the instruction for dot products of 16-bit integers.
_PAIRED = {
    4: ("sse2", "sse2.pmadd.wd"),
    8: ("avx2", "avx2.pmadd.wd"),
    16: ("avx512bw", "avx512.pmaddw.d.512"),
}


class Twinner:
    """Reads twins of one type, and notes if any is too small for the bfloat16 instruction."""

    def __init__(self, v: Vectors, dtype: DType, terms: int, flips: bool) -> None:
        self._v, self._dtype, self._terms, self._flips = v, dtype, terms, flips
        self._halves = ir.VectorType(_HALF, 2 * v.lanes)
        self._least = v.function.room(self._halves)
        v.builder.store(self._halves(-1), self._least)

    def read(self, distance: Value, kept: Value, use: Use, address: Value, *lanes: Value) -> Value:
        """A vector of twins that lie ``distance`` apart, masked with the word ``kept``."""
        v, size, place = self._v, 8 * self._dtype.itemsize, 32 // self._terms
        builder, words, value = v.builder, v.type, v.read(use, address, *lanes)
        if use.dtype.itemsize == self._dtype.itemsize:
            for shift in range(place, 32, place):
                address = v.at(address, distance)
                value = builder.or_(value, builder.shl(v.read(use, address, *lanes), words(shift)))
        elif size < place:
            second = builder.shl(builder.lshr(value, words(size)), words(place))
            value = builder.or_(builder.and_(value, words((1 << size) - 1)), second)
        mask = builder.insert_element(v.zero, builder.trunc(kept, INDEX), INDEX(0))
        value = builder.and_(value, v.shuffle(mask, mask, [0] * v.lanes))
        if self._flips:
            value = builder.xor(value, words(TOP_BITS))
        halves, spare = builder.bitcast(value, self._halves), self._halves(place - size)
        if self._dtype.kind == "i":
            halves = builder.ashr(builder.shl(halves, spare), spare)
        if self._dtype == BFLOAT16:
            ranks = builder.sub(builder.add(halves, halves), self._halves(1))
            name = f"llvm.umin.{vector_name(self._halves)}"
            least = v.function.intrinsic(name, self._halves, ranks, builder.load(self._least))
            builder.store(least, self._least)
        return builder.bitcast(halves, words)

    def report(self) -> None:
        v, builder = self._v, self._v.builder
        tiny = builder.icmp_unsigned("<", builder.load(self._least), self._halves(LEAST_RANK))
        mask = builder.bitcast(tiny, ir.IntType(2 * v.lanes))
        Word(builder, v.frame)[Frame.FOUND_TINY] = Word(builder, builder.zext(mask, WORD))


def dot_of_bytes(v: Vectors, signed: Sequence[bool], x: Value, y: Value, total: Value) -> Value:
    """``total`` plus the four products of each lane."""
    builder, words = v.builder, v.type
    native = has_feature("avx512vnni") or (has_feature("avxvnni") and v.lanes <= 8)
    if native and signed[0] != signed[1]:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * v.lanes}"
        return v.function.intrinsic(name, words, total, *((y, x) if signed[0] else (x, y)))
    shifts = [builder.ashr if sign else builder.lshr for sign in signed]
    for place in range(0, 32, 8):
        tops = [builder.shl(z, words(place)) for z in (x, y)]
        terms = [shift(top, words(24)) for shift, top in zip(shifts, tops, strict=True)]
        total = builder.add(total, builder.mul(*terms))
    return total


def dot(v: Vectors, x: Value, y: Value, total: Value, flushing: bool) -> Value:
    """``total`` plus both products of each lane. ``flushing`` may take tiny numbers for zero."""
    builder, words = v.builder, ir.VectorType(INDEX, v.lanes)
    x, y = builder.bitcast(x, words), builder.bitcast(y, words)
    if flushing:
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * v.lanes}"
        return v.function.intrinsic(name, v.type, total, x, y)
    if not v.work.is_exact:
        for isolate, number in ((builder.and_, -1 << 16), (builder.shl, 16)):
            parts = (builder.bitcast(isolate(z, words(number)), v.type) for z in (x, y))
            total = v.fused(next(parts), next(parts), total)
        return total
    halves, wide = (ir.VectorType(element, 2 * v.lanes) for element in (_HALF, INDEX))
    x, y = builder.bitcast(x, halves), builder.bitcast(y, halves)
    # LLVM would not find the instruction by itself if only the low bits of the sum are kept.
    if (native := _PAIRED.get(v.lanes)) and has_feature(native[0]):
        return builder.add(total, v.function.intrinsic(f"llvm.x86.{native[1]}", words, x, y))
    both = builder.mul(builder.sext(x, wide), builder.sext(y, wide))
    even, odd = (v.shuffle(both, both, range(i, 2 * v.lanes, 2)) for i in (0, 1))
    return builder.add(total, builder.add(even, odd))
