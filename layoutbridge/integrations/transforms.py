"""The derivatives and the batched form of an expression, for any framework.

The rules for derivatives take an expression in its ``differentiable`` form.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.integrations.expression import Expression


def differentiable(expression: Expression, tensors: Sequence[Any]) -> Expression:
    """The same, with the scales among its operands and with one extent for each label."""
    if expression.progress is not None:
        expression = expression._replace(progress=None)
    return expression.scales_as_operands(tensors).separated(tensors)


def linear_part(expression: Expression) -> Expression:
    """The contraction alone, which is linear in each operand."""
    site = expression.site and expression.site._replace(gradient=True)
    # The caller does not choose the layout of a gradient, so cannot be held to copy=False.
    return expression.without("activation", "casting", "copy", "order")._replace(
        beta=0, extras=(), derived=True, copied=(), inherits_dtype=False, site=site, progress=None
    )


@lru_cache(maxsize=1024)
def adjoint(expression: Expression, slot: int, order: str, types: tuple[DType, ...]) -> Expression:
    """The product of a cotangent and the other operands that gives one operand's cotangent.

    Its axes are those of ``order`` along which that cotangent varies. ``types`` are the
    operands'. It is complex if any tensor is, and conjugates nothing.
    """
    others = (expression.output, *expression.inputs[:slot], *expression.inputs[slot + 1 :])
    output = "".join(label for label in dict.fromkeys(order) if label in "".join(others))
    common = dtypes.promote(expression.dtype, *types)
    dtype = types[slot] if dtypes.fits_kind(common, types[slot]) else common
    # No result is float8.
    dtype = dtype.accumulator if dtype.itemsize == 1 else dtype
    linear = linear_part(expression).without("optimize")
    return linear._replace(inputs=others, output=output, dtype=dtype)


def spread(
    values: Any,
    held: str,
    labels: str,
    shape: Sequence[Any],
    xp: Any,
    arange: Callable[[Any], Any],
) -> Any:
    """Give what ``adjoint`` computed, with axes ``held``, the axes of its operand.

    It is constant along an axis that only this operand sums, and zero off a diagonal.
    """
    if held == labels:
        return values
    firsts = [labels.index(label) for label in held]
    values = xp.moveaxis(values, tuple(range(len(held))), tuple(map(sorted(firsts).index, firsts)))
    if len(held) == len(labels):
        return values
    axes = range(len(labels))
    values = values[tuple(slice(None) if axis in firsts else None for axis in axes)]

    def positions(axis: int) -> Any:
        return arange(shape[axis])[(..., *(None for _ in labels[axis + 1 :]))]

    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:
            values = xp.where(positions(first) == positions(axis), values, 0)
    return xp.broadcast_to(values, shape)


def batch(
    expression: Expression, tensors: Sequence[Any], mapped: Sequence[int | None], xp: Any
) -> tuple[Expression, list[Any]]:
    """One product for a whole ``vmap``, with the mapped axis first in its result."""
    tensors, mapped, split = list(tensors), list(mapped), len(expression.inputs)
    new, rank = next(expression.unused_labels()), len(expression.output) + 1
    for slot, at in enumerate(mapped[split:], split):
        if at is None:
            continue
        extra = xp.moveaxis(tensors[slot], at, 0)
        tensors[slot] = extra[(slice(None), *(None,) * (rank - extra.ndim))]
        if all(at is None for at in mapped[:split]):
            tensors[0] = xp.broadcast_to(tensors[0], (extra.shape[0], *tensors[0].shape))
            mapped[0] = 0
    inputs = (
        labels if at is None else labels[:at] + new + labels[at:]
        for labels, at in zip(expression.inputs, mapped, strict=False)
    )
    whole = expression.without("order")._replace(
        inputs=tuple(inputs), output=new + expression.output
    )
    # A scale of a vector may vary along either axis of the matrix that the vector has become.
    return whole.scales_as_operands(tensors) if rank == 2 else whole, tensors
