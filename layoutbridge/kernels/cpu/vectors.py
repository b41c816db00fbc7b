"""Vector loads, stores and loops, for the Numba intrinsics that the kernels are made of.

Addresses are 64-bit integers. LLVM lowers any vector width to what the processor has.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from layoutbridge.dtypes import BFLOAT16, BOOL, DType
from layoutbridge.planning.host_steps import lane_type

Value = Any
WORD = ir.IntType(64)
_INT32 = ir.IntType(32)
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def _element(dtype: DType) -> Any:
    if dtype.kind == "f" and dtype != BFLOAT16:
        return _FLOATS[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


def _name(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


class Vectors:
    """Emits code on vectors of ``lanes`` numbers, computing as type ``work`` does.

    A ``count`` or a ``mask`` limits an access to the first lanes. ``None`` means all of them.
    """

    def __init__(self, builder: Any, work: DType, lanes: int) -> None:
        self.builder, self.work, self.lanes = builder, lane_type(work), lanes
        self.logical = work == BOOL
        self.type = ir.VectorType(_element(self.work), lanes)
        self.zero = self.type(None)

    def word(self, address: Value, index: int = 0) -> Value:
        """A word of a table or a frame. None changes while a kernel runs, so loads can move."""
        value = self.builder.load(self._pointer(self.at(address, 8 * index), WORD))
        value.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return value

    def at(self, address: Value, offset: Value | int) -> Value:
        return self.builder.add(address, WORD(offset) if isinstance(offset, int) else offset)

    @contextmanager
    def loop(self, start: Value, end: Value, step: int) -> Iterator[Value]:
        """Visit the addresses from ``start`` to ``end``, of which there is at least one."""
        builder = self.builder
        before, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        current = builder.phi(WORD)
        current.add_incoming(start, before)
        yield current
        following = self.at(current, step)
        current.add_incoming(following, builder.block)
        after = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", following, end), body, after)
        builder.position_at_end(after)

    def variable(self) -> Value:
        """Room for one vector, set to zero here. LLVM keeps it in a register."""
        slot = cgutils.alloca_once(self.builder, self.type)
        self.builder.store(self.zero, slot)
        return slot

    def shuffle(self, x: Value, y: Value, indices: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(x, y, ir.VectorType(_INT32, len(indices))(list(indices)))

    def splat(self, scalar: Value) -> Value:
        single = self.builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT32(0))
        return self.shuffle(single, single, [0] * self.lanes)

    def mask(self, count: Value) -> Value:
        """A count as ``load`` and ``store`` take it: the bits of its lanes."""
        builder, bits = self.builder, ir.IntType(self.lanes)
        ones = builder.sub(builder.shl(WORD(1), count), WORD(1))
        return builder.bitcast(builder.trunc(ones, bits), ir.VectorType(ir.IntType(1), self.lanes))

    def broadcast(self, address: Value, dtype: DType) -> Value:
        scalar = self.builder.load(self._pointer(address, _element(dtype)), align=1)
        return self._widen(self.splat(scalar), dtype)

    def load(self, address: Value, dtype: DType, mask: Value = None) -> Value:
        """Adjacent elements. Lanes outside the mask are not read, and are zero."""
        vector = ir.VectorType(_element(dtype), self.lanes)
        pointer = self._pointer(address, vector)
        if mask is None:
            return self._widen(self.builder.load(pointer, align=1), dtype)
        name = f"llvm.masked.load.{_name(vector)}.p0"
        return self._widen(self._call(name, vector, pointer, _INT32(1), mask, vector(None)), dtype)

    def gather(self, address: Value, dtype: DType, stride: Value, count: Value) -> Value:
        """Elements ``stride`` bytes apart. Lanes from ``count`` on repeat the last of them."""
        builder, element = self.builder, _element(dtype)
        value = ir.VectorType(element, self.lanes)(None)
        for lane, source in enumerate(self.rows(address, stride, count)):
            scalar = builder.load(self._pointer(source, element), align=1)
            value = builder.insert_element(value, scalar, _INT32(lane))
        return self._widen(value, dtype)

    def rows(self, address: Value, stride: Value, count: Value) -> Iterator[Value]:
        """One address for each lane. Those from ``count`` on repeat the last."""
        for lane in range(1, self.lanes + 1):
            yield address
            following = self.at(address, stride)
            if count is not None:
                inside = self.builder.icmp_signed("<", WORD(lane), count)
                following = self.builder.select(inside, following, address)
            address = following

    def store(self, value: Value, address: Value, dtype: DType, mask: Value = None) -> None:
        value = self._narrow(value, dtype)
        pointer = self._pointer(address, value.type)
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{_name(value.type)}.p0"
            self._call(name, ir.VoidType(), value, pointer, _INT32(1), mask)

    def scatter(
        self, value: Value, address: Value, dtype: DType, stride: Value, count: Value
    ) -> None:
        # A scalar loop is as fast as the scatter instructions, and exists everywhere.
        builder, value = self.builder, self._narrow(value, dtype)
        spill = cgutils.alloca_once(builder, value.type)
        builder.store(value, spill)
        elements = builder.bitcast(spill, value.type.element.as_pointer())
        with self.loop(WORD(0), WORD(self.lanes) if count is None else count, 1) as lane:
            target = self._pointer(self.at(address, builder.mul(lane, stride)), value.type.element)
            builder.store(builder.load(builder.gep(elements, [lane])), target, align=1)

    def prefetch(self, address: Value) -> None:
        pointer = self._pointer(address, ir.IntType(8))
        self._call("llvm.prefetch.p0", ir.VoidType(), pointer, _INT32(0), _INT32(3), _INT32(1))

    def add(self, x: Value, y: Value) -> Value:
        builder = self.builder
        return (
            builder.or_ if self.logical else builder.add if self.work.is_exact else builder.fadd
        )(x, y)

    def multiply(self, x: Value, y: Value) -> Value:
        builder = self.builder
        return (
            builder.and_ if self.logical else builder.mul if self.work.is_exact else builder.fmul
        )(x, y)

    def multiply_add(self, x: Value, y: Value, z: Value) -> Value:
        if self.work.is_exact:
            return self.add(self.multiply(x, y), z)
        return self._call(f"llvm.fmuladd.{_name(self.type)}", self.type, x, y, z)

    def totals(self, values: Sequence[Value]) -> Value:
        """A vector whose lane ``i`` is the sum of all the lanes of ``values[i]``."""
        lanes, level = self.lanes, list(values)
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

    def _pointer(self, address: Value, pointee: Any) -> Value:
        return self.builder.inttoptr(address, pointee.as_pointer())

    def _call(self, name: str, result: Any, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def _integers(self, value: int) -> Value:
        return ir.VectorType(_INT32, self.lanes)([value] * self.lanes)

    def _widen(self, value: Value, dtype: DType) -> Value:
        builder, work = self.builder, self.work
        if dtype == BOOL:
            value = builder.icmp_unsigned("!=", value, value.type(None))
        if dtype == BFLOAT16:
            bits = builder.shl(builder.zext(value, self._integers(0).type), self._integers(16))
            value = builder.bitcast(bits, ir.VectorType(_FLOATS[4], self.lanes))
        if value.type == self.type:
            return value
        if dtype.kind == "f":
            return builder.fpext(value, self.type)
        if work.kind == "f":
            return (builder.sitofp if dtype.kind == "i" else builder.uitofp)(value, self.type)
        return (builder.sext if dtype.kind == "i" else builder.zext)(value, self.type)

    def _narrow(self, value: Value, dtype: DType) -> Value:
        builder, target = self.builder, ir.VectorType(_element(dtype), self.lanes)
        if dtype == BFLOAT16:
            # Round to nearest, ties to even. Rounding a NaN could carry it into infinity.
            constant = self._integers
            bits = builder.bitcast(value, constant(0).type)
            odd = builder.and_(builder.lshr(bits, constant(16)), constant(1))
            rounded = builder.add(builder.add(bits, constant(0x7FFF)), odd)
            nan = builder.fcmp_unordered("uno", value, value)
            bits = builder.select(nan, constant(0x7FC00000), rounded)
            return builder.trunc(builder.lshr(bits, constant(16)), target)
        if value.type == target:
            return value
        return (builder.fptrunc if dtype.kind == "f" else builder.trunc)(value, target)
