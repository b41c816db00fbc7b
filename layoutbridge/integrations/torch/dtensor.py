"""Tell DTensor which shardings a product accepts. Its own propagation does the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from layoutbridge.errors import ExchangeError
from layoutbridge.integrations.product import ADDENDS
from layoutbridge.integrations.torch import operator as torch_operator


def require_dtensors(named: Mapping[str, Any]) -> None:
    for name, x in named.items():
        if not isinstance(x, DTensor):
            raise ExchangeError(
                f"Cannot use {name}: it is a plain tensor among DTensors, so it could be a whole "
                "tensor or one shard. Wrap it with DTensor.from_local or distribute_tensor."
            )


def _shardings(tensors: Any, operands: int, text: str) -> list[tuple[list[Any], list[Any]]]:
    """The placements of the result and of the tensors that work along one axis of a mesh."""
    product = torch_operator.decode(text)
    # The sum of bools is a logical or, and an epilogue applies to whole sums.
    may_sum = product.dtype.kind != "b" and not product.activation
    may_sum &= not set(product.extras) & set(ADDENDS)
    choices = [(Replicate(), [Replicate()] * operands)]
    for label in dict.fromkeys("".join(product.inputs)):
        if any(labels.count(label) > 1 for labels in product.inputs):
            continue
        split = [Shard(x.index(label)) if label in x else Replicate() for x in product.inputs]
        if label in product.output and not any(name in ADDENDS for name in product.extras):
            choices.append((Shard(product.output.index(label)), split))
        elif may_sum:
            choices.append((Partial(), split))
    for slot in range(operands * may_sum):
        choices.append(
            (Partial(), [Partial() if i == slot else Replicate() for i in range(operands)])
        )
    whole = [Replicate()] * len(product.extras)
    return [([result], [*inputs, *whole]) for result, inputs in choices]


register_sharding(torch_operator.CONTRACT)(_shardings)
