"""Tell DTensor which shardings a product accepts. Its own propagation does the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from layoutbridge.errors import ExchangeError
from layoutbridge.integrations.torch.operator import CONTRACT, decode


def require_dtensors(named: Mapping[str, Any]) -> None:
    for name, x in named.items():
        if not isinstance(x, DTensor):
            raise ExchangeError(
                f"Cannot use {name}: it is a plain tensor among DTensors, so it could be a whole "
                "tensor or one shard. Wrap it with DTensor.from_local or distribute_tensor."
            )


def _shardings(tensors: Any, operands: int, text: str) -> list[tuple[list[Any], list[Any]]]:
    """The placements of the result and of the tensors that work along one axis of a mesh."""
    expression = decode(text)
    # The sum of bools is a logical or, and an epilogue applies to whole sums.
    may_sum = expression.dtype.kind != "b" and not expression.activation
    may_sum &= expression.linear_slots == len(tensors)
    # An extra that broadcasts along an axis is needed whole by every rank, as an operand is.
    whole = expression._replace(inputs=expression.terms(tensors))
    terms = whole.separated(tensors).inputs
    choices = [(Replicate(), [Replicate()] * len(terms))]
    for label in expression.extents(tensors):
        if any(labels.count(label) > 1 for labels in terms):
            continue
        split = [Shard(x.index(label)) if label in x else Replicate() for x in terms]
        if label in expression.output:
            choices.append((Shard(expression.output.index(label)), split))
        elif may_sum:
            choices.append((Partial(), split))
    for slot in range(operands * may_sum):
        choices.append(
            (Partial(), [Partial() if i == slot else Replicate() for i in range(len(terms))])
        )
    return [([result], inputs) for result, inputs in choices]


register_sharding(CONTRACT)(_shardings)
