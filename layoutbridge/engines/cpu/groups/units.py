"""bfloat16 pairs on the processor's matrix units, which only torch reaches."""

from __future__ import annotations

import torch

from layoutbridge.engines.cpu.blas.torch import even_after_fork, has_tiny, tensor_of
from layoutbridge.engines.cpu.blas.views import Array


def can_take(*operands: Array) -> bool:
    """Whether torch can view them, and the units would take none of their numbers for zero."""
    if not all(x.size and min(x.strides) >= 0 for x in operands):
        return False
    found: list[bool] = []
    even_after_fork(lambda: found.append(any(map(has_tiny, operands))))
    return not found[0]


def multiply(x: Array, y: Array, z: Array) -> None:
    even_after_fork(lambda: torch.mm(tensor_of(x), tensor_of(y), out=tensor_of(z)))


def copy(target: Array, source: Array) -> None:
    even_after_fork(lambda: tensor_of(target).copy_(tensor_of(source)))
