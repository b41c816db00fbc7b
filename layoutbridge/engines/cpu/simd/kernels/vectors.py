"""Vector loads, stores, arithmetic and loops, which the kernels are made of.

Addresses are 64-bit integers. LLVM lowers any vector width to what the processor has.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from layoutbridge.core.dtypes import BFLOAT16, BOOL, DType
from layoutbridge.core.integers import power_of_two
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Function, Value
from layoutbridge.engines.cpu.simd.records import SCALAR_WORDS, Frame, Job
from layoutbridge.engines.cpu.simd.steps import Access, Use, lane_type

_INT32 = ir.IntType(32)
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def _element(dtype: DType) -> Any:
    if dtype.kind in "fc" and dtype != BFLOAT16:
        return _FLOATS[dtype.component.itemsize]
    return ir.IntType(8 * dtype.itemsize)


def _parts(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def _name(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


class Vectors:
    """Emits code on vectors of ``lanes`` numbers, computing as type ``work`` does.

    A ``count`` limits an access to the first lanes, and ``None`` means all of them. A complex lane
    is two neighbouring elements.
    """

    def __init__(self, function: Function, work: DType, lanes: int) -> None:
        self.function, self.builder, self.lanes = function, function.builder, lanes
        self.meant, self.work, self.logical = work, lane_type(work), work == BOOL
        self.header, self.frame = (argument.value for argument in function.arguments)
        self._invariant = self.builder.module.add_metadata([])
        self.type = self._vector(self.work)
        self.zero = self.type(None)

    def word(self, address: Value, index: int = 0) -> Value:
        """A word of a table or a frame. None changes while a kernel runs, so loads can move."""
        value = self.builder.load(self._pointer(self.at(address, 8 * index), WORD))
        value.set_metadata("invariant.load", self._invariant)
        return value

    def at(self, address: Value, offset: Value | int) -> Value:
        if isinstance(offset, int):
            return self.builder.add(address, WORD(int(offset))) if offset else address
        return self.builder.add(address, offset)

    def start(self, position: int) -> Value:
        """Where the block starts in one tensor."""
        return self.word(self.frame, Frame.ADDRESSES + position)

    def scalar(self, number: int) -> Value:
        """One of the job's scalars, in every lane."""
        place = 8 * (Job.SCALARS + number * SCALAR_WORDS)
        return self.broadcast(self.at(self.word(self.frame, Frame.JOB), place), self.work)

    def constant(self, number: float) -> Value:
        """A real number in every lane."""
        number = int(number) if self.work.is_exact else float(number)
        return self.type([number, 0.0][: _parts(self.work)] * self.lanes)

    def read(self, use: Use, address: Value, count: Value, stride: Value = None) -> Value:
        """A vector of a tensor. Lanes from ``count`` on are zero, unless they are gathered."""
        if use.access == Access.ONES:
            value = self._first(self.constant(1), count)
        elif use.access == Access.BROADCAST:
            value = self._first(self.broadcast(address, use.dtype), count)
        elif use.access == Access.STRIDED:
            value = self.gather(address, use.dtype, stride, count)
        elif use.access == Access.STEPPED:
            value = self._stepped(address, use, count)
        else:
            value = self.load(address, use.dtype, count)
        return self.conjugate(value) if use.conjugated else value

    def write(self, use: Use, value: Value, address: Value, count: Value, stride: Value) -> None:
        value = self.conjugate(value) if use.conjugated else value
        if use.access == Access.STRIDED:
            self.scatter(value, address, use.dtype, stride, count)
        else:
            self.store(value, address, use.dtype, None if use.access == Access.PADDED else count)

    def conjugate(self, value: Value) -> Value:
        if self.work.kind != "c":
            return value
        size = self.type.count
        return self._pick(value, self.builder.fneg(value), [i + i % 2 * size for i in range(size)])

    def _first(self, value: Value, count: Value) -> Value:
        if count is None:
            return value
        return self.builder.select(self._mask(count, self.work), value, self.zero)

    def _stepped(self, address: Value, use: Use, count: Value) -> Value:
        """Load all that lies from the first lane to the last, and pick the lanes out of it."""
        builder, parts = self.builder, _parts(use.dtype)
        size = power_of_two(self.lanes * use.step) * parts
        whole = ir.VectorType(_element(use.dtype), size)
        last = builder.sub(WORD(self.lanes) if count is None else count, WORD(1))
        wanted = self.at(builder.mul(last, WORD(use.step * parts)), parts)
        value = self._masked_load(address, whole, self._below(wanted, size, use.dtype))
        places = [i * use.step * parts + part for i in range(self.lanes) for part in range(parts)]
        return self._widen(self._pick(value, value, places), use.dtype)

    def _masked_load(self, address: Value, vector: Any, mask: Value) -> Value:
        name, pointer = f"llvm.masked.load.{_name(vector)}.p0", self._pointer(address, vector)
        return self._call(name, vector, pointer, _INT32(1), mask, vector(None))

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
        slot = self.function.room(self.type)
        self.builder.store(self.zero, slot)
        return slot

    def shuffle(self, x: Value, y: Value, lanes: Iterable[int]) -> Value:
        """These lanes of ``x`` followed by ``y``."""
        parts = _parts(self.work)
        return self._pick(x, y, [lane * parts + i for lane in lanes for i in range(parts)])

    def broadcast(self, address: Value, dtype: DType) -> Value:
        """One number in every lane."""
        number = self._assemble([address], dtype)
        return self._widen(self._pick(number, number, [*range(_parts(dtype))] * self.lanes), dtype)

    def load(self, address: Value, dtype: DType, count: Value = None) -> Value:
        """Adjacent numbers. Lanes from ``count`` on are not read, and are zero."""
        vector = self._vector(dtype)
        if count is None:
            return self._widen(self.builder.load(self._pointer(address, vector), align=1), dtype)
        return self._widen(self._masked_load(address, vector, self._mask(count, dtype)), dtype)

    def gather(self, address: Value, dtype: DType, stride: Value, count: Value) -> Value:
        """Numbers ``stride`` bytes apart. Lanes from ``count`` on repeat the last of them."""
        return self._widen(self._assemble([*self.rows(address, stride, count)], dtype), dtype)

    def rows(self, address: Value, stride: Value, count: Value) -> Iterator[Value]:
        """One address for each lane. Those from ``count`` on repeat the last."""
        for lane in range(1, self.lanes + 1):
            yield address
            following = self.at(address, stride)
            if count is not None:
                inside = self.builder.icmp_signed("<", WORD(lane), count)
                following = self.builder.select(inside, following, address)
            address = following

    def store(self, value: Value, address: Value, dtype: DType, count: Value = None) -> None:
        value = self._narrow(value, dtype)
        pointer = self._pointer(address, value.type)
        if count is None:
            self.builder.store(value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{_name(value.type)}.p0"
            self._call(name, ir.VoidType(), value, pointer, _INT32(1), self._mask(count, dtype))

    def scatter(
        self, value: Value, address: Value, dtype: DType, stride: Value, count: Value
    ) -> None:
        # Scalar stores are as fast as the scatter instructions, and exist everywhere.
        builder, value = self.builder, self._narrow(value, dtype)
        number = ir.IntType(8 * dtype.itemsize)
        numbers = builder.bitcast(value, ir.VectorType(number, self.lanes))
        # Spare lanes land on the last lane that is wanted, before that is stored.
        for lane, place in reversed(list(enumerate(self.rows(address, stride, count)))):
            scalar = builder.extract_element(numbers, _INT32(lane))
            builder.store(scalar, self._pointer(place, number), align=1)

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
        return self._call(f"llvm.fmuladd.{_name(self.type)}", self.type, x, y, z)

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
        return ir.VectorType(_element(dtype), self.lanes * _parts(dtype))

    def _pick(self, x: Value, y: Value, elements: list[int]) -> Value:
        return self.builder.shuffle_vector(x, y, ir.VectorType(_INT32, len(elements))(elements))

    def _mask(self, count: Value, dtype: DType) -> Value:
        parts = _parts(dtype)
        return self._below(self.builder.mul(count, WORD(parts)), self.lanes * parts, dtype)

    def _below(self, count: Value, size: int, dtype: DType) -> Value:
        """A mask whose first ``count`` elements are set. One as wide as the data needs no cast."""
        builder, element = self.builder, ir.IntType(8 * dtype.component.itemsize)
        vector = ir.VectorType(element, size)
        limit = builder.insert_element(vector(None), builder.trunc(count, element), _INT32(0))
        return builder.icmp_signed(
            "<", vector([*range(size)]), self._pick(limit, limit, [0] * size)
        )

    def _assemble(self, addresses: list[Value], dtype: DType) -> Value:
        """A vector of the numbers at these addresses."""
        builder, element = self.builder, _element(dtype)
        offsets = range(0, dtype.itemsize, dtype.component.itemsize)
        places = [self.at(address, offset) for address in addresses for offset in offsets]
        value = ir.VectorType(element, len(places))(None)
        for i, place in enumerate(places):
            scalar = builder.load(self._pointer(place, element), align=1)
            value = builder.insert_element(value, scalar, _INT32(i))
        return value

    def _pointer(self, address: Value, pointee: Any) -> Value:
        return self.builder.inttoptr(address, pointee.as_pointer())

    def _call(self, name: str, result: Any, *arguments: Value) -> Value:
        return self.function.intrinsic(name, result, *arguments)

    def _integers(self, value: int) -> Value:
        return ir.VectorType(_INT32, self.lanes)([value] * self.lanes)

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

    def _narrow(self, value: Value, dtype: DType) -> Value:
        builder, target = self.builder, self._vector(dtype)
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
        return (builder.trunc if dtype.is_exact else builder.fptrunc)(value, target)
