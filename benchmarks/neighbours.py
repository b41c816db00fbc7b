"""How layoutbridge shares a CPU: between other libraries' products, and as the data grows."""

import statistics
import time
import tracemalloc
from functools import partial

import numpy as np
import torch

import layoutbridge as lb
from benchmarks.race import IDLE_SECONDS
from benchmarks.timing import finish_on, seconds_per_call

SIZES = (128, 256, 512, 1536)


def _seconds(calls, budget):
    """The time of each call, measured in turns with a pause for spinning threads between."""
    turns = [[] for _ in calls]
    for _ in range(3):
        for call, times in zip(calls, turns, strict=True):
            time.sleep(IDLE_SECONDS["cpu"])
            times.append(seconds_per_call(call, finish_on("cpu"), budget))
    return [statistics.median(times) for times in turns]


def _then(first, second):
    return lambda: (first(), second())


def interleaving(budget):
    print("\ndense float32, in us; a ratio above 1 means that layoutbridge is faster\n")
    print("| operands, size | ours | own | ratio | ours then own | own twice | ratio |")
    print("|---" * 7 + "|")
    for framework, convert in (("numpy", np.asarray), ("torch", torch.from_numpy)):
        for size in SIZES:
            a, b = (convert(_random(size, size)) for _ in "ab")
            ours, own = partial(lb.matmul, a, b.T), partial(a.__matmul__, b.T)
            times = _seconds([ours, own, _then(ours, own), _then(own, own)], budget)
            cells = [
                f"{1e6 * x:.0f} | {1e6 * y:.0f} | {y / x:.2f}" for x, y in (times[:2], times[2:])
            ]
            print(f"| {framework}, {size} |", " | ".join(cells), "|", flush=True)
            yield {"name": f"interleaved {framework} {size}", "seconds": times}


def _random(*shape, dtype="f4"):
    return (100 * np.random.default_rng(0).random(shape, np.float32)).astype(dtype, copy=False)


# Work that is linear in a scale. At scale 1 it is already too large for the caches.
LINEAR = {
    "many 3x3x3": lambda s: ("bik,bkj->bij", _random(s * 10**6, 3, 3), _random(s * 10**6, 3, 3)),
    "stepped columns": lambda s: ("ik,kj->ij", _random(s * 4000, 4096)[:, ::2], _random(2048, 8)),
    "tall gram": lambda s: ("ki,kj->ij", *(_random(s * 3 * 10**6, 8) for _ in "ab")),
    "permuted": lambda s: ("aebd,ce->dcba", _random(48, 48, s * 168, 48), _random(24, 48)),
    "float16": lambda s: (
        "ik,kj->ij",
        *(_random(*x, dtype="f2") for x in ((s * 10**5, 256), (256, 16))),
    ),
    "int64": lambda s: (
        "ik,kj->ij",
        *(_random(*x, dtype="i8") for x in ((s * 50_000, 128), (128, 16))),
    ),
}


def _scratch(call):
    """The most memory that a call allocates besides its result."""
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - result.nbytes


def scaling(budget):
    print("\nten times the data\n")
    print("| case | backend | ms | ms at 10x | ratio | scratch MB | scratch MB at 10x |")
    print("|---" * 7 + "|")
    for name, make in LINEAR.items():
        rows = {backend: [] for backend in (None, "blas")}
        for scale in (1, 10):
            arguments = make(scale)
            for backend, figures in rows.items():
                call = partial(lb.einsum, *arguments, backend=backend)
                call()
                figures.append((seconds_per_call(call, finish_on("cpu"), budget), _scratch(call)))
        for backend, ((small, few), (large, many)) in rows.items():
            print(
                f"| {name} | {backend or 'default'} | {1e3 * small:.1f} | {1e3 * large:.1f} "
                f"| {large / small:.1f} | {few / 1e6:.1f} | {many / 1e6:.1f} |",
                flush=True,
            )
            yield {
                "name": name,
                "backend": backend,
                "seconds": [small, large],
                "scratch": [few, many],
            }


def run(device, arguments):
    if device == "cuda":
        return []
    parts = {"interleaving": interleaving, "scaling": scaling}
    chosen = [part for name, part in parts.items() if name in (arguments.only or parts)]
    return [row for part in chosen for row in part(arguments.seconds)]
