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
FRAMEWORKS = {"numpy": np.asarray, "torch": torch.from_numpy}
REPEATS = 1000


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
    for framework, convert in FRAMEWORKS.items():
        for size in SIZES:
            a, b = (convert(_random(size, size)) for _ in "ab")
            ours, own = partial(lb.matmul, a, b.T), partial(a.__matmul__, b.T)
            times = _seconds([ours, own, _then(ours, own), _then(own, own)], budget)
            cells = [
                f"{1e6 * x:.0f} | {1e6 * y:.0f} | {y / x:.2f}" for x, y in (times[:2], times[2:])
            ]
            print(f"| {framework}, {size} |", " | ".join(cells), "|", flush=True)
            yield {"name": f"interleaved {framework} {size}", "seconds": times}


def _alternating(first, second):
    """The time of each of many calls of both, in turns, once their threads have settled."""
    time.sleep(IDLE_SECONDS["cpu"])
    first(), second()
    settled = time.perf_counter() + IDLE_SECONDS["cpu"]
    while time.perf_counter() < settled:
        first(), second()
    marks = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        first()
        middle = time.perf_counter()
        second()
        marks.append((middle - start, time.perf_counter() - middle))
    return np.transpose(marks)


def tails(budget):
    print(f"\n{REPEATS} threaded kernels, each followed by a library's own product, in us\n")
    print("| operands | then | median | 99th percentile | its median | alone | 99th over median |")
    print("|---" * 7 + "|")
    batch, square = _random(50_000, 4, 4), _random(384, 384)
    others = {"nothing": int}
    others |= {name: partial(f(square).__matmul__, f(square)) for name, f in FRAMEWORKS.items()}
    alone = {name: np.median(_alternating(other, int)[0]) for name, other in others.items()}
    for framework, convert in FRAMEWORKS.items():
        for name, other in others.items():
            ours, theirs = _alternating(partial(lb.matmul, convert(batch), convert(batch)), other)
            median, tail = np.percentile(ours, [50, 99])
            figures = median, tail, np.median(theirs), alone[name]
            cells = " | ".join(f"{1e6 * x:.0f}" for x in figures)
            print(f"| {framework} | {name} | {cells} | {tail / median:.1f} |", flush=True)
            yield {"name": f"tail {framework} then {name}", "seconds": [median, tail]}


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
    parts = {"interleaving": interleaving, "tails": tails, "scaling": scaling}
    chosen = [part for name, part in parts.items() if name in (arguments.only or parts)]
    return [row for part in chosen for row in part(arguments.seconds)]
