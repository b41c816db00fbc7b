"""Vector loads, stores and loops, which the kernels are made of. Addresses are 64-bit integers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from layoutbridge.core.dtypes import DType
from layoutbridge.core.integers import power_of_two
from layoutbridge.engines.cpu.simd.kernels import partial_vectors
from layoutbridge.engines.cpu.simd.kernels.arithmetic import INDEX, Arithmetic, element_of, parts_of
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Function, Value
from layoutbridge.engines.cpu.simd.records import SCALAR_WORDS, Frame, Job
from layoutbridge.engines.cpu.simd.steps import Access, Use


class Vectors(Arithmetic):
    """A ``count`` limits an access to the first lanes, and ``None`` means all of them."""

    def __init__(self, function: Function, work: DType, lanes: int) -> None:
        super().__init__(function, work, lanes)
        self.header, self.frame = (argument.value for argument in function.arguments)
        self._invariant = self.builder.module.add_metadata([])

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

    def read(self, use: Use, address: Value, count: Value, stride: Value = None) -> Value:
        """A vector of a tensor. Lanes from ``count`` on are zero, unless they are gathered."""
        if use.access == Access.ONES:
            value = self._first(self.constant(1), count)
        elif use.access == Access.BROADCAST:
            value = self._first(self.broadcast(address, use.dtype), count)
        elif use.access == Access.STRIDED:
            value = self._widen(
                self._assemble(self.places(use, address, stride, count), use), use.dtype
            )
        elif use.access == Access.STEPPED:
            value = self._stepped(address, use, count)
        else:
            value = self.load(address, use.dtype, count)
        return self.conjugate(value) if use.conjugated else value

    def write(self, use: Use, value: Value, address: Value, count: Value, stride: Value) -> None:
        value = self.conjugate(value) if use.conjugated else value
        if use.access == Access.STRIDED:
            self._scatter(value, self.places(use, address, stride, count), use.dtype)
        else:
            self.store(value, address, use.dtype, None if use.access == Access.PADDED else count)

    def _first(self, value: Value, count: Value) -> Value:
        if count is None:
            return value
        wanted = self.builder.mul(count, WORD(parts_of(self.work)))
        mask = partial_vectors.mask(self.builder, self.type, wanted)
        return self.builder.select(mask, value, self.zero)

    def _stepped(self, address: Value, use: Use, count: Value) -> Value:
        """Load all that lies from the first lane to the last, and pick the lanes out of it."""
        builder, parts = self.builder, parts_of(use.dtype)
        size = power_of_two(self.lanes * use.step) * parts
        whole = ir.VectorType(element_of(use.dtype), size)
        last = builder.sub(WORD(self.lanes) if count is None else count, WORD(1))
        wanted = self.at(builder.mul(last, WORD(use.step * parts)), parts)
        value = partial_vectors.load(self.function, whole, address, wanted)
        places = [i * use.step * parts + part for i in range(self.lanes) for part in range(parts)]
        return self._widen(self._pick(value, value, places), use.dtype)

    def unwoven(self, use: Use, address: Value, rows: int) -> list[Value]:
        """The vector of each row, picked from loads that end at the outermost elements."""
        size, parts, lanes = use.dtype.itemsize, parts_of(use.dtype), self.lanes
        wanted = [[i * use.step + row * use.row_step for i in range(lanes)] for row in range(rows)]
        first, last = min(map(min, wanted)), max(map(max, wanted)) + 1 - lanes
        starts = [*range(first, last, lanes), last]
        loads = [self._load(self.at(address, start * size), use.dtype) for start in starts]
        whole = self._joined(loads)
        places = {x + i: n * lanes + i for n, x in enumerate(starts) for i in range(lanes)}
        picks = [[places[x] * parts + part for x in row for part in range(parts)] for row in wanted]
        values = [self._widen(self._pick(whole, whole, row), use.dtype) for row in picks]
        return [*map(self.conjugate, values)] if use.conjugated else values

    def interleave(self, values: list[Value], address: Value, dtype: DType, count: Value) -> None:
        """Store the first lane of each vector, then the second of each, and so on."""
        rows, lanes, parts = len(values), self.lanes, parts_of(dtype)
        whole = self._joined([self._narrow(value, dtype) for value in values])
        order = [(i % rows * lanes + i // rows) * parts for i in range(rows * lanes)]
        value = self._pick(whole, whole, [i + part for i in order for part in range(parts)])
        self._store(value, address, count, rows * parts)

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

    def broadcast(self, address: Value, dtype: DType) -> Value:
        """One number in every lane."""
        number = self._assemble([address], Use(dtype, Access.BROADCAST))
        return self._widen(
            self._pick(number, number, [*range(parts_of(dtype))] * self.lanes), dtype
        )

    def broadcast_parts(self, use: Use, address: Value) -> list[Value]:
        """Like ``parts`` of a broadcast number. Loading each apart takes no shuffle."""
        if use.dtype != self.work:
            return self.parts(self.read(use, address, None))
        part = self.work.component
        each = Vectors(self.function, part, self.type.count)
        real, imaginary = (each.broadcast(self.at(address, i), part) for i in (0, part.itemsize))
        return [real, self.builder.fneg(imaginary) if use.conjugated else imaginary]

    def load(self, address: Value, dtype: DType, count: Value = None) -> Value:
        """Adjacent numbers. Lanes from ``count`` on are not read, and are zero."""
        if count is None:
            value = self._load(address, dtype)
        else:
            parts = self.builder.mul(count, WORD(parts_of(dtype)))
            value = partial_vectors.load(self.function, self._vector(dtype), address, parts)
        return self._widen(value, dtype)

    def _load(self, address: Value, dtype: DType) -> Value:
        return self.builder.load(self._pointer(address, self._vector(dtype)), align=1)

    def places(self, use: Use, address: Value, stride: Value, count: Value) -> list[Value]:
        """The address of each lane, or of each run of lanes. Spare ones repeat the last."""
        if not use.run:
            return [*self.rows(address, stride, count)]
        return [self.at(address, self.word(stride, i)) for i in range(self.lanes // use.run)]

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
        self._store(self._narrow(value, dtype), address, count, parts_of(dtype))

    def _store(self, value: Value, address: Value, count: Value, parts: int) -> None:
        """``parts`` are the elements of ``value`` for each lane."""
        if count is None:
            self.builder.store(value, self._pointer(address, value.type), align=1)
        else:
            wanted = self.builder.mul(count, WORD(parts))
            partial_vectors.store(self.function, value, address, wanted)

    def _scatter(self, value: Value, places: list[Value], dtype: DType) -> None:
        # Plain stores are as fast as the scatter instructions, and exist everywhere.
        builder, value = self.builder, self._narrow(value, dtype)
        size = value.type.count // len(places)
        # Spare lanes land on the last that are wanted, before those are stored.
        for i, place in reversed(list(enumerate(places))):
            piece = self._pick(value, value, [*range(i * size, (i + 1) * size)])
            builder.store(piece, self._pointer(place, piece.type), align=1)

    def prefetch(self, address: Value, near: bool = True) -> None:
        """Ask for a line to come into the first cache if ``near``, and else into the second."""
        pointer, level = self._pointer(address, ir.IntType(8)), INDEX(3 if near else 2)
        self._call("llvm.prefetch.p0", ir.VoidType(), pointer, INDEX(0), level, INDEX(1))

    def _assemble(self, places: list[Value], use: Use) -> Value:
        """A vector of the numbers, or the runs of them, at these addresses."""
        piece = ir.VectorType(element_of(use.dtype), parts_of(use.dtype) * (use.run or 1))
        return self._joined([self.builder.load(self._pointer(x, piece), align=1) for x in places])

    def _joined(self, level: list[Value]) -> Value:
        """Vectors end to end. The first ones are repeated up to a power of two."""
        level = [*level, *level[: power_of_two(len(level)) - len(level)]]
        while len(level) > 1:
            both = [*range(2 * level[0].type.count)]
            level = [self._pick(x, y, both) for x, y in zip(level[::2], level[1::2], strict=True)]
        return level[0]

    def _pointer(self, address: Value, pointee: Any) -> Value:
        return self.builder.inttoptr(address, pointee.as_pointer())
