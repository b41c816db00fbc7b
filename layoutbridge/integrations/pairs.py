"""An expression of many operands as products of two, whose results a framework can hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from layoutbridge.calls.options import is_extreme
from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import FLOAT64, DType
from layoutbridge.core.layout import CPU
from layoutbridge.engines.limits import fits
from layoutbridge.engines.models import model_of
from layoutbridge.integrations.expression import Expression
from layoutbridge.planning.order import bits_of, contraction_order

# An intermediate is costly to keep from this size, and cheap to make with so many terms an element.
_CACHED_BYTES, _CHEAP_SUM = 1 << 20, 128


class Stage(NamedTuple):
    """``slots`` number the whole expression's tensors, and after them each stage's result.

    ``nbytes`` is the size of the result, if that is an intermediate, and ``products`` counts
    the multiplications.
    """

    expression: Expression
    slots: tuple[int, ...]
    nbytes: int
    products: int


def pairs_of(
    expression: Expression, extents: Mapping[str, int]
) -> Iterator[tuple[tuple[int, int], tuple[str, str], str]]:
    """The numbers of each pair in our order, their labels, and those of their result."""
    inputs, output = expression.inputs, expression.output
    modes = {label: mode for mode, label in enumerate(extents)}
    *bits, result = (bits_of(map(modes.__getitem__, labels)) for labels in (*inputs, output))
    path, waiting = expression.option("optimize"), dict(enumerate(inputs))
    order = contraction_order(tuple(bits), result, tuple(extents.values()), path)
    for number, pair in enumerate(order, len(inputs)):
        i, j = sorted(pair)
        a, b = waiting.pop(i), waiting.pop(j)
        needed = output + "".join(waiting.values())
        kept = [label for label in dict.fromkeys(a + b) if label in needed]
        # With the batch first, the result is a stack of matrices that BLAS can write.
        kept.sort(key=lambda label: label not in a or label not in b)
        waiting[number] = "".join(kept) if waiting else output
        yield (i, j), (a, b), waiting[number]


def can_be_split(expression: Expression) -> bool:
    """Not if the options speak of the operands alone, or of the call as one piece of work."""
    return (
        len(expression.inputs) > 2
        and expression.alpha != 0
        and expression.option("casting") != "unsafe"
        and expression.option("copy") is not False
        and expression.progress is None
    )


@lru_cache(maxsize=256)
def stages_of(
    expression: Expression, shapes: tuple[tuple[int, ...], ...], wide: DType
) -> tuple[Stage, ...]:
    """Intermediates have the type ``wide``. The last stage applies all but the product."""
    extents: dict[str, int] = {}
    for labels, shape in zip(expression.inputs, shapes, strict=False):
        extents |= {x: n for x, n in zip(labels, shape, strict=True) if n != 1 or x not in extents}
    count, extras = len(expression.inputs), len(expression.extras)
    whole = expression.without("optimize", "casting")._replace(copied=(), inherits_dtype=False)
    bare = whole.without("activation", "order")._replace(
        dtype=wide, alpha=1, beta=0, extras=(), zero_operand=False
    )

    def volume(labels: str) -> int:
        return prod([extents[label] for label in set(labels)])

    stages: list[Stage] = []
    for pair, inputs, output in pairs_of(expression, extents):
        slots = tuple(number if number < count else number + extras for number in pair)
        if len(stages) < count - 2:
            part, nbytes = bare._replace(output=output), wide.itemsize * volume(output)
        else:
            part, nbytes, slots = whole, 0, (*slots, *range(count, count + extras))
        copied = tuple((slots.index(i), why) for i, why in expression.copied if i in slots)
        part = part._replace(inputs=inputs, copied=copied)
        stages.append(Stage(part, slots, nbytes, volume("".join(inputs))))
    return tuple(stages)


def stages_to_keep(
    expression: Expression, shapes: Sequence[tuple[int, ...]], wide: DType, device: str
) -> tuple[Stage, ...] | None:
    """Stages for a derivative, which keeps every intermediate, if that is allowed and pays."""
    if not can_be_split(expression):
        return None
    stages = stages_of(expression, tuple(shapes), wide)
    nbytes = sum([stage.nbytes for stage in stages])
    if len(stages) == 2 and nbytes >= max(_CACHED_BYTES, wide.itemsize * max(map(prod, shapes))):
        # Fused with each gradient, such an intermediate is made again faster than it is read.
        fuses = device == CPU and not model_of(CPU).backends["kernel"]
        is_cheap = max(x.products for x in stages) * wide.itemsize <= _CHEAP_SUM * nbytes
        if fuses and is_cheap and expression.option("backend") != "blas":
            return None
    return stages if fits(nbytes, expression.option("memory_limit"), device) else None


def intermediate_type(expression: Expression, types: Sequence[DType]) -> DType:
    """The type in which a plan would keep partial sums, so that the result is rounded once."""
    if expression.dtype.is_exact:
        return expression.dtype
    extreme = is_extreme(expression.alpha) or is_extreme(expression.beta)
    return dtypes.promote(expression.dtype, *types, *[FLOAT64] * extreme).accumulator


def in_stages(
    stages: Sequence[Stage],
    tensors: Sequence[Any],
    compute: Callable[[Expression, list[Any]], Any],
) -> Any:
    waiting = dict(enumerate(tensors))
    for number, (expression, slots, *_) in enumerate(stages, len(tensors)):
        waiting[number] = compute(expression, [waiting.pop(slot) for slot in slots])
    return waiting.popitem()[1]
