"""The step time of an attention model with our matmul swapped in, beside the unmodified model."""

import statistics
import time
from functools import partial

import jax.numpy as jnp
import torch

import layoutbridge as lb
from benchmarks.attention import Size, jax_trainer, torch_trainer
from benchmarks.race import IDLE_SECONDS
from benchmarks.timing import finish_on, seconds_per_call

# On a GPU these are two layers of GPT-2 medium.
SIZES = {"cpu": Size(4, 256, 512, 8, 2), "cuda": Size(16, 1024, 1024, 16, 2)}
RUNS = {
    "cpu": [("eager", "float32"), ("compiled", "float32"), ("JAX", "float32")],
    "cuda": [
        ("eager", "float32"),
        ("eager", "bfloat16"),
        ("JAX", "bfloat16"),
        ("compiled", "bfloat16"),
    ],
}
TRAINERS = {
    "eager": (torch_trainer, torch.matmul),
    "compiled": (
        partial(torch_trainer, compiler=partial(torch.compile, fullgraph=True)),
        torch.matmul,
    ),
    "JAX": (jax_trainer, jnp.matmul),
}


def run(device, arguments):
    size, finish, rows = SIZES[device], finish_on(device), []
    print(f"\ntraining {size}: a ratio above 1 means that layoutbridge is faster\n")
    print("| model | ours ms | unmodified ms | ratio | our loss | its loss | set-up s |")
    print("|---" * 7 + "|")
    for mode, dtype in RUNS[device]:
        if arguments.only and mode not in arguments.only:
            continue
        trainer, own = TRAINERS[mode]
        start = time.perf_counter()
        steps = [trainer(matmul, size, dtype, device) for matmul in (lb.matmul, own)]
        losses = [[float(step()) for _ in range(3)][-1] for step in steps]
        setup = time.perf_counter() - start

        def timed(step):
            time.sleep(IDLE_SECONDS[device])
            return 1e3 * seconds_per_call(step, finish, 2 * arguments.seconds, rounds=2)

        turns = [[timed(step) for step in steps] for _ in range(3)]
        ours, peer = (statistics.median(times) for times in zip(*turns, strict=True))
        cells = f"{ours:.2f} | {peer:.2f} | {peer / ours:.2f} | {losses[0]:.4f} | {losses[1]:.4f}"
        print(f"| {mode} {dtype} | {cells} | {setup:.0f} |", flush=True)
        rows.append({"name": f"{mode} {dtype}", "ours": ours, "peer": peer, "losses": losses})
    return rows
