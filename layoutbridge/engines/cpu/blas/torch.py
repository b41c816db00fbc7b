"""The host's GEMM steps on torch's BLAS.

After a product, the threads of each BLAS spin for milliseconds and hold up any other's. So the
products of torch's tensors, which come between torch's own, use its pool and not NumPy's.
"""

from __future__ import annotations

import numpy as np
import torch

from layoutbridge.engines.cpu import threads
from layoutbridge.engines.cpu.blas.blocked import blocked_gemm
from layoutbridge.engines.cpu.blas.gemm import gemm
from layoutbridge.engines.cpu.blas.views import Array
from layoutbridge.engines.cpu.steps import BlockedGemm
from layoutbridge.engines.registry import Launch
from layoutbridge.planning.step import Gemm


def prepare(step: Gemm | BlockedGemm, index: None) -> Launch:
    return Launch(
        blocked_gemm(step, matmul) if isinstance(step, BlockedGemm) else gemm(step, matmul)
    )


def matmul(a: Array, b: Array, out: Array) -> Array:
    """``numpy.matmul`` for stacks of equal shape. With ``out=``, autocast does not apply."""
    rounds = torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")
    # One thread has no pool to mind, and OpenMP's pool hangs in a forked child.
    if (rounds and a.dtype == np.float32) or threads.is_forked() or threads.thread_limit(2) == 1:
        return np.matmul(a, b, out)
    x, y, z = torch.from_numpy(a), torch.from_numpy(b), torch.from_numpy(out)
    if out.ndim == 2:
        torch.mm(x, y, out=z)
        return out
    for index in np.ndindex(out.shape[:-3]):
        torch.bmm(x[index], y[index], out=z[index])
    return out
