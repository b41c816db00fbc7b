"""Arithmetic, casts and shuffles on vectors. LLVM lowers any width to what the processor has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from llvmlite import binding, ir

from layoutbridge.core.dtypes import BFLOAT16, BOOL, DType
from layoutbridge.engines.cpu.machine import LINE_BYTES
from layoutbridge.engines.cpu.simd.kernels.words import Function, Value
from layoutbridge.engines.cpu.simd.steps import lane_type

INDEX = ir.IntType(32)
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}
_BFLOAT16_LANES, _SUBNORMAL = 16, INDEX(0x20)


@cache
def has_feature(name: str) -> bool:
    """A plan may be made for a described machine, but its code must suit this one."""
    return bool(binding.get_host_cpu_features().get(name))


def element_of(dtype: DType) -> Any:
    if dtype.kind in "fc" and dtype != BFLOAT16:
        return _FLOATS[dtype.component.itemsize]
    return ir.IntType(8 * dtype.itemsize)


def parts_of(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def vector_name(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def pick(builder: Any, x: Value, y: Value, elements: Sequence[int]) -> Value:
    """These elements of ``x`` followed by ``y``."""
    return builder.shuffle_vector(x, y, ir.VectorType(INDEX, len(elements))([*elements]))


class Arithmetic:
    """Emits code on vectors of ``lanes`` numbers, computing as type ``work`` does.

    A complex lane is two neighbouring elements.
    """

    def __init__(self, function: Function, work: DType, lanes: int) -> None:
        self.function, self.builder, self.lanes = function, function.builder, lanes
        self.meant, self.work, self.logical = work, lane_type(work), work == BOOL
        self.type = self._vector(self.work)
        self.zero = self.type(None)

    def constant(self, number: float) -> Value:
        """A real number in every lane."""
        number = int(number) if self.work.is_exact else float(number)
        return self.type([number, 0.0][: parts_of(self.work)] * self.lanes)

    def conjugate(self, value: Value) -> Value:
        if self.work.kind != "c":
            return value
        size = self.type.count
        return self._pick(value, self.builder.fneg(value), [i + i % 2 * size for i in range(size)])

    def variable(self) -> Value:
        """Room for one vector, set to zero here. LLVM keeps it in a register."""
        slot = self.function.room(self.type)
        self.builder.store(self.zero, slot)
        return slot

    def settled(self, value: Value) -> Value:
        """The same vector, which on AVX-512 is computed before any later load is made."""
        if self.lanes * self.work.itemsize != LINE_BYTES or not has_feature("avx512f"):
            return value
        kind = ir.FunctionType(self.type, [self.type])
        return self.builder.asm(kind, "", "=v,0,~{memory}", [value], side_effect=True)

    def shuffle(self, x: Value, y: Value, lanes: Iterable[int]) -> Value:
        """These lanes of ``x`` followed by ``y``."""
        parts = parts_of(self.work)
        return self._pick(x, y, [lane * parts + i for lane in lanes for i in range(parts)])

    def add(self, x: Value, y: Value) -> Value:
        builder = self.builder
        return (
            builder.or_ if self.logical else builder.add if self.work.is_exact else builder.fadd
        )(x, y)

    def multiply(self, x: Value, y: Value) -> Value:
        builder = self.builder
        if self.work.is_exact:
            return (builder.and_ if self.logical else builder.mul)(x, y)
        return self.multiply_add(x, y, self.zero) if self.work.kind == "c" else builder.fmul(x, y)

    def multiply_add(self, x: Value, y: Value, z: Value) -> Value:
        if self.work.is_exact:
            return self.add(self.multiply(x, y), z)
        if self.work.kind != "c":
            return self.fused(x, y, z)
        # x * y is real(x) * y + imaginary(x) * (i * y).
        real, imaginary = self.parts(x)
        return self.fused(imaginary, self.turned(y), self.fused(real, y, z))

    def fused(self, x: Value, y: Value, z: Value) -> Value:
        """``x * y + z`` on real elements, or on each part of complex ones."""
        return self._call(f"llvm.fmuladd.{vector_name(self.type)}", self.type, x, y, z)

    def parts(self, x: Value) -> list[Value]:
        """The real part of each complex lane in both its elements, and so the imaginary part."""
        return [self._pick(x, x, [i & ~1 | j for i in range(self.type.count)]) for j in (0, 1)]

    def turned(self, x: Value) -> Value:
        """Complex lanes times i."""
        swapped = self._pick(x, x, [i ^ 1 for i in range(self.type.count)])
        return self.builder.fmul(swapped, self.type([-1.0, 1.0] * self.lanes))

    def extreme(self, sign: str, x: Value, y: Value) -> Value:
        """The maximum for ``">"`` and the minimum for ``"<"``. Either keeps a NaN."""
        builder = self.builder
        if not self.work.is_exact:
            wins = builder.fcmp_ordered(sign, x, y)
            return builder.select(builder.or_(wins, builder.fcmp_unordered("uno", x, x)), x, y)
        # Narrow integers are compared as they would be after wrapping round.
        x, y = (self._widen(self._narrow(value, self.meant), self.meant) for value in (x, y))
        compare = builder.icmp_signed if self.meant.kind == "i" else builder.icmp_unsigned
        return builder.select(compare(sign, x, y), x, y)

    def totals(self, values: Sequence[Value]) -> Value:
        """A vector whose lane ``i`` is the sum of all the lanes of ``values[i]``."""
        lanes, level = self.lanes, list(values)
        if len(level) == 1 and self.work.is_exact and not self.logical:
            # LLVM would find this sum among the shuffles below, and aborts on some with bools.
            name = f"llvm.vector.reduce.add.{vector_name(self.type)}"
            total = self._call(name, self.type.element, *level)
            return self.builder.insert_element(self.zero, total, INDEX(0))
        # Each round adds neighbouring lanes and packs two vectors into one.
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(level[::2], [*level[1::2], self.zero], strict=False)
            level = [
                self.add(
                    self.shuffle(x, y, range(0, 2 * lanes, 2)),
                    self.shuffle(x, y, range(1, 2 * lanes, 2)),
                )
                for x, y in pairs
            ]
        return level[0]

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        """A square of vectors, transposed by swapping one bit of row and lane in each round."""
        lanes, result = self.lanes, list(rows)
        for bit in (1 << i for i in range(lanes.bit_length() - 1)):
            low = [lanes + i - bit if i & bit else i for i in range(lanes)]
            high = [lanes + i if i & bit else i + bit for i in range(lanes)]
            for row in (row for row in range(lanes) if not row & bit):
                x, y = result[row], result[row + bit]
                result[row], result[row + bit] = self.shuffle(x, y, low), self.shuffle(x, y, high)
        return result

    def _vector(self, dtype: DType) -> Any:
        return ir.VectorType(element_of(dtype), self.lanes * parts_of(dtype))

    def _pick(self, x: Value, y: Value, elements: list[int]) -> Value:
        return pick(self.builder, x, y, elements)

    def _call(self, name: str, result: Any, *arguments: Value) -> Value:
        return self.function.intrinsic(name, result, *arguments)

    def _integers(self, value: int) -> Value:
        return ir.VectorType(INDEX, self.lanes)([value] * self.lanes)

    def _widen(self, value: Value, dtype: DType) -> Value:
        builder, work = self.builder, self.work
        if dtype == BOOL:
            value = builder.icmp_unsigned("!=", value, value.type(None))
        if dtype == BFLOAT16:
            bits = builder.shl(builder.zext(value, self._integers(0).type), self._integers(16))
            value = builder.bitcast(bits, ir.VectorType(_FLOATS[4], self.lanes))
        wide = ir.VectorType(self.type.element, value.type.count)
        if value.type != wide:
            signed = dtype.kind == "i"
            if not dtype.is_exact:
                value = builder.fpext(value, wide)
            elif dtype.itemsize > work.itemsize and work.is_exact:
                value = builder.trunc(value, wide)
            elif work.is_exact:
                value = (builder.sext if signed else builder.zext)(value, wide)
            else:
                value = (builder.sitofp if signed else builder.uitofp)(value, wide)
        if wide == self.type:
            return value
        # A real number has an imaginary part of zero.
        return self._pick(
            value, wide(None), [i // 2 + i % 2 * self.lanes for i in range(2 * self.lanes)]
        )

    def _rounded(self, value: Value) -> Value:
        """To the nearest bfloat16, with ties to even. Rounding could carry a NaN into infinity."""
        builder, constant = self.builder, self._integers
        bits = builder.bitcast(value, constant(0).type)
        odd = builder.and_(builder.lshr(bits, constant(16)), constant(1))
        rounded = builder.add(builder.add(bits, constant(0x7FFF)), odd)
        nan = builder.fcmp_unordered("uno", value, value)
        bits = builder.select(nan, constant(0x7FC00000), rounded)
        return builder.trunc(builder.lshr(bits, constant(16)), self._vector(BFLOAT16))

    def _to_bfloat16(self, value: Value) -> Value:
        """The processor's own rounding is quicker, but takes subnormal numbers for zero."""
        if self.lanes != _BFLOAT16_LANES or not has_feature("avx512bf16"):
            return self._rounded(value)
        builder, target, flags = self.builder, self._vector(BFLOAT16), ir.IntType(self.lanes)
        result, truths = self.function.room(target), ir.VectorType(ir.IntType(1), self.lanes)
        builder.store(self._call("llvm.x86.avx512bf16.cvtneps2bf16.512", target, value), result)
        tiny = self._call("llvm.x86.avx512.fpclass.ps.512", truths, value, _SUBNORMAL)
        found = builder.icmp_unsigned("!=", builder.bitcast(tiny, flags), flags(0))
        with builder.if_then(found, likely=False):
            builder.store(self._rounded(value), result)
        return builder.load(result)

    def _narrow(self, value: Value, dtype: DType) -> Value:
        builder, target = self.builder, self._vector(dtype)
        if dtype == BFLOAT16:
            return self._to_bfloat16(value)
        if value.type == target:
            return value
        return (builder.trunc if dtype.is_exact else builder.fptrunc)(value, target)
