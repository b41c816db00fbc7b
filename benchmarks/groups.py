"""Ragged, gathered, listed and symmetric products, against loops and the frameworks' own."""

import time
from functools import partial
from itertools import pairwise
from statistics import geometric_mean

import numpy as np
import torch

import layoutbridge as lb
from benchmarks.race import IDLE_SECONDS, random_tensor
from benchmarks.timing import finish_on, seconds_per_call

# Each case has a type, m, the number of groups, k, n, and how even the groups' sizes are. A CPU
# takes the m and the number of groups that follow.
RAGGED = {
    "odd widths": ("bfloat16", 24000, 32, 901, 451, 2, 6000, 32),
    "experts, float32": ("float32", 32768, 64, 512, 1024, 4, 8192, 64),
    "graph relations": ("float32", 1000000, 237, 64, 64, 0.4, 250000, 237),
    "atom types": ("float64", 200000, 89, 128, 64, 0.6, 50000, 89),
}
EXPERTS = {
    "experts, training": ("bfloat16", 65536, 64, 2048, 1408, 8, 4096, 8),
    "experts, decoding": ("bfloat16", 512, 128, 2048, 1024, 1, 128, 32),
}
# The number of float64 products, and their largest extent.
LISTS = {"many small blocks": (2000, 48), "uneven blocks": (150, 500)}
# The type, m and k. A CPU takes a quarter of both.
SYMMETRIC = [
    ("bfloat16", 4096, 4096),
    ("bfloat16", 4096, 14336),
    ("float32", 4096, 4096),
    ("float64", 4096, 4096),
    ("float32", 512, 400000),
]
TOLERANCE = {"bfloat16": 1e-2, "float32": 1e-4, "float64": 1e-12}
# ragged_dot multiplies every row by every matrix. On a GPU it also copies a for each of them.
_MOST_DENSE_PRODUCTS, _MOST_DENSE_BYTES = 1 << 36, 8 << 30


class Bench:
    def __init__(self, device, arguments):
        self.device, self.arguments = device, arguments
        self.rng = np.random.default_rng(arguments.random or 0)

    def varied(self, *numbers):
        fresh = self.arguments.random is not None
        return [max(int(x * self.rng.uniform(0.6, 1.4)), 1) if fresh else x for x in numbers]

    def has_numpy(self, dtype):
        return self.device == "cpu" and dtype != "bfloat16"

    def operands(self, dtype, *tensors):
        """What layoutbridge is given."""
        as_numpy = self.has_numpy(dtype) and not self.arguments.torch
        return [x.numpy() for x in tensors] if as_numpy else tensors

    def groups(self, dtype, m, count, k, n, spread, *on_host):
        m, count = on_host if self.device == "cpu" else (m, count)
        m, count, k, n = self.varied(m, count, k, n)
        sizes = self.rng.multinomial(m, self.rng.dirichlet([spread] * count))
        a, b = (random_tensor(shape, dtype, self.device) for shape in ((m, k), (count, k, n)))
        return a, b, sizes

    def ragged(self, dtype, *case):
        a, b, on_host = self.groups(dtype, *case)
        sizes = torch.tensor(on_host, dtype=torch.int32, device=self.device)
        spans = [*pairwise([0, *on_host.cumsum().tolist()])]
        calls = {"ours": partial(lb.ragged_matmul, *self.operands(dtype, a, b, sizes))}
        calls["torch loop"] = partial(_loop, torch, a, b, spans)
        if self.has_numpy(dtype):
            calls["numpy loop"] = partial(_loop, np, a.numpy(), b.numpy(), spans)
        ends = sizes.cumsum(0, dtype=torch.int32)
        calls["torch grouped"] = partial(torch.nn.functional.grouped_mm, a, b, offs=ends)
        fits = self.device == "cuda" and len(b) * a.nbytes < _MOST_DENSE_BYTES
        if fits or len(a) * b.numel() < _MOST_DENSE_PRODUCTS:
            calls["ragged_dot"] = _ragged_dot(a, b, sizes)
        return dtype, calls

    def gather(self, dtype, *case):
        a, b, sizes = self.groups(dtype, *case)
        index = torch.tensor(self.rng.permutation(np.arange(len(b)).repeat(sizes)), device=a.device)
        calls = {"ours": partial(lb.gather_matmul, *self.operands(dtype, a, b, index))}
        calls["torch loop"] = partial(_sorted_loop, torch, a, b, index)
        if self.has_numpy(dtype):
            calls["numpy loop"] = partial(_sorted_loop, np, a.numpy(), b.numpy(), index.numpy())
        return dtype, calls

    def gradient(self, dtype, *case):
        """The product and the gradients of both operands."""
        a, b, on_host = self.groups(dtype, *case)
        sizes, listed = torch.tensor(on_host, device=self.device), on_host.tolist()
        cotangent = random_tensor((len(a), b.shape[2]), dtype, self.device)
        leaves = a.requires_grad_(), b.requires_grad_()
        products = {
            "ours": partial(lb.ragged_matmul, a, b, sizes),
            "torch loop": lambda: torch.cat([*map(torch.mm, a.split(listed), b.unbind())]),
        }
        return dtype, {
            who: lambda product=product: [*torch.autograd.grad(product(), leaves, cotangent)]
            for who, product in products.items()
        }

    def lists(self, count, largest):
        count, largest = self.varied(count, largest)
        shapes = self.rng.integers(2, largest + 1, (count, 3)).tolist()
        a = [random_tensor((k, m), "float64", self.device).T for m, k, _ in shapes]
        b = [random_tensor((k, n), "float64", self.device) for _, k, n in shapes]
        given = [self.operands("float64", *tensors) for tensors in (a, b)]
        calls = {"ours": partial(lb.grouped_matmul, *given)}
        calls["torch loop"] = lambda: [*map(torch.mm, a, b)]
        if self.device == "cpu":
            x, y = ([tensor.numpy() for tensor in tensors] for tensors in (a, b))
            calls["numpy loop"] = lambda: [*map(np.matmul, x, y)]
        return "float64", calls

    def symmetric(self, dtype, m, k):
        shrink = 4 if self.device == "cpu" else 1
        x = random_tensor(self.varied(m // shrink, k // shrink), dtype, self.device)
        (given,) = self.operands(dtype, x)
        calls = {
            "ours": partial(lb.matmul, given, given.T, **self.arguments.options),
            "torch": lambda: x @ x.T,
        }
        if self.has_numpy(dtype):
            calls["numpy"] = partial(np.matmul, x.numpy(), x.numpy().T)
        return dtype, calls

    def race(self, name, dtype, calls):
        """Microseconds for each contestant, or ``None`` for one that fails or is wrong."""
        finish, times = finish_on(self.device), dict.fromkeys(calls)
        reference, right = _flat(calls["torch loop" if "torch loop" in calls else "torch"]()), []
        for who, call in calls.items():
            try:
                finish(answer := call())
            except Exception:
                if who == "ours":
                    raise
                continue
            error = torch.linalg.vector_norm(_flat(answer) - reference)
            if error <= TOLERANCE[dtype] * torch.linalg.vector_norm(reference):
                right.append(who)
        if "ours" not in right:
            raise SystemExit(f"layoutbridge is wrong on {name}")
        for who in [*right, *reversed(right)]:
            time.sleep(IDLE_SECONDS[self.device])
            taken = 1e6 * seconds_per_call(calls[who], finish, self.arguments.seconds, rounds=3)
            times[who] = min(taken, times[who] or taken)
        return times


def _flat(result):
    parts = result if isinstance(result, list) else [result]
    return torch.cat([torch.from_dlpack(part).double().reshape(-1) for part in parts])


def _loop(xp, a, b, spans):
    out = xp.empty((len(a), b.shape[2]), dtype=a.dtype, device=a.device)
    for matrix, (start, end) in zip(b, spans, strict=True):
        if start < end:
            xp.matmul(a[start:end], matrix, out=out[start:end])
    return out


def _sorted_loop(xp, a, b, index):
    order, ends = index.argsort(), xp.bincount(index, minlength=len(b)).cumsum(0).tolist()
    products = _loop(xp, a[order], b, pairwise([0, *ends]))
    out = xp.empty_like(products)
    out[order] = products
    return out


def _ragged_dot(*tensors):
    import jax

    with jax.enable_x64():
        arrays = [jax.dlpack.from_dlpack(x) for x in tensors]
    compiled = jax.jit(partial(jax.lax.ragged_dot, precision="highest"))

    def call():
        with jax.enable_x64():
            return compiled(*arrays)

    return call


def run(device, arguments):
    bench, rows = Bench(device, arguments), []
    suites = {
        "ragged": (bench.ragged, RAGGED),
        "experts": (bench.ragged, EXPERTS),
        "gather": (bench.gather, RAGGED),
        "gradient": (bench.gradient, RAGGED),
        "lists": (bench.lists, LISTS),
        "symmetric": (bench.symmetric, {" ".join(map(str, x)): x for x in SYMMETRIC}),
    }
    for title, (contestants, cases) in suites.items():
        wanted = {*(arguments.only or [title])}
        if not (chosen := [name for name in cases if wanted & {title, name}]):
            continue
        print(
            f"\n{device} {title}: times in us; a ratio above 1 means that layoutbridge is faster\n"
        )
        print("| case | ours | peers | ratio to the best |\n|---|---|---|---|")
        ratios = {}
        for name in chosen:
            times = bench.race(name, *contestants(*cases[name]))
            rows.append({"suite": title, "name": name, **times})
            ours = times.pop("ours")
            peers = ", ".join(f"{who} {f'{t:.0f}' if t else 'fails'}" for who, t in times.items())
            times["the best"] = min(filter(None, times.values()))
            print(f"| {name} | {ours:.0f} | {peers} | {times['the best'] / ours:.2f} |", flush=True)
            for who, taken in times.items():
                ratios.setdefault(who, []).extend([taken / ours] if taken else [])
        print()
        for who, values in ratios.items():
            if values:
                print(
                    f"against {who}, in {len(values)} cases: geometric mean "
                    f"{geometric_mean(values):.2f}, worst {min(values):.2f}"
                )
    return rows
