"""Memory stays flat while every call has a new shape, and plans outlive their eviction."""

from __future__ import annotations

import gc
from math import ceil

import numpy as np
import psutil
import torch

import layoutbridge as lb
from stress.case import refused
from stress.settings import Settings

_MIB = 1 << 20
# Allocators and cuBLAS, which loads kernels as it first needs them, grow in steps.
_ALLOWED = {"host": 16 * _MIB, "device": 64 * _MIB}

# So many distinct shapes fill the cache of prepared calls.
_FILLING = 10_000


def _in_use(device: str) -> dict[str, int]:
    gc.collect()
    used = {"host": psutil.Process().memory_info().rss}
    if device == "cuda":
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        used["device"] = total - free
    return used


def main(settings: Settings) -> None:
    count = max(settings.shapes, 2 * _FILLING)
    side, settled = ceil(count ** (1 / 3)), max(count // 4, 3 * _FILLING // 2)
    rng = np.random.default_rng(settings.seed)
    x, y = rng.integers(-3, 4, (2, side, side)).astype(np.float32)
    a, b = (torch.from_numpy(values).to(settings.device) for values in (x, y))
    out = torch.zeros_like(a)
    plan = lb.plan(a, b, alpha=2)
    bound = plan.bind(a, b, out=out)
    plan(a, b)
    for done, number in enumerate(rng.permutation(side**3)[:count], 1):
        m, k, n = (int(i) + 1 for i in np.unravel_index(number, (side,) * 3))
        if done % 4:
            result = lb.matmul(a[:m, :k], b[:k, :n])
        else:
            result = lb.einsum("ik,jk->ij", a[:m, :k], b.T[:n, :k])
        if done % 50 == 0:
            assert np.array_equal(result.cpu(), x[:m, :k] @ y[:k, :n]), f"{m, k, n} is wrong"
            with refused(lb.OverlapError):
                lb.matmul(a[:m, :k], b[:k, :n], out=a[:m, :n])
        if done == settled:
            before = _in_use(settings.device)
        if done >= settled and (done in (settled, count) or done % 20_000 == 0):
            now = _in_use(settings.device)
            report = ", ".join(f"{name} {size / _MIB:,.1f} MiB" for name, size in now.items())
            print(f"flat_memory: after {done:,} shapes, {report}", flush=True)
    for name, size in now.items():
        assert size - before[name] <= _ALLOWED[name], f"{name} memory keeps growing"
    for result in (plan(a, b), bound()):
        assert np.array_equal(result.cpu(), 2 * x @ y), "an evicted plan is wrong"
