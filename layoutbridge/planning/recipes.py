"""Contractions as plain matrix products, worked out from shapes and strides with no search.

This runs for every new shape of a small call, so it is written for speed: all that follows from
the subscripts alone is in a cached ``Pair``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import takewhile
from operator import itemgetter
from typing import Any, NamedTuple

from layoutbridge.core.layout import compact_strides
from layoutbridge.planning.order import bits_of, contraction_order
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.settings import Path

Modes = tuple[int, ...]
Picker = Callable[[Sequence[int]], Shape]
# The frameworks' own copies take no more axes.
_MAX_RANK = 24


class Side(NamedTuple):
    """One factor as a stack of matrices. Its axes of each are listed fastest first.

    ``order`` has all its axes as the stack has them, and ``pick`` takes those from a shape.
    """

    batch: tuple[int | None, ...]
    rows: Modes
    columns: Modes
    order: Modes
    pick: Picker
    shared: Picker


class Pair(NamedTuple):
    """``left @ right`` gives a compact tensor with ``modes``. With ``swapped``, left is ``b``.

    ``shape`` takes its extents from those of left followed by those of right. Unless ``turn`` is
    ``None``, the result is that tensor with its axes taken in this order.
    """

    left: Side
    right: Side
    swapped: bool
    modes: Modes
    shape: Picker
    turn: Modes | None
    # Whether this is ``a @ b`` as the operands stand, with ``b`` a matrix and ``a`` no vector.
    is_matmul: bool
    # Whether the turn only moves batch axes among the rows, so that strides can stand for it.
    interleaves: bool
    # The same product with more axes in its batch, which may need no copy where this one does.
    looped: Pair | None = None
    # The same with no turn, if the result's last axis has extent 1, as in ``matrix @ columns``.
    squeezed: Pair | None = None


class Recipe(NamedTuple):
    """A pair with numbers. ``batch`` holds ``(extent, stride of left, stride of right)``.

    A matrix is ``(transposed, leading dimension)`` of a row-major one, in place or as copied.
    """

    pair: Pair
    batch: tuple[tuple[int, int, int], ...]
    number: int
    m: int
    n: int
    k: int
    left: tuple[bool, int]
    right: tuple[bool, int]
    copies_left: bool
    copies_right: bool
    shape: Shape

    @property
    def result_shape(self) -> Shape:
        turn, shape = self.pair.turn, self.shape
        return shape if turn is None else tuple([shape[axis] for axis in turn])


def picker(axes: Modes) -> Picker:
    if len(axes) > 1:
        return itemgetter(*axes)
    return (lambda x: (x[axes[0]],)) if axes else (lambda x: ())


def _side(modes: Modes, batch: Modes, rows: Modes, columns: Modes, shared: Modes) -> Side:
    stacked = tuple(modes.index(mode) if mode in modes else None for mode in batch[::-1])
    order = tuple(modes.index(mode) for mode in batch + rows + columns if mode in modes)
    down, across = (tuple(map(modes.index, x[::-1])) for x in (rows, columns))
    return Side(
        stacked, down, across, order, picker(order), picker(tuple(map(modes.index, shared)))
    )


def _pair(a: Modes, b: Modes, batch: Modes, m: Modes, n: Modes, result: Modes) -> Pair:
    """``m`` and ``n`` may each be of either factor."""
    k = tuple(mode for mode in a if mode not in result)
    shared = tuple(mode for mode in a if mode in b)
    if swapped := not ({*m} <= {*a} and {*n} <= {*b}):
        a, b = b, a
    modes = batch + m + n
    return Pair(
        _side(a, batch, m, k, shared), _side(b, batch, k, n, shared), swapped, modes,
        picker(tuple(map((a + b).index, modes))),
        None if modes == result else tuple(map(modes.index, result)),
        not (swapped or batch) and len(k) == len(n) == 1 and len(a) > 1
        and (a, b, result) == (m + k, k + n, modes),
        modes != result and len(m) < 2 and len(n) < 2 and result[-1:] == (m + n)[-1:],
    )  # fmt: skip


@lru_cache(maxsize=4096)
def pair_of(a: Modes, b: Modes, kept: Modes, in_order: bool) -> Pair | None:
    """``None`` if there is a diagonal or a sum within one factor."""
    if len({*a}) < len(a) or len({*b}) < len(b) or ({*a} ^ {*b}) - {*kept}:
        return None
    kept = tuple(dict.fromkeys(kept))
    if max(len(a), len(b), len(kept)) > _MAX_RANK:
        return None
    batch = tuple(mode for mode in kept if mode in a and mode in b)
    m, n = (tuple(mode for mode in kept if mode not in other) for other in (b, a))
    result = kept if in_order else batch + m + n
    if result and result[-1] in m and n:
        m, n = n, m
    whole = _pair(a, b, batch, m, n, result)
    if whole.turn and result[:-1] == batch + n[:-1] + m:
        squeezed = _pair(a, b, batch, n, m, batch + n + m)
        axes = b + a if squeezed.swapped else a + b
        shape = picker(tuple(map(axes.index, result)))
        whole = whole._replace(squeezed=squeezed._replace(shape=shape, is_matmul=False))
    # The last axes of the result can be its matrices, and all before them a batch.
    columns = tuple(takewhile(n.__contains__, result[::-1]))[::-1] if m else n[-1:]
    rows = result[: len(result) - len(columns)][-1:] if m else ()
    stack = result[: len(result) - len(rows + columns)]
    if stack + rows + columns != result or not {*rows} <= {*m} or stack == batch:
        return whole
    return whole._replace(looped=_pair(a, b, stack, rows, columns, result))


def _merged(shape: Shape, strides: Shape, axes: Modes) -> tuple[int, Any]:
    """Axes as one, whose stride is ``None`` unless each continues the one before."""
    extent, stride = 1, None
    for axis in axes:
        if (n := shape[axis]) != 1:
            if extent == 1:
                stride = strides[axis]
            elif stride is not None and strides[axis] != stride * extent:
                stride = None
            extent *= n
    return extent, stride


def _matrix(shape: Shape, strides: Shape, side: Side) -> tuple[int, int, tuple[bool, int] | None]:
    """The rows and the columns, and how BLAS reads them in place, if it can."""
    rows, down = _merged(shape, strides, side.rows)
    columns, across = _merged(shape, strides, side.columns)
    if across == 1 or columns == 1:
        if rows == 1:
            return rows, columns, (False, columns)
        if down is not None and down >= columns:
            return rows, columns, (False, down)
    elif (down == 1 or rows == 1) and across is not None and across >= rows:
        return rows, columns, (True, across)
    return rows, columns, None


def recipe_of(
    pair: Pair, a: tuple[Shape, Shape], b: tuple[Shape, Shape], one_stride: bool = False
) -> Recipe | None:
    """For factors given as shape and strides. ``None`` if they broadcast, mismatch or are empty.

    With ``one_stride``, a factor whose batch axes do not fold into one is copied too.
    """
    left, right, swapped, _, result, _, _, interleaves, _, squeezed = pair
    (x_shape, x_strides), (y_shape, y_strides) = (b, a) if swapped else (a, b)
    if squeezed and y_shape[right.columns[0]] == 1:
        return recipe_of(squeezed, a, b, one_stride)
    if left.shared(x_shape) != right.shared(y_shape):
        return None
    m, k, x = _matrix(x_shape, x_strides, left)
    _, n, y = _matrix(y_shape, y_strides, right)
    batch: list[tuple[int, int, int]] = []
    number = 1
    if left.batch:
        # The batch axes of an interleaved result stay apart.
        folds = one_stride or not interleaves
        if one_stride:
            x = x if _has_one_stride(x_shape, x_strides, left.batch) else None
            y = y if _has_one_stride(y_shape, y_strides, right.batch) else None
        for i, j in zip(left.batch, right.batch, strict=True):
            if (extent := y_shape[j] if i is None else x_shape[i]) != 1:  # type: ignore[index]
                s = 0 if i is None else x_strides[i] if x else number * m * k
                t = 0 if j is None else y_strides[j] if y else number * k * n
                if (
                    folds
                    and batch
                    and ((inner := batch[0])[0] * inner[1], inner[0] * inner[2]) == (s, t)
                ):
                    batch[0] = inner[0] * extent, inner[1], inner[2]
                else:
                    batch.insert(0, (extent, s, t))
                number *= extent
    if not number * m * n * k:
        return None
    return _new(Recipe, (
        pair, tuple(batch), number, m, n, k, x or (False, k), y or (False, n), not x, not y,
        result(x_shape + y_shape),
    ))  # fmt: skip


_new = tuple.__new__


def _has_one_stride(shape: Shape, strides: Shape, axes: Any) -> bool:
    extent, stride = _merged(shape, strides, axes)
    return extent == 1 or (stride is not None and stride >= 0)


def result_steps(recipe: Recipe) -> list[int]:
    """The strides of an interleaved result along the recipe's batch axes, and along its rows."""
    pair, shape = recipe.pair, recipe.shape
    turn, count = pair.turn or (), len(pair.left.batch)
    steps = dict(zip(turn, compact_strides(recipe.result_shape), strict=True))
    rows = steps[count] if pair.left.rows else recipe.n
    return [*[steps[axis] for axis in range(count) if shape[axis] != 1], rows]


def copy_free(pair: Pair | None, a: tuple[Shape, Shape], b: tuple[Shape, Shape]) -> Recipe | None:
    """The recipe, if it copies nothing."""
    recipe = pair and recipe_of(pair, a, b)
    return (
        None
        if not recipe or recipe.copies_left or recipe.copies_right or recipe.pair.turn
        else recipe
    )


# Takes a pair and the shape and strides of each factor. Gives None if no rule serves them.
Rule = Callable[[Pair, tuple[Shape, Shape], tuple[Shape, Shape]], Recipe | None]
# The numbers of two tensors, of which results take the next, and how to multiply them.
Link = tuple[int, int, Recipe]


def broadcasting(
    rule: Rule,
    inputs: tuple[Modes, ...],
    output: Modes,
    a: tuple[Shape, Shape],
    b: tuple[Shape, Shape],
) -> Recipe | None:
    """For two factors, one of which broadcasts along an axis of the result.

    Such an axis is left out, so only a recipe that copies nothing can serve.
    """
    if 1 not in a[0] + b[0]:
        return None
    extents = [dict(zip(modes, x[0], strict=True)) for modes, x in zip(inputs, (a, b), strict=True)]
    left = []
    for modes, (shape, strides), other in zip(inputs, (a, b), extents[::-1], strict=True):
        pick = picker(tuple(
            i for i, mode in enumerate(modes)
            if shape[i] != 1 or other.get(mode, 1) == 1 or mode not in output
        ))  # fmt: skip
        left.append((pick(modes), (pick(shape), pick(strides))))
    (x_modes, x), (y_modes, y) = left
    pair = (x_modes, y_modes) != inputs and pair_of(x_modes, y_modes, output, True)
    recipe = rule(pair, x, y) if pair else None
    return (
        None
        if recipe is None or recipe.copies_left or recipe.copies_right or recipe.pair.turn
        else recipe
    )


def chain_of(
    inputs: tuple[Modes, ...],
    output: Modes,
    layouts: Sequence[tuple[Shape, Shape]],
    rule: Rule,
    path: Path | None = None,
) -> list[Link] | None:
    """Many factors, contracted in pairs, if a rule serves each of those."""
    extents = [0] * (1 + max((mode for modes in inputs for mode in modes), default=0))
    for modes, (shape, _) in zip(inputs, layouts, strict=True):
        for mode, extent in zip(modes, shape, strict=True):
            if not extent or extents[mode] not in (0, extent):
                return None
            extents[mode] = extent
    order = contraction_order(tuple(map(bits_of, inputs)), bits_of(output), extents, path)
    if (pairs := _pairs(inputs, output, tuple(order))) is None:
        return None
    links, layouts = [], list(layouts)
    for (i, j), pair in zip(order, pairs, strict=True):
        if (recipe := rule(pair, layouts[i], layouts[j])) is None:
            return None
        links.append((i, j, recipe))
        layouts.append((recipe.shape, compact_strides(recipe.shape)))
    return links


@lru_cache(maxsize=256)
def _pairs(
    inputs: tuple[Modes, ...], output: Modes, order: tuple[tuple[int, int], ...]
) -> list[Pair] | None:
    waiting, pairs = dict(enumerate(inputs)), list[Pair]()
    for i, j in order:
        a, b = waiting.pop(i), waiting.pop(j)
        needed = {*output}.union(*waiting.values())
        kept = tuple(mode for mode in a + b if mode in needed) if waiting else output
        if (pair := pair_of(a, b, kept, not waiting)) is None:
            return None
        waiting[len(inputs) + len(pairs)] = pair.modes
        pairs.append(pair)
    return pairs
