"""A tile's sums on the matrix units (AMX), from operands that are packed as twins.

Each of their registers holds a square of 16 vectors. Four have the sums, two a's rows and two b's
columns. They take 16 steps of k at once, so the packed lines must have room for whole such runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from layoutbridge.core.dtypes import DType
from layoutbridge.engines.cpu.machine import LINE_BYTES
from layoutbridge.engines.cpu.simd.kernels.vectors import Vectors
from layoutbridge.engines.cpu.simd.kernels.words import WORD, Value, Word, raw
from layoutbridge.engines.cpu.simd.steps import UNIT_SIDE

_BYTE, _VOID = ir.IntType(8), ir.VoidType()
_REGISTERS, _FIRST_A, _FIRST_B = 8, 4, 6
# The palette, then the bytes in a row of each register, then each one's rows.
_CONFIGURATION = [1, *[0] * 15, *[LINE_BYTES, 0] * _REGISTERS, *[0] * 16]
_CONFIGURATION += [*[UNIT_SIDE] * _REGISTERS, *[0] * 8]
# The sums of a tile lie row by row, with two vectors in each.
ROW_BYTES = 2 * LINE_BYTES


def room_for_sums(v: Vectors) -> Word:
    room = v.function.room(ir.ArrayType(v.type, 4 * UNIT_SIDE))
    room.align = LINE_BYTES
    return Word(v.builder, v.builder.ptrtoint(room, WORD))


def _instruction(v: Vectors, name: str, *operands: Word | int, stride: Word | int = 0) -> None:
    """Its operands are the numbers of registers, and perhaps an address with a ``stride``."""
    values: list[Value] = [
        v.builder.inttoptr(x.value, _BYTE.as_pointer()) if isinstance(x, Word) else _BYTE(x)
        for x in operands
    ]
    v.function.intrinsic(f"llvm.x86.{name}", _VOID, *values, *[raw(stride)] * (stride != 0))


def configure(v: Vectors) -> None:
    kind = ir.ArrayType(_BYTE, len(_CONFIGURATION))
    record = ir.GlobalVariable(v.builder.module, kind, "configuration")
    record.initializer, record.global_constant = kind(_CONFIGURATION), True
    record.linkage, record.align = "private", LINE_BYTES
    _instruction(v, "ldtilecfg", Word(v.builder, v.builder.ptrtoint(record, WORD)))


def release(v: Vectors) -> None:
    """Registers that are left in use slow every switch of threads, and keep a core awake."""
    _instruction(v, "tilerelease")


def pad_row(v: Vectors, row: Word, steps: Word) -> None:
    """Fill the last run of a packed row of a with zeros. It has some spare steps."""
    last = (row + steps // UNIT_SIDE * LINE_BYTES).value
    v.store(v.load(last, v.work, (steps % UNIT_SIDE).value), last, v.work)


def pad_column(v: Vectors, column: Word, steps: Word) -> None:
    with v.function.range(steps, (steps | UNIT_SIDE - 1) + 1) as step:
        v.store(v.zero, (column + step * LINE_BYTES).value, v.work)


def multiply(
    v: Vectors,
    types: Sequence[DType],
    x: Word,
    line: Word,
    ys: list[Word],
    steps: Word,
    sums: Word,
    squares: int,
) -> None:
    """Write the ``sums`` of one or two ``squares`` of rows, which start ``line`` bytes apart.

    Bytes have their ``types``, and bfloat16 has none.
    """
    signs = "".join(["s" if dtype.kind == "i" else "u" for dtype in types])
    product = f"tdpb{signs}d" if types else "tdpbf16ps"
    places = [(i, j) for i in range(squares) for j in range(2)]
    for i, j in places:
        _instruction(v, "tilezero", 2 * i + j)
    with v.function.range(0, steps, UNIT_SIDE) as step:
        for i, j in places:
            if not j:
                rows = x + line * (i * UNIT_SIDE) + step * v.work.itemsize
                _instruction(v, "tileloadd64", _FIRST_A + i, rows, stride=line)
            if not i:
                # The next tile has the same rows, which b should not push out of the first cache.
                column = ys[j] + step * LINE_BYTES
                _instruction(v, "tileloaddt164", _FIRST_B + j, column, stride=LINE_BYTES)
            _instruction(v, product, 2 * i + j, _FIRST_A + i, _FIRST_B + j)
    for i, j in places:
        place = sums + (i * UNIT_SIDE * ROW_BYTES + j * LINE_BYTES)
        _instruction(v, "tilestored64", 2 * i + j, place, stride=ROW_BYTES)
