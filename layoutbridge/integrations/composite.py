"""An expression in a framework's own operations, which its compiler can fuse, shard and export."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.integrations.expression import Expression
from layoutbridge.integrations.pairs import pairs_of


class Operations(Protocol):
    """What a framework supplies, besides the arithmetic operators of its tensors."""

    def cast(self, x: Any, dtype: DType) -> Any: ...

    def contract(self, terms: Sequence[str], output: str, tensors: Sequence[Any]) -> Any:
        """``einsum`` of one or two tensors, as a tensor that aliases neither."""

    def zeros(self, like: Any, shape: Sequence[Any], dtype: DType) -> Any: ...

    def activate(self, activation: str, x: Any) -> Any: ...

    def estimate(self, extent: Any) -> int:
        """A likely value of an extent that may be symbolic."""


def is_one_product(expression: Expression) -> bool:
    """Whether there are two operands, and neither has an axis that it alone sums."""
    if len(expression.inputs) != 2:
        return False
    a, b = map(set, expression.inputs)
    return a ^ b <= set(expression.output)


def compose(
    expression: Expression, tensors: Sequence[Any], ops: Operations, read: DType, work: DType
) -> Any:
    """Operands are multiplied as ``read``, and all that follows is computed as ``work``."""
    operands = [ops.cast(x, read) for x in tensors[: len(expression.inputs)]]
    if expression.alpha == 0:
        total = ops.zeros(operands[0], expression.shape(tensors), work)
    else:
        total = ops.cast(_contracted(expression, operands, ops), work)
        for scale in tensors[len(operands) : expression.linear_slots]:
            total = total * ops.cast(scale, work)
        total = _times(0 if expression.zero_operand else expression.alpha, total, work)
    return finish(expression, total, tensors, ops, work)


def finish(
    expression: Expression, total: Any, tensors: Sequence[Any], ops: Operations, work: DType
) -> Any:
    """Add ``c`` and the bias to a scaled product, apply the activation, and round once."""
    for slot in range(expression.linear_slots, len(tensors)):
        if scale := expression.addend_scale(slot):
            total = total + _times(scale, ops.cast(tensors[slot], work), work)
    if expression.activation is not None:
        # An integer wraps round to its own width before its sign is looked at.
        total = ops.cast(total, expression.dtype if work.is_exact else work)
        total = ops.activate(expression.activation, total)
    return ops.cast(total, expression.dtype)


def _times(number: complex, x: Any, dtype: DType) -> Any:
    if number == 1:
        return x
    return x * (dtypes.scalar(number, dtype)[()] if dtype.is_exact else number)


def _contracted(expression: Expression, operands: Sequence[Any], ops: Operations) -> Any:
    """Pairs are taken in our order: a framework's own may want far larger intermediates."""
    inputs, output = expression.inputs, expression.output
    if len(inputs) <= 2:
        return ops.contract(inputs, output, operands)
    extents = {label: ops.estimate(n) for label, n in expression.extents(operands).items()}
    waiting = dict(enumerate(operands))
    for number, (pair, terms, kept) in enumerate(pairs_of(expression, extents), len(inputs)):
        waiting[number] = ops.contract(terms, kept, [waiting.pop(i) for i in pair])
    return waiting.popitem()[1]
