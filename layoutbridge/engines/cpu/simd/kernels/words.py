"""Write a function on 64-bit integers, which are also addresses, with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

Value = Any
WORD = ir.IntType(64)


def raw(x: Word | int) -> Value:
    return x.value if isinstance(x, Word) else WORD(int(x))


def _operator(name: str) -> Callable[[Word, Word | int], Word]:
    return lambda x, y: Word(x.builder, getattr(x.builder, name)(x.value, raw(y)))


def _comparison(sign: str) -> Callable[[Word, Word | int], Word]:
    return lambda x, y: Word(x.builder, x.builder.icmp_signed(sign, x.value, raw(y)))


class Word:
    """An integer or a truth value. Indexing reads or writes the words at an address."""

    def __init__(self, builder: Any, value: Value) -> None:
        self.builder, self._value = builder, value

    @property
    def value(self) -> Value:
        return self._value

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __ge__, __gt__ = _comparison("<"), _comparison(">="), _comparison(">")
    equals, differs = _comparison("=="), _comparison("!=")

    def choose(self, yes: Word | int, no: Word | int) -> Word:
        return Word(self.builder, self.builder.select(self.value, raw(yes), raw(no)))

    def at_most(self, limit: Word | int) -> Word:
        return (self < limit).choose(self, limit)

    def at(self, index: Word | int) -> Word:
        """The address so many words further on."""
        return self + index * 8

    def _pointer(self, index: Word | int) -> Value:
        return self.builder.inttoptr(self.at(index).value, WORD.as_pointer())

    def __getitem__(self, index: Word | int) -> Word:
        return Word(self.builder, self.builder.load(self._pointer(index)))

    def __setitem__(self, index: Word | int, x: Word | int) -> None:
        self.builder.store(raw(x), self._pointer(index))

    def watch(self, index: Word | int) -> Word:
        """Read a word that other threads write. All such reads and updates are in one order."""
        return Word(self.builder, self.builder.load_atomic(self._pointer(index), "seq_cst", 8))

    def publish(self, index: Word | int, x: Word | int) -> None:
        """Write a word after all earlier ones. Later reads may pass it, up to a ``fence``."""
        self.builder.store_atomic(raw(x), self._pointer(index), "release", 8)

    def swap(self, index: Word | int, x: Word | int) -> Word:
        return self._update("xchg", index, x)

    def increase(self, index: Word | int, x: Word | int) -> Word:
        return self._update("add", index, x)

    def replace(self, index: Word | int, old: Word | int, new: Word | int) -> Word:
        """Write ``new`` if the word is still ``old``, and say whether it was."""
        outcome = self.builder.cmpxchg(self._pointer(index), raw(old), raw(new), "seq_cst")
        return Word(self.builder, self.builder.extract_value(outcome, 1))

    def _update(self, how: str, index: Word | int, x: Word | int) -> Word:
        before = self.builder.atomic_rmw(how, self._pointer(index), raw(x), "seq_cst")
        return Word(self.builder, before)

    def __call__(self, *arguments: Word | int) -> Word:
        """Call the function at this address. A narrower result leaves the upper bits undefined."""
        kind = ir.FunctionType(WORD, [WORD] * len(arguments))
        function = self.builder.inttoptr(self.value, kind.as_pointer())
        return Word(self.builder, self.builder.call(function, [raw(x) for x in arguments]))


class Variable(Word):
    """A word that is read anew wherever it is used."""

    @property
    def value(self) -> Value:
        return self.builder.load(self._value)

    def set(self, x: Word | int) -> None:
        self.builder.store(raw(x), self._value)


class Function:
    """A function of words that is being written. Those that it calls are written before it."""

    def __init__(self, module: Any, name: str, count: int) -> None:
        self.function = ir.Function(module, ir.FunctionType(WORD, [WORD] * count), name)
        self.function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.arguments = [Word(self.builder, x) for x in self.function.args]

    def room(self, kind: Any) -> Value:
        """Memory for one value, which LLVM keeps in a register unless its address is used."""
        return self._entry.alloca(kind)

    def variable(self, start: Word | int) -> Variable:
        variable = Variable(self.builder, self.room(WORD))
        variable.set(start)
        return variable

    def address_of(self, name: str) -> Word:
        function = self.builder.module.get_global(name)
        return Word(self.builder, self.builder.ptrtoint(function, WORD))

    def intrinsic(self, name: str, result: Any, *arguments: Value) -> Value:
        module, kind = self.builder.module, ir.FunctionType(result, [x.type for x in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.builder.call(function, arguments)

    def when(self, condition: Word) -> Any:
        return self.builder.if_then(condition.value)

    @contextmanager
    def forever(self) -> Iterator[Callable[[Word], None]]:
        """A loop, and a function that leaves it if a condition holds."""
        builder = self.builder
        body, after = builder.append_basic_block(), builder.append_basic_block()

        def leave(condition: Word) -> None:
            rest = builder.append_basic_block()
            builder.cbranch(condition.value, after, rest)
            builder.position_at_end(rest)

        builder.branch(body)
        builder.position_at_end(body)
        yield leave
        builder.branch(body)
        builder.position_at_end(after)

    @contextmanager
    def range(self, start: Word | int, end: Word | int, step: Word | int = 1) -> Iterator[Word]:
        index = self.variable(start)
        with self.forever() as leave:
            leave(index >= end)
            yield index + 0
            index.set(index + step)

    def give(self, result: Word | int = 0) -> None:
        self.builder.ret(raw(result))
