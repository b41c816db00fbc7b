"""Random ``einsum`` calls, small and large, against the call that they would replace.

A framework's own result may have its axes in any order, where ours is row-major, so the framework
is also timed to a row-major result.
"""

import random
import time
from functools import partial
from math import prod
from statistics import geometric_mean

import numpy as np
import torch

import layoutbridge as lb
from benchmarks.race import IDLE_SECONDS
from benchmarks.timing import finish_on, seconds_per_call
from layoutbridge.testing import assert_product_close

USUAL = [
    *("ij,jk->ik", "ij,kj->ik", "ji,jk->ik", "bij,bjk->bik", "bij,jk->bik", "bij,bj->bi"),
    *("ij,j->i", "ij,i->j", "i,j->ij", "bi,bj->bij", "ij,ij->i", "ij,ij->j", "ij,ij->"),
    *("ij->j", "ij->i", "ijk->j", "ijk->ik", "bii->b", "ij,ij->ij", "ijk,k->ijk", "bi,ij,bj->b"),
    *("bhqd,bhkd->bhqk", "bqhd,bkhd->bhqk", "ij,jk,kl->il", "abc,bd->adc", "abc,abd->cd"),
    *("abcd,cd->ab", "abcd,bd->ac", "nc,nck->nk", "bchw,oc->bohw", "bchw,bdhw->bcd"),
]
TYPES = [torch.float32, torch.float32, torch.float64, torch.complex64, torch.complex128]
# Elements of all the tensors, and the most multiplications.
FEWEST, MOST, MULTIPLICATIONS = 30_000, 4_000_000, 300_000_000
LONG_MICROSECONDS, SLOWER, SHOWN = 100, 1.2, 10


def _subscripts(rng):
    if rng.random() < 0.65:
        return rng.choice(USUAL)
    labels = "abcdef"[: rng.randint(3, 6)]
    count, rank = rng.choice([2, 2, 2, 3]), min(5, len(labels))
    terms = ["".join(rng.sample(labels, rng.randint(1, rank))) for _ in range(count)]
    used = sorted(set("".join(terms)))
    return f"{','.join(terms)}->{''.join(rng.sample(used, rng.randint(0, min(4, len(used)))))}"


def _tensor(rng, shape, dtype, device):
    """Row-major, permuted or padded."""
    kind, axes = rng.choice(["plain"] * 3 + ["permuted", "padded"]), range(len(shape))
    order = rng.sample(axes, len(shape)) if kind == "permuted" else list(axes)
    *outer, last = (shape[axis] for axis in order)
    whole = torch.randn(*outer, last + 3 * (kind == "padded"), dtype=dtype, device=device)
    return whole[..., :last].permute([order.index(axis) for axis in axes])


def _draw(seed, device):
    rng = random.Random(seed)
    while True:
        subscripts = _subscripts(rng)
        terms = subscripts.replace("->", ",").split(",")
        for _ in range(100):
            labels = sorted(set("".join(terms)))
            extents = {x: int(2 ** rng.uniform(1, rng.choice([3, 6, 9, 14]))) for x in labels}
            shapes = [[extents[label] for label in term] for term in terms]
            if FEWEST < sum(map(prod, shapes)) < MOST and prod(extents.values()) < MULTIPLICATIONS:
                dtype = rng.choice(TYPES)
                return subscripts, [_tensor(rng, shape, dtype, device) for shape in shapes[:-1]]


def _contestants(number, device, arguments):
    subscripts, operands = _draw(f"{arguments.random} {number}", device)
    shapes = " ".join(str(tuple(x.shape)) for x in operands)
    name = f"{number}: {subscripts} {shapes} {str(operands[0].dtype).removeprefix('torch.')}"
    peer = partial(torch.einsum, subscripts, *operands)
    if device == "cpu" and not arguments.torch:
        operands = [x.numpy() for x in operands]
        peer = partial(np.einsum, subscripts, *operands, optimize=True)
    return name, partial(lb.einsum, subscripts, *operands, **arguments.options), peer


def _race(number, device, arguments):
    name, ours, peer = _contestants(number, device, arguments)
    compact = torch.Tensor.contiguous if peer.func is torch.einsum else np.ascontiguousarray
    calls = {"ours": ours, "peer": peer, "row-major": lambda: compact(peer())}
    finish, budget = finish_on(device), arguments.seconds / 10
    times = [[1e6 * seconds_per_call(x, finish, budget) for x in calls.values()] for _ in range(2)]
    return {"name": name} | dict(zip(calls, map(min, *times), strict=True))


def run(device, arguments):
    # The checks come first, as they leave NumPy's threads spinning.
    for number in range(arguments.problems):
        _, ours, _ = _contestants(number, device, arguments)
        assert_product_close(ours(), *ours.args)
    time.sleep(IDLE_SECONDS[device])
    rows = [_race(number, device, arguments) for number in range(arguments.problems)]
    print(f"\n{device} einsums: the worst cases, with times in us\n")
    print("| problem | ours | the framework | to a row-major result | ratio |")
    print("|---" * 5 + "|")
    for row in sorted(rows, key=lambda row: row["peer"] / row["ours"])[:SHOWN]:
        name, ours, peer, compact = row.values()
        print(f"| {name} | {ours:.0f} | {peer:.0f} | {compact:.0f} | {peer / ours:.2f} |")
    print()
    for who in ("peer", "row-major"):
        long = [row for row in rows if max(row["ours"], row[who]) > LONG_MICROSECONDS]
        for label, part in (("in all", rows), (f"over {LONG_MICROSECONDS} us", long)):
            if ratios := [row[who] / row["ours"] for row in part]:
                print(
                    f"{who}, {len(ratios)} cases {label}: "
                    f"geometric mean {geometric_mean(ratios):.2f}, "
                    f"{sum(x < 1 / SLOWER for x in ratios)} over {SLOWER} times slower"
                )
    return rows
