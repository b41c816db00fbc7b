"""bfloat16 pairs on the processor's matrix units, which only torch reaches."""

from __future__ import annotations

import torch

from layoutbridge.engines.cpu.blas.torch import even_after_fork, has_tiny, tensor_of
from layoutbridge.engines.cpu.blas.views import Array


def multiply(x: Array, y: Array, z: Array) -> bool:
    """Write the product, unless the units would take some of its numbers for zero."""
    done = []

    def work() -> None:
        if not (has_tiny(x) or has_tiny(y)):
            done.append(torch.mm(tensor_of(x), tensor_of(y), out=tensor_of(z)))

    even_after_fork(work)
    return bool(done)
