"""The cost of one small cached call, and of the import."""

import statistics
import subprocess
import sys

import numpy as np
import torch

import layoutbridge as lb
from benchmarks.timing import finish_on, seconds_per_call


def _bound(a, b, out):
    return lb.plan(a, b, out=out).bind(a, b, out=out)


def _cpu_pairs():
    a, b, out = (np.random.default_rng(0).random((8, 8), np.float32) for _ in range(3))
    x, y = torch.from_numpy(a), torch.from_numpy(b)
    return {
        "8x8 matmul, NumPy @": (lambda: lb.matmul(a, b), lambda: a @ b),
        "8x8 bound plan, NumPy @": (_bound(a, b, out), lambda: a @ b),
        "8x8 matmul, torch @": (lambda: lb.matmul(x, y), lambda: x @ y),
        "8x8 einsum, torch.einsum": (
            lambda: lb.einsum("ik,kj->ij", x, y),
            lambda: torch.einsum("ik,kj->ij", x, y),
        ),
        "8x8 einsum, numpy.einsum(optimize=True)": (
            lambda: lb.einsum("ik,kj->ij", a, b),
            lambda: np.einsum("ik,kj->ij", a, b, optimize=True),
        ),
    }


def _gpu_pairs():
    import cupy
    import jax

    a, b = (torch.randn(64, 64, device="cuda") for _ in range(2))
    u, v = cupy.from_dlpack(a), cupy.from_dlpack(b)
    p, q = jax.numpy.asarray(u.get()), jax.numpy.asarray(v.get())
    x, y, out = (torch.randn(16, 16, device="cuda") for _ in range(3))
    return {
        "64x64 matmul, torch @": (lambda: lb.matmul(a, b), lambda: a @ b),
        "64x64 matmul, CuPy @": (lambda: lb.matmul(u, v), lambda: u @ v),
        "64x64 matmul, JAX @": (lambda: lb.matmul(p, q), lambda: p @ q),
        "64x64 torch with CuPy, from_dlpack": (
            lambda: lb.matmul(a, v),
            lambda: a @ torch.from_dlpack(v),
        ),
        "64x64 einsum, torch.einsum": (
            lambda: lb.einsum("ik,kj->ij", a, b),
            lambda: torch.einsum("ik,kj->ij", a, b),
        ),
        "16x16 bound plan, torch.mm(out=)": (_bound(x, y, out), lambda: torch.mm(x, y, out=out)),
    }


def import_milliseconds():
    code = "import numpy; from time import perf_counter as now\n"
    code += "start = now(); import layoutbridge; print(now() - start)"
    runs = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(5))
    return 1e3 * statistics.median(map(float, runs))


def race_calls(pairs, device):
    """Print and return ``name: (our call, the peer's)``, timed in turns to even out noise."""
    print("\n| call, peer | ours us | peer us | ratio |\n|---|---|---|---|")
    rows, finish = [], finish_on(device)
    for name, calls in pairs.items():
        turns = [[seconds_per_call(call, finish, 0.03) for call in calls] for _ in range(11)]
        ours, peer = (1e6 * statistics.median(times) for times in zip(*turns, strict=True))
        print(f"| {name} | {ours:.2f} | {peer:.2f} | {peer / ours:.2f} |", flush=True)
        rows.append({"name": name, "ours": ours, "peer": peer})
    return rows


def run(device, arguments):
    rows = race_calls(_gpu_pairs() if device == "cuda" else _cpu_pairs(), device)
    print(f"\nimport layoutbridge, after NumPy: {import_milliseconds():.0f} ms")
    return rows
