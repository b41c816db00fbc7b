"""bfloat16 pairs on the processor's matrix units, which only torch reaches."""

from __future__ import annotations

import torch

from layoutbridge.engines.cpu.blas.torch import _even_after_fork, _has_tiny, _tensor
from layoutbridge.engines.cpu.blas.views import Array


def multiply(x: Array, y: Array, z: Array) -> bool:
    """Write the product, unless the units would take some of its numbers for zero."""
    done = []

    def work() -> None:
        if not (_has_tiny(x) or _has_tiny(y)):
            done.append(torch.mm(_tensor(x), _tensor(y), out=_tensor(z)))

    _even_after_fork(work)
    return bool(done)
