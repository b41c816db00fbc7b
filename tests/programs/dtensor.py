"""One of two DTensor ranks over gloo. Takes its rank and the file through which they meet."""

import sys
from datetime import timedelta
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import layoutbridge as lb
from tests.differentiable import CASES, leaves

rank, meeting = int(sys.argv[1]), f"file://{sys.argv[2]}"
dist.init_process_group("gloo", meeting, timedelta(seconds=120), 2, rank)
mesh = init_device_mesh("cpu", (2,))


def spread(tensors, placements):
    pairs = zip(tensors, placements, strict=True)
    return [distribute_tensor(x.detach(), mesh, [p]).requires_grad_() for x, p in pairs]


def check(ours, theirs, tensors, placements):
    shards, expected = spread(tensors, placements), theirs(*tensors)
    result = ours(*shards).full_tensor()
    assert_close(result, expected)
    gradients = torch.autograd.grad(result.sin().sum(), shards)
    expected = torch.autograd.grad(expected.sin().sum(), tensors)
    assert_close([x.full_tensor() for x in gradients], expected)


# No extent divides by two, so the shards are uneven.
a, b, c = leaves([(3, 5, 7), (7, 9), (9,)])
for placements in product(
    [Replicate(), Shard(0), Shard(1), Shard(2)], [Replicate(), Shard(0), Shard(1)]
):
    check(lb.matmul, torch.matmul, (a, b), placements)

for placements, result in [
    ((Shard(0), Replicate()), Shard(0)),
    ((Replicate(), Shard(1)), Shard(2)),
    ((Shard(2), Shard(0)), Partial()),
]:
    shards = spread((a, b), placements)
    with CommDebugMode() as communication:
        assert lb.matmul(*shards).placements == (result,)
    assert communication.get_total_counts() == 0
    with torch.no_grad():
        assert_close(lb.einsum("bik,kj->jbi", *shards).full_tensor(), (a @ b).permute(2, 0, 1))

for name in ("transposed", "heads", "broadcast", "summed alone", "chain", "diagonal"):
    shapes, call = CASES[name]
    placements = [Shard(1), *[Replicate()] * (len(shapes) - 1)]
    check(lambda *x, f=call: f(lb, *x), lambda *x, f=call: f(torch, *x), leaves(shapes), placements)

summed = Shard(2), Shard(0), Replicate()
check(
    lambda a, b, c: lb.matmul(a, b, alpha=2, beta=3, c=c, bias=c, activation="relu"),
    lambda a, b, c: (2 * a @ b + 4 * c).relu(),
    (a, b, c),
    summed,
)
scaled = [a, b, *leaves([(3, 5, 1), (9,)])]
for placements in [
    (Shard(1), Replicate(), Shard(1), Replicate()),
    (Shard(0), Replicate(), Replicate(), Replicate()),
    (Replicate(), Shard(1), Replicate(), Shard(0)),
    (Shard(2), Shard(0), Replicate(), Replicate()),
]:
    check(
        lambda a, b, rows, columns: lb.matmul(a, b, scale_a=rows, scale_b=columns),
        lambda a, b, rows, columns: rows * (a @ b) * columns,
        scaled,
        placements,
    )
compiled = torch.compile(lambda a, b: lb.matmul(a, b), fullgraph=True, backend="aot_eager")
check(compiled, torch.matmul, (a, b), (Shard(1), Replicate()))

left, right = spread((a, b), summed[:2])
with torch.no_grad():
    for gathering in (
        lambda: lb.matmul(left, b),
        lambda: lb.matmul(np.ones((5, 7)), right),
        lambda: lb.matmul(left, right, like="numpy"),
        lambda: lb.matmul(left, right, out=torch.empty(3, 5, 9)),
        lambda: lb.inspect(left),
    ):
        with pytest.raises(lb.ExchangeError):
            gathering()
dist.destroy_process_group()
print("ok")
