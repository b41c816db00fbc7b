"""Products of two host tensors that each fill a block of memory, in any order of axes.

Which of their axes fold, and which factor needs a copy, follows from that order alone. So a new
shape costs a few multiplications and a few tuples to remember.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import accumulate, count
from math import prod
from operator import itemgetter, mul
from typing import Any, NamedTuple, cast

import numpy as np

from layoutbridge.calls import cache
from layoutbridge.calls.by_rule.host import multiplier
from layoutbridge.calls.by_rule.prepare import call_of
from layoutbridge.calls.by_rule.prepared import Call
from layoutbridge.calls.log import debugging
from layoutbridge.calls.running import quiet
from layoutbridge.core.layout import compact_strides
from layoutbridge.engines.models import host_model
from layoutbridge.engines.rules import HostRule, is_bare, is_shared, keeps_symmetry
from layoutbridge.engines.short_loops import compacted, copy_into
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.recipes import Modes, Pair, Picker, Recipe, copy_free, picker, recipe_of
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.problem import Form

# A tensor's axes from the slowest to the fastest, or only their number if it is row-major.
Order = Modes | int
_Key = tuple[Form, Order | None, Order | None, Any]
# Shapes take under 1 KiB each, and are so cheap to meet again that all are dropped at once.
_MOST_PATTERNS, _MOST_SHAPES = 512, 8192
_shapes_met = count(1)


@lru_cache(maxsize=256)
def order_of(shape: Shape, strides: Shape, unit: int) -> Order | None:
    """``None`` if the tensor has gaps or repeats. ``unit`` is the stride of adjacent elements."""
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    for axis in reversed(order):
        if strides[axis] != unit and shape[axis] != 1:
            return None
        unit *= shape[axis]
    return tuple(order)


class _Way(NamedTuple):
    """A recipe without its numbers. Pickers take those from both shapes and ``(1, m, n, k)``."""

    sample: Recipe
    batch: Picker
    rows: Picker
    columns: Picker
    terms: Picker
    stacks: tuple[Picker, Picker, Picker]
    result: Picker
    moves: tuple[Any, ...]


# The moves, the shapes of three stacks, the function that multiplies them, and the result's shape,
# strides and bytes. Last comes whether torch's own ``matmul`` of the operands would do the same.
Sized = tuple[Any, Shape, Shape, Shape, Any, Shape, Any, int, bool]


class Pattern(dict[Shape, Sized | None]):
    """From the extents of both operands to the product that a rule gives them, if one does."""

    def __init__(self, pair: Pair, orders: list[Modes], call: Call) -> None:
        self._pair, self._orders, self._rules = pair, orders, call.settings.rules
        self._choose = cast(HostRule, call.rule).choose
        self.native, self.size = call.maker.native, call.maker.itemsize
        self._maker = call.maker
        self._ways: dict[Any, Any] = {}
        (left, right), ranks = pair[:2], [len(order) for order in orders]
        axes, self._are_stacks = _axes(pair, ranks), _are_stacks(pair, orders)
        self._shared = [
            itemgetter(-1, *side.shared(x)) for side, x in zip((left, right), axes, strict=True)
        ]

    def __missing__(self, extents: Shape) -> Sized | None:
        if not next(_shapes_met) % _MOST_SHAPES:
            for table in cache.LESSER:
                table.clear()
        sized = self[extents] = self._sized(extents)
        return sized

    def _sized(self, extents: Shape) -> Sized | None:
        # An axis of extent 1 parts no others, so it changes which of them fold.
        units = tuple([n == 1 for n in extents]) if 1 in extents else None
        if (ways := self._ways.get(units)) is None:
            ways = self._ways[units] = self._ways_for(extents)
        numbers, (of_left, of_right) = (*extents, 1), self._shared
        # The log of new plans is written where plans are made.
        if not ways or of_left(numbers) != of_right(numbers) or debugging():
            return None
        way, looped = ways
        sample, batch, rows, columns, terms, stacks, result, moves = way
        number, k = prod(batch(numbers)), prod(terms(numbers))
        m, n = prod(rows(numbers)), prod(columns(numbers))
        loops = prod(looped.batch(numbers)) if looped else 0
        chosen = self._choose(sample, number, m, n, k, looped and looped.sample, loops)
        if chosen is None or not number * m * n * k:
            return None
        if looped and chosen is not sample:
            sample, _, rows, columns, _, stacks, result, moves = looped
            number, m, n = loops, prod(rows(numbers)), prod(columns(numbers))
        bare = suits = moves[-1]
        if number > 1 and self._rules == "torch":
            suits = is_shared(sample.pair, (number, m, n, k), self.size, host_model)
        multiply, on_torch = multiplier(self._maker, number, m, n, k, suits, False, sample.left[0])
        if on_torch and (number > 1 or sample.pair.interleaves):
            # torch needs the batch folded, and each stack broadcast to it, as its own call does.
            bare = self._are_stacks and n > 1 and k > 1
            if not bare:
                return None
        numbers += (m, n, k)
        shape, strides = result(numbers), None
        if self._rules == "torch":
            strides = tuple(accumulate(shape[:0:-1], mul, initial=1))[::-1] if shape else ()
        return (
            moves, stacks[0](numbers), stacks[1](numbers), stacks[2](numbers), multiply, shape,
            strides, number * m * n * self.size, bare,
        )  # fmt: skip

    def keeps_symmetry(self, sized: Sized) -> bool:
        """Whether ``multiply_into`` may take operands that start at one address."""
        (_, _, x_copied, _, y_copied, *_), (*x_batch, m, k), (*y_batch, _, n) = sized[:3]
        in_place = self.native.kind == "f" and not (x_copied or y_copied) and x_batch == y_batch
        return keeps_symmetry(m, n, k, self._maker.dtype, in_place, self._rules)

    def _ways_for(self, extents: Shape) -> tuple[_Way, _Way | None] | tuple[()]:
        """Worked out on the least operands that have the same axes of extent 1."""
        least, rank = tuple(1 if n == 1 else 2 for n in extents), len(self._orders[0])
        a, b = map(_dense, (least[:rank], least[rank:]), self._orders)
        if (whole := recipe_of(self._pair, a, b)) is None:
            return ()
        looped = copy_free(whole.pair.looped, a, b)
        return _way(whole, least, rank), looped and _way(looped, least, rank)


def _are_stacks(pair: Pair, orders: list[Modes]) -> bool:
    """Whether this is ``a @ b`` on two stacks that are row-major, but for the matrices of ``b``."""
    rows = tuple(range(len(orders[0])))
    if len(rows) < 3 or pair.swapped or pair.turn:
        return False
    plain = rows[-3::-1], rows[-2:-1], rows[-1:]
    in_order = orders[0] == rows and orders[1] in (rows, (*rows[:-2], rows[-1], rows[-2]))
    return in_order and pair.left[:3] == pair.right[:3] == plain


def _dense(shape: Shape, order: Modes) -> tuple[Shape, Shape]:
    steps = dict(zip(order, compact_strides([shape[axis] for axis in order]), strict=True))
    return shape, tuple(steps[axis] for axis in range(len(shape)))


def _axes(pair: Pair, ranks: list[int]) -> tuple[Modes, Modes]:
    """Where the extents of the left and of the right factor stand among those of both."""
    a, b = tuple(range(ranks[0])), tuple(range(ranks[0], sum(ranks)))
    return (b, a) if pair.swapped else (a, b)


def _way(recipe: Recipe, least: Shape, rank: int) -> _Way:
    pair = recipe.pair
    (left, right), (x, y) = pair[:2], _axes(pair, [rank, len(least) - rank])
    one, m, n, k = range(len(least), len(least) + 4)
    stacked = [
        (one if i is None else x[i], one if j is None else y[j])
        for i, j in zip(left.batch[::-1], right.batch[::-1], strict=True)
    ]
    stacked = [each for each in stacked if least[min(each)] != 1]
    batch = [min(each) for each in stacked]
    groups = (
        batch,
        [x[axis] for axis in left.rows],
        [y[axis] for axis in right.columns],
        [x[axis] for axis in left.columns],
    )
    stacks = (
        itemgetter(*[i for i, _ in stacked], m, k),
        itemgetter(*[j for _, j in stacked], k, n),
        itemgetter(*batch, m, n),
    )
    written = pair.shape(x + y)
    result = written if pair.turn is None else tuple(written[axis] for axis in pair.turn)
    x_order, y_order = (
        None if side.order == tuple(sorted(side.order)) else side.order for side in (left, right)
    )
    # Transposed so, the result has the axes in which the product comes.
    back = pair.turn and tuple(map(pair.turn.index, range(len(pair.turn))))
    moves = (
        pair.swapped, x_order, recipe.copies_left, y_order, recipe.copies_right, back,
        pair.interleaves, is_bare(recipe),
    )  # fmt: skip
    of_batch, rows, columns, terms = (itemgetter(one, one, *group) for group in groups)
    return _Way(recipe, of_batch, rows, columns, terms, stacks, picker(result), moves)


class Patterns(dict[_Key, Pattern | None]):
    """One framework's, by the form, the order of each operand, and their type."""

    def __init__(self, adapter: Adapter, empty: Any) -> None:
        """``empty`` makes a host tensor of one of the framework's types."""
        self._adapter, self._empty = adapter, empty
        cache.LESSER.append(self)

    def __missing__(self, key: _Key) -> Pattern | None:
        if len(self) >= _MOST_PATTERNS:
            self.clear()
        (form, a, b, dtype), adapter = key, self._adapter
        if a is None or b is None:
            self[key] = None
            return None
        orders = [tuple(range(x)) if isinstance(x, int) else x for x in (a, b)]
        kind = adapter.describe(adapter.probe(self._empty(dtype))[0])[2:8]
        call = call_of(form, None, 2, (adapter, adapter), tuple(map(len, orders)), kind, kind)
        pattern = self[key] = Pattern(call.pair, orders, call) if call and call.pair else None
        return pattern


def multiply_into(sized: Sized, a: Any, b: Any, out: Any) -> None:
    """All three are NumPy's arrays, and ``out`` is compact."""
    moves, x_stack, y_stack, z_stack = sized[:4]
    swapped, x_order, x_copied, y_order, y_copied, back, interleaves, _ = moves
    if swapped:
        a, b = b, a
    if x_order:
        a = a.transpose(x_order)
    if y_order:
        b = b.transpose(y_order)
    x = (compacted(a) if x_copied else a).reshape(x_stack)
    y = (compacted(b) if y_copied else b).reshape(y_stack)
    if interleaves:
        quiet().run(sized[4], x, y, out.transpose(back).reshape(z_stack))
    elif back:
        z, target = np.empty(z_stack, x.dtype), out.transpose(back)
        quiet().run(sized[4], x, y, z)
        copy_into(target, z.reshape(target.shape))
    else:
        quiet().run(sized[4], x, y, out.reshape(z_stack))
