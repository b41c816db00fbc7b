"""The native function that XLA calls, written to version 0.3 of its foreign function interface."""

from __future__ import annotations

from enum import IntEnum
from mmap import PAGESIZE
from typing import Any

from llvmlite import ir

from layoutbridge.core.pages import ADVICE
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Function, Word
from layoutbridge.integrations.jax.handler import BUCKETS, Script

_UNKNOWN = b"This program names a layoutbridge plan of another process. Compile it again here.\0"
# The major and the minor version share a word, as does any enumeration with its padding.
_VERSION, _LOW_HALF = 3 << 32, 2**32 - 1
_METADATA_KIND, _NOT_FOUND = 1, 5


class _Xla(IntEnum):
    """Words in the structures of ``xla/ffi/api/c_api.h``."""

    FRAME_EXTENSION = 1
    FRAME_API = 2
    FRAME_OPERAND_COUNT = 7
    FRAME_OPERANDS = 9
    FRAME_RESULTS = 14
    FRAME_ATTRIBUTES = 20
    EXTENSION_KIND = 1
    EXTENSION_METADATA = 3
    METADATA_VERSION = 1
    API_CREATE_ERROR = 6
    BUFFER_DATA = 3
    SCALAR_VALUE = 1


def emit(module: Any) -> None:
    _global(module, "table", ir.ArrayType(WORD, BUCKETS)(None))
    _global(module, "unknown", ir.ArrayType(ir.IntType(8), len(_UNKNOWN))(bytearray(_UNKNOWN)))
    f = Function(module, "buckets", 0)
    f.give(f.address_of("table"))
    f = Function(module, "handle", 1)
    (frame,) = f.arguments
    _tell_version(f, frame[_Xla.FRAME_EXTENSION])
    _run(f, frame, _script_for(f, frame))
    f.give()


def _global(module: Any, name: str, value: Any) -> None:
    ir.GlobalVariable(module, value.type, name).initializer = value


def _write(record: Word, *words: Word | int) -> None:
    for index, word in enumerate(words):
        record[index] = word


def _tell_version(f: Function, extension: Word) -> None:
    with f.when(extension.differs(0)):
        asks = (extension[_Xla.EXTENSION_KIND] & _LOW_HALF).equals(_METADATA_KIND)
        with f.when(asks):
            # The version's size, its extension and its number. No traits and no state follow.
            _write(extension[_Xla.EXTENSION_METADATA].at(_Xla.METADATA_VERSION), 24, 0, _VERSION, 0)
            f.give()


def _script_for(f: Function, frame: Word) -> Word:
    key = frame[_Xla.FRAME_ATTRIBUTES][0][_Xla.SCALAR_VALUE][0]
    script = f.variable(f.address_of("table").watch(key % BUCKETS))
    with f.forever() as leave:
        with f.when(script.equals(0)):
            error = Word(f.builder, f.builder.ptrtoint(f.room(ir.ArrayType(WORD, 4)), WORD))
            _write(error, 32, 0, f.address_of("unknown"), _NOT_FOUND)
            f.give(frame[_Xla.FRAME_API][_Xla.API_CREATE_ERROR](error))
        leave(script[Script.KEY].equals(key))
        script.set(script[Script.NEXT])
    return script


def _run(f: Function, frame: Word, script: Word) -> None:
    count, results = frame[_Xla.FRAME_OPERAND_COUNT], frame[_Xla.FRAME_RESULTS]
    room = results[1][_Xla.BUFFER_DATA]
    room[0] = 0
    with f.range(0, count) as i:
        room[i + 1] = frame[_Xla.FRAME_OPERANDS][i][_Xla.BUFFER_DATA]
    _write(room.at(count + 1), results[0][_Xla.BUFFER_DATA], room)
    with f.when(script[Script.ADVISED].differs(0)):
        page = (room[count + 1] + (PAGESIZE - 1)) & -PAGESIZE
        script[Script.MADVISE](page, script[Script.ADVISED], ADVICE)
    word = f.variable(count + 3)
    with f.range(script[Script.ROWS], script[Script.ROWS_END], 24) as row:
        room[word] = row[0] + room[row[1]] - room[row[2]]
        word.set(word + 1)
    with f.range(script[Script.JOBS], script[Script.JOBS_END], 8) as job:
        script[Script.SHARE](script[Script.POOL], room + job[0])
