"""The native function through which every hooked function is called.

It leaves no Python frame between a program and its framework, so a call that is declined warns
and raises from the program's own line.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum
from functools import partial

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

from layoutbridge.core.memory import DATA_FIELD
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Function, Word

# Positions of words in objects, which the C interfaces of Python and NumPy fix.
_TYPE = DATA_FIELD // 8 - 1
_RANK, _SHAPE = DATA_FIELD // 8 + 1, DATA_FIELD // 8 + 2
# The top bit of the count of arguments is a flag.
_COUNT_BITS = 2**63 - 1


class Record(IntEnum):
    """The words of one hooked function. The framework's own work is ``ORIGINAL(SELF, ...)``."""

    CALLABLE = 0
    HOOK = 1
    ORIGINAL = 2
    SELF = 3
    # A call whose NumPy arrays have fewer elements than this in all never reaches the hook.
    LEAST = 4


def python_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


def build(records: int) -> int:
    """The address of a ``vectorcallfunc`` for the callables whose records lie at ``records``."""
    module = ir.Module()
    _emit(Function(module, "gate", 4), records)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), target)
    engine.finalize_object()
    address: int = engine.get_function_address("gate")
    # A thread may be inside the gate at any time until the process ends.
    engine.detach()
    return address


def _emit(f: Function, records: int) -> None:
    called, *call = f.arguments
    vectorcall, call_with, release = (
        Word(f.builder, WORD(python_function(name)))
        for name in ("PyObject_Vectorcall", "PyObject_CallFunctionObjArgs", "Py_DecRef")
    )
    record = f.variable(records)
    with f.forever() as leave:
        leave(record[Record.CALLABLE].equals(called))
        record.set(record.at(len(Record)))

    def original() -> Word:
        return record[Record.ORIGINAL](record[Record.SELF], *call)

    with f.when(_elements(f, call[0], call[1] & _COUNT_BITS) < record[Record.LEAST]):
        f.give(original())
    answer = vectorcall(record[Record.HOOK], *call)
    with f.when(answer.equals(0)):
        f.give(0)
    with f.when(answer.equals(id(None))):
        release(answer)
        f.give(original())
    with f.when(answer[_TYPE].differs(id(partial))):
        f.give(answer)
    result = f.variable(original())
    with f.when(result.differs(0)):
        told = call_with(answer, result, 0)
        release(told)
        with f.when(told.equals(0)):
            release(result)
            result.set(0)
    release(answer)
    f.give(result)


def _elements(f: Function, arguments: Word, count: Word) -> Word:
    total = f.variable(0)
    with f.range(0, count) as position:
        x = arguments[position]
        with f.when(x[_TYPE].equals(id(np.ndarray))):
            size = f.variable(1)
            with f.range(0, x[_RANK] & 0xFFFF_FFFF) as axis:
                size.set(size * x[_SHAPE][axis])
            total.set(total + size)
    return total
