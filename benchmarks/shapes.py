"""What real programs do: meet each shape once, and start from a fresh process."""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import chain, product

import numpy as np
import torch

import layoutbridge as lb
from benchmarks.calls import race_calls
from benchmarks.timing import finish_on

FIRST_CALL = """
import sys, time, torch, layoutbridge as lb
a = torch.ones(200_000, 8, 8, device=sys.argv[1])
a[0, 0, 0].item()
start = time.perf_counter()
(lb.matmul if sys.argv[2] == "ours" else torch.matmul)(a, a)[0, 0, 0].item()
print(time.perf_counter() - start)
"""
LATTICE = """
import sys, time, torch, layoutbridge as lb
from benchmarks.shapes import lattice, with_torch
network = lattice(int(sys.argv[3]), sys.argv[1])
for _ in range(3):
    start = time.perf_counter()
    (lb.einsum if sys.argv[2] == "ours" else with_torch)(*network).item()
    print(time.perf_counter() - start)
"""


def lattice(side, device, bond=2):
    """The interleaved arguments of a closed square network."""
    labels, arguments = {}, []
    for i, j in np.ndindex(side, side):
        near = [(i + di, j + dj) for di, dj in ((-1, 0), (0, -1), (1, 0), (0, 1))]
        bonds = [frozenset([(i, j), x]) for x in near if min(x) >= 0 and max(x) < side]
        tensor = torch.rand((bond,) * len(bonds), device=device, dtype=torch.float64) / 2
        arguments += [tensor, [labels.setdefault(x, len(labels)) for x in bonds]]
    return *arguments, []


def with_torch(*arguments):
    import opt_einsum

    return opt_einsum.contract(*arguments, optimize="greedy", backend="torch")


def _streams(device, rng):
    """For each kind of work: our function, torch's, and arguments whose shapes all differ."""

    def tensor(*shape, dtype=torch.float32):
        return torch.ones(shape, device=device, dtype=dtype)

    half = torch.float16 if device == "cuda" else torch.float32
    start = int(rng.integers(200, 400))
    queries, cache = tensor(8, 16, 1, 64, dtype=half), tensor(8, start + 300, 16, 64, dtype=half)
    keys = [cache[:, : start + i].permute(0, 2, 3, 1) for i in range(300)]
    yield "one query against a growing cache", lb.matmul, torch.matmul, [(queries, x) for x in keys]
    for dtype in dict.fromkeys([half, torch.float32]):
        x, w = tensor(1024, 768, dtype=dtype), tensor(768, 768, dtype=dtype).T
        batches = [(x[:m], w) for m in rng.permutation(np.arange(2, 1024))[:300]]
        yield f"a {dtype} layer with a new batch size", lb.matmul, torch.matmul, batches
    shapes = list(dict.fromkeys(tuple(map(int, rng.integers(2, 16, 5))) for _ in range(3100)))
    pairs = [
        (tensor(a, b, c).double(), tensor(d, b, e).double(), ([1], [1]))
        if a % 2
        else (tensor(a, b, c).double(), tensor(c, d, e).double(), ([2], [0]))
        for a, b, c, d, e in shapes[:3000]
    ]
    yield "tensordot on 3,000 small shapes", lb.tensordot, torch.tensordot, pairs
    networks = []
    for _ in range(300):
        extents = dict(zip("abcdefgh", map(int, rng.integers(2, 12, 8)), strict=True))
        operands = [tensor(*map(extents.get, term)) for term in ("abc", "cde", "bfdg", "egh")]
        networks.append(("abc,cde,bfdg,egh->afh", *operands))
    yield "a four-operand einsum with new extents", lb.einsum, torch.einsum, networks


def _update(tensordot, left, operator, right, site, pair):
    """One step of two-site DMRG: a few applications of the Hamiltonian, and a new environment."""
    for _ in range(3):
        x = tensordot(left, pair, ([2], [0]))
        x = tensordot(x, operator, ([1, 2], [0, 3]))
        x = tensordot(x, operator, ([3, 1], [0, 3]))
        pair = tensordot(x, right, ([1, 3], [2, 1]))
    x = tensordot(left, site, ([2], [0]))
    x = tensordot(x, operator, ([1, 2], [0, 3]))
    tensordot(site, x, ([0, 1], [0, 3]))
    return pair


def _sweep(tensor, rng, least, most):
    """Bonds grow unevenly, as truncation leaves them, so each step has new shapes."""
    bonds = [int(x * rng.uniform(0.85, 1.15)) for x in np.geomspace(least, most, 62)]
    operator = tensor(5, 5, 2, 2)
    return [
        (tensor(a, 5, a), operator, tensor(c, 5, c), tensor(a, 2, b), tensor(a, 2, 2, c))
        for a, b, c in zip(bonds, bonds[1:], bonds[2:], strict=False)
    ]


def _sweeps(device, rng):
    frameworks = {torch: partial(torch.ones, device=device, dtype=torch.float64)}
    frameworks |= {np: np.ones} if device == "cpu" else {}
    for (module, ones), bonds in product(frameworks.items(), ((16, 64), (64, 256))):
        name = f"a DMRG sweep in {module.__name__}, bonds of {bonds[0]} to {bonds[1]}"
        steps = _sweep(lambda *shape, ones=ones: ones(shape), rng, *bonds)
        yield name, partial(_update, lb.tensordot), partial(_update, module.tensordot), steps


def _seconds(function, calls, finish):
    start = time.perf_counter()
    for arguments in calls:
        result = function(*arguments)
    finish(result)
    return (time.perf_counter() - start) / len(calls)


def _fresh(code, *arguments, cache=None):
    names = ("LAYOUTBRIDGE_CACHE_DIR", "TRITON_CACHE_DIR") if cache else ()
    environment = os.environ | dict.fromkeys(names, cache)
    printed = subprocess.check_output([sys.executable, "-c", code, *arguments], env=environment)
    return [float(x) for x in printed.split()]


def _report(rows, name, ours, peer):
    print(f"| {name} | {ours * 1e6:,.1f} | {peer * 1e6:,.1f} | {peer / ours:.2f} |", flush=True)
    rows.append({"name": name, "ours": ours * 1e6, "peer": peer * 1e6})


def run(device, arguments):
    print("\n| work | ours us | peer us | ratio |\n|---|---|---|---|")
    rows, finish, rng = [], finish_on(device), np.random.default_rng(arguments.random or 0)
    for name, ours, theirs, calls in chain(_streams(device, rng), _sweeps(device, rng)):
        if arguments.only and not any(word in name for word in arguments.only):
            continue
        # A tenth of the shapes serve to load the libraries' kernels, and are not timed.
        for call in calls[::10]:
            torch.testing.assert_close(ours(*call), theirs(*call))
        del calls[::10]
        gc.collect()
        # Short turns even out noise.
        size = min(20, len(calls) // 12)
        turns = [calls[i : i + size] for i in range(0, len(calls), size)]
        for visit in ("first pass", "second pass"):
            times = {ours: [], theirs: []}
            for number, turn in enumerate(turns):
                for function in (ours, theirs)[:: (-1) ** number]:
                    times[function].append(_seconds(function, turn, finish))
            _report(rows, f"{name}, {visit}", *map(statistics.mean, times.values()))
    x, w, bias = (torch.randn(shape, device=device) for shape in ((64, 64), (64, 64), (64,)))
    turned = w.T
    pair = lambda: lb.matmul(x, turned, bias=bias), lambda: torch.nn.functional.linear(x, w, bias)
    return rows + race_calls({"64x64 with a bias, F.linear": pair}, device)


def run_fresh(device, arguments):
    print("\n| in a fresh process | ours us | torch us | ratio |\n|---|---|---|---|")
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        _fresh(FIRST_CALL, device, "ours", cache=cache)
        times = (_fresh(FIRST_CALL, device, who, cache=cache)[0] for who in ("ours", "torch"))
        _report(rows, "a first large call, kernel on disk", *times)
    for side in (8, 12):
        with tempfile.TemporaryDirectory() as cache:
            ours, theirs = (
                _fresh(LATTICE, device, x, str(side), cache=cache) for x in ("ours", "")
            )
        _report(rows, f"a lattice of {side * side} tensors, nothing on disk", ours[0], theirs[0])
        _report(rows, "the same, warm", ours[-1], theirs[-1])
    return rows
