"""A tiled GEMM whose programs look up where their matrices lie, and how large they are."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import (
    digits,
    divide,
    offsets,
    program,
)
from layoutbridge.engines.gpu.triton.groups.steps import FAN_OUT
from layoutbridge.engines.gpu.triton.results import OUT, A, B, finish
from layoutbridge.engines.gpu.triton.tiled.kernel import tile_product
from layoutbridge.planning.groups import Pair

_FAN = tl.constexpr(FAN_OUT)
_FIELDS = tl.constexpr(Pair.MIRROR.value)


@triton.jit
def _owner(firsts: tl.tensor, count: tl.tensor, reach: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The last of ``count`` rising numbers that is at most ``tile``, in a few rounds of loads."""
    found = tl.zeros((), tl.int32)
    while reach > 0:
        places = found + (tl.arange(0, _FAN) + 1).to(tl.int64) * reach
        inside = places < count
        passed = inside & (tl.load(firsts + places, inside, 0) <= tile)
        found += tl.sum(passed.to(tl.int32), 0) * reach
        reach //= _FAN
    return found


@triton.jit
def _multiply(
    result: tl.tuple,
    starts: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    terms: tl.tuple,
    spoiled: tl.tensor,
    HOW: tl.tuple,
) -> None:
    """Write one tile, or NaN if it is ``spoiled``.

    ``starts`` are offsets into a, b and out. ``rows`` and ``columns`` are offsets into their
    operand and into out, and a mask. ``terms`` are their number and both operands' strides.
    """
    tensors, factors = result[0], result[1]
    LOOP: tl.constexpr = HOW[2]
    a, b = tensors[A] + starts[A], tensors[B] + starts[B]
    real, imaginary = tile_product(
        (a, rows[0], rows[2]), (b, columns[0], columns[2]),
        (terms[0], (), (terms[1],), (terms[2],)), (0, terms[0]), LOOP,
    )  # fmt: skip
    if real.dtype.is_floating():
        real = tl.where(spoiled, float("nan"), real)
        imaginary = tl.where(spoiled, float("nan"), imaginary)
    finish(
        tensors, factors, HOW[0], HOW[1], 0, (starts[OUT],), (rows[1][:, None],), rows[2][:, None],
        (columns[1][None, :],), columns[2][None, :], real, imaginary, LOOP[5][OUT], LOOP[1][OUT],
    )  # fmt: skip


@triton.jit
def _lines(index: tl.tensor, present: tl.tensor, axis: tl.tuple, OPERAND: tl.constexpr) -> tl.tuple:
    return offsets(index, axis, OPERAND), offsets(index, axis, OUT), present


@triton.jit
def by_rows(
    tables: tl.tuple,
    result: tl.tuple,
    axes: tl.tuple,
    grid: tl.tuple,
    reach: tl.tensor,
    HOW: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """There are programs for the most tiles that any sizes could need. The spare ones return."""
    batch, m, n, k = axes[0], axes[1], axes[2], axes[3]
    tile, column = divide(program(WIDE), grid[0])
    group = _owner(tables[1], batch[0] + 1, reach, tile)
    top = tl.load(tables[0] + group) + (tile - tl.load(tables[1] + group)) * ROWS
    end = tl.load(tables[0] + group + 1)
    if top >= end:
        return
    rows, columns = top + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)
    in_rows = rows < end
    if len(tables) > 3:
        rows = tl.load(tables[3] + rows, in_rows, 0)
    _multiply(
        result, (0, offsets(group.to(top.dtype), batch, B), 0),
        _lines(rows, in_rows, m, A), _lines(columns, columns < n[0], n, B),
        (tl.where(group < batch[0], k[0], 0).to(top.dtype), k[2 + A][0], k[2 + B][0]),
        group >= tl.load(tables[2]), HOW,
    )  # fmt: skip


@triton.jit
def by_terms(
    tables: tl.tuple,
    result: tl.tuple,
    axes: tl.tuple,
    grid: tl.tuple,
    reach: tl.tensor,
    HOW: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    batch, m, n, k = axes[0], axes[1], axes[2], axes[3]
    column, row, group = digits(program(WIDE), grid)
    start = tl.load(tables[0] + group)
    rows, columns = row * ROWS + tl.arange(0, ROWS), column * COLUMNS + tl.arange(0, COLUMNS)
    _multiply(
        result, (offsets(start, k, A), offsets(start, k, B), offsets(group, batch, OUT)),
        _lines(rows, rows < m[0], m, A), _lines(columns, columns < n[0], n, B),
        (tl.load(tables[0] + group + 1) - start, k[2 + A][0], k[2 + B][0]),
        group >= tl.load(tables[2]), HOW,
    )  # fmt: skip


@triton.jit
def listed(
    table: tl.tensor,
    result: tl.tuple,
    count: tl.tensor,
    reach: tl.tensor,
    HOW: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The tensors of ``result`` start at address 0. The table's last row has each first tile."""
    firsts = table + _FIELDS * count
    pair = _owner(firsts, count, reach, tl.program_id(0))
    fields = ()
    for field in tl.static_range(_FIELDS):
        fields += (tl.load(table + field * count + pair),)  # type: ignore[assignment]
    a, b, out, m, n, k, a_m, a_k, b_k, b_n, out_m, out_n = fields  # type: ignore[misc]
    tile = (tl.program_id(0) - tl.load(firsts + pair)).to(tl.int32)
    across = tl.cdiv(n, COLUMNS).to(tl.int32)
    rows = (tile // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tile % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    _multiply(
        result, (a, b, out), (rows * a_m, rows * out_m, rows < m),
        (columns * b_n, columns * out_n, columns < n), (k, a_k, b_k), False, HOW,
    )  # fmt: skip
