"""The native function through which every hooked function is called.

It leaves no Python frame between a program and its framework, so a call that is declined warns
and raises from the program's own line. It also spares most declined calls the hook: the small ones,
those on layouts that it has not met, and those that look like one which the hook has just declined.
Mistaking one call for another can only ever leave it to the framework.
"""

from __future__ import annotations

import ctypes
from functools import partial

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from layoutbridge.core.memory import DATA_FIELD
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Function, Variable, Word
from layoutbridge.integrations.accelerate.gate_records import (
    BRIEF,
    MEMO_BITS,
    PASSED_BRIEF_CALLS,
    PASSED_CALLS,
    SHORT,
    Reader,
    Record,
)
from layoutbridge.problem.subscripts import MAX_OPERANDS

# Positions of words in objects, which the C interfaces of Python and NumPy fix.
_TYPE = DATA_FIELD // 8 - 1
_RANK, _SHAPE, _STRIDES, _, _DTYPE = range(DATA_FIELD // 8 + 1, DATA_FIELD // 8 + 6)
# The top bit of the count of arguments is a flag.
_COUNT_BITS = 2**63 - 1
# What is gathered from a call's arguments: a hash, and how many elements and matrices they hold.
# Then come the hash before any tensor's details, and a list of the tensors that have them.
_MARK, _ELEMENTS, _MATRICES, _ROUGH_MARK, _LISTED, _TENSORS = range(6)
_MOST_LISTED = 4
_MIXER = 0x1E37_79B9_7F4A_7C15
_DEEPEST_LIST = 2
# The strides and type of a smaller tensor are not worth asking for.
_FEW_ELEMENTS = 1024
# One in so many new marks is offered anyway, lest two that share a place keep each other new.
_NEW_MARKS = 251


def python_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def build(records: int, memo: int) -> int:
    """The address of a ``vectorcallfunc`` for the callables whose records lie at ``records``."""
    module = ir.Module()
    _emit_gather(_Writer(module, "gather", 4))
    _emit_gate(_Writer(module, "gate", 4), records, memo)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), target)
    engine.finalize_object()
    address: int = engine.get_function_address("gate")
    # A thread may be inside the gate at any time until the process ends.
    engine.detach()
    return address


class _Writer(Function):
    def word(self, value: int) -> Word:
        return Word(self.builder, WORD(value))

    def python(self, name: str, *arguments: Word | int) -> Word:
        return self.word(python_function(name))(*arguments)

    def ask(self, function: Word, x: Word | int = 0) -> Word:
        """A new reference to what a function says, or 0 with its error cleared."""
        answer = self.python("PyObject_CallFunctionObjArgs", function, x, 0)
        with self.when(answer.equals(0)):
            self.python("PyErr_Clear")
        return answer

    def says(self, expected: Word | int, function: Word, x: Word | int = 0) -> Word:
        answer = self.ask(function, x)
        self.python("Py_DecRef", answer)
        return answer.equals(expected)


def _emit_gate(f: _Writer, records: int, memo: int) -> None:
    called, *call = f.arguments
    record, place = f.variable(records), f.variable(0)
    with f.forever() as leave:
        leave(record[Record.CALLABLE].equals(called))
        record.set(record.at(len(Record)))

    def original() -> Word:
        return record[Record.ORIGINAL](record[Record.SELF], *call)

    facts = Word(
        f.builder, f.builder.ptrtoint(f.room(ir.ArrayType(WORD, _TENSORS + _MOST_LISTED)), WORD)
    )
    with f.when(record[Record.LEAST].differs(0)):
        passes = f.variable(0)
        _sift(f, record, facts, f.word(memo), place, passes)
        with f.when(passes.differs(0)):
            f.give(original())
    answer = f.python("PyObject_Vectorcall", record[Record.HOOK], *call)
    with f.when(answer.equals(0)):
        f.give(0)
    is_left = answer.equals(id(None))
    for word, mark, calls in (
        (False, _MARK, PASSED_CALLS),
        (BRIEF, _MARK, PASSED_BRIEF_CALLS),
        (SHORT, _ROUGH_MARK, PASSED_BRIEF_CALLS),
    ):
        is_left |= answer.equals(id(word))
        with f.when(answer.equals(id(word)) & place.differs(0)):
            place.set(_place(f.word(memo), facts[mark]))
            place[0], place[1] = facts[mark], calls
    with f.when(is_left):
        f.python("Py_DecRef", answer)
        f.give(original())
    with f.when(answer[_TYPE].differs(id(partial))):
        f.give(answer)
    result = f.variable(original())
    with f.when(result.differs(0)):
        told = f.python("PyObject_CallFunctionObjArgs", answer, result, 0)
        f.python("Py_DecRef", told)
        with f.when(told.equals(0)):
            f.python("Py_DecRef", result)
            result.set(0)
    f.python("Py_DecRef", answer)
    f.give(result)


def _place(memo: Word, mark: Word) -> Word:
    return memo.at((mark >> 64 - MEMO_BITS) * 2 + 1)


def _mix(facts: Word, word: Word) -> None:
    facts[_MARK] = (facts[_MARK] + word) * _MIXER


def _sift(
    f: _Writer, record: Word, facts: Word, memo: Word, place: Variable, passes: Variable
) -> None:
    """Set ``passes`` unless the hook must be asked, and set ``place`` if its answer may be kept."""
    _, arguments, flagged, names = f.arguments
    reader, count = record[Record.READER], f.variable(flagged & _COUNT_BITS)
    passes.set(1)
    with f.forever() as leave:
        with f.when(reader.differs(0)):
            leave(f.says(id(True), reader[Reader.IS_TRACING]))
        with f.when(names.differs(0)):
            count.set(count + f.python("PyTuple_Size", names))
        facts[_MARK], facts[_ELEMENTS], facts[_MATRICES], facts[_LISTED] = record, 0, 0, 0
        with f.range(0, count) as position:
            f.address_of("gather")(arguments[position], facts, reader, 0)
        leave(facts[_ELEMENTS] < record[Record.LEAST])
        passes.set(0)
        leave(record[Record.LARGE].equals(0))
        with f.when(reader.differs(0)):
            leave(f.says(id(True), reader[Reader.MUST_REPEAT]))
        facts[_ROUGH_MARK] = facts[_MARK]
        for is_rough in (True, False):
            if not is_rough:
                _add_details(f, facts, reader)
            place.set(_place(memo, facts[_MARK]))
            with f.when(place[0].equals(facts[_MARK]) & place[1].differs(0)):
                place[1] -= 1
                passes.set(1)
            leave(passes.differs(0))
        leave(place[0].equals(facts[_MARK]))
        place[0], place[1] = facts[_MARK], 0
        memo[0] += 1
        # Each matrix beyond two may multiply the length of the sums.
        further = (facts[_MATRICES] > 2).choose(facts[_MATRICES] - 2, 0).at_most(5)
        is_large = facts[_ELEMENTS] << further * 4 >= record[Record.LARGE]
        passes.set((is_large | (memo[0] % _NEW_MARKS).equals(0)).choose(0, 1))
        leave(place.differs(0))


def _add_details(f: _Writer, facts: Word, reader: Word) -> None:
    with f.range(0, facts[_LISTED]) as i:
        x = facts[i + _TENSORS]
        for question in (Reader.DTYPE, Reader.NEEDS_GRADIENT):
            _mix(facts, answer := f.ask(reader[question], x))
            f.python("Py_DecRef", answer)
        with (
            f.when(f.says(reader[Reader.DENSE], reader[Reader.LAYOUT], x)),
            f.when((strides := f.ask(reader[Reader.STRIDES], x)).differs(0)),
        ):
            f.address_of("gather")(strides, facts, reader, 0)
            f.python("Py_DecRef", strides)


def _emit_gather(f: _Writer) -> None:
    """Add one object to the facts. It gives the value of an integer, and 0 for anything else."""
    x, facts, reader, depth = f.arguments
    kind, size = x[_TYPE], f.variable(1)

    mix = partial(_mix, facts)

    def count(rank: Word) -> None:
        facts[_ELEMENTS] += size
        facts[_MATRICES] += (rank > 1).choose(1, 0)

    def items(sequence: Word, name: str) -> Word:
        length = f.python(f"Py{name}_Size", sequence)
        mix(length)
        with f.range(0, length.at_most(MAX_OPERANDS)) as i:
            item = f.python(f"Py{name}_GetItem", sequence, i)
            size.set(size * f.address_of("gather")(item, facts, reader, depth + 1))
        return length

    with f.when(kind.equals(id(int))):
        # The hash of an integer of a sensible size is that integer, and it never fails.
        mix(number := f.python("PyObject_Hash", x))
        f.give(number)
    with f.when(kind.equals(id(np.ndarray))):
        rank = x[_RANK] & 0xFFFF_FFFF
        with f.range(0, rank) as axis:
            size.set(size * x[_SHAPE][axis])
            mix(x[_SHAPE][axis] + (x[_STRIDES][axis] << 20))
        mix(x[_DTYPE])
        count(rank)
        f.give()
    with f.when(kind.equals(id(str))):
        mix(f.python("PyObject_Hash", x))
        f.give()
    with f.when(depth > _DEEPEST_LIST):
        f.give()
    for container, name in ((tuple, "Tuple"), (list, "List")):
        with f.when(kind.equals(id(container))):
            items(x, name)
            f.give()
    with f.when(reader.equals(0)):
        mix(x)
        f.give()
    with f.when(kind.differs(reader[Reader.CLASS]) & kind.differs(reader[Reader.OTHER_CLASS])):
        mix(x)
        f.give()
    with f.when(f.says(id(True), reader[Reader.IS_WATCHED], x)):
        f.give()
    with f.when((shape := f.ask(reader[Reader.SHAPE], x)).equals(0)):
        f.give()
    count(items(shape, "Tuple"))
    f.python("Py_DecRef", shape)
    with f.when((size >= _FEW_ELEMENTS) & (facts[_LISTED] < _MOST_LISTED)):
        facts[facts[_LISTED] + _TENSORS] = x
        facts[_LISTED] += 1
    f.give()
