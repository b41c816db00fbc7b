"""Random calls on random layouts give the framework's own values, types, strides and gradients."""

import os
from functools import partial
from random import Random

import numpy as np
import pytest
import torch

from tests.integrations.accelerate.comparing import integers, same
from tests.places import each_device

CASES = int(os.environ.get("LAYOUTBRIDGE_ACCELERATE_CASES", 60))


def view(random, shape, dtype, wrap=np.asarray, reverses=True):
    """Permuted, stepped, padded, reversed or broadcast at random."""
    order = random.sample(range(len(shape)), len(shape))
    order = sorted(order) if random.random() < 0.3 else order
    steps = [random.choice([1] * 6 + [2, 0, -1 if reverses else 1]) for _ in shape]
    room = [shape[i] * abs(steps[i]) + random.choice([0, 0, 0, 1]) or 1 for i in order]
    values = integers(*room, dtype=dtype, seed=random.randrange(99))
    values = values + 1j * np.flip(values) if values.dtype.kind == "c" else values
    base = wrap(np.asarray(values))
    back = np.argsort(order).tolist()
    x = base.permute(back) if torch.is_tensor(base) else base.transpose(back)
    x = x[(*[slice(None, None, step or 1) for step in steps], ...)]
    x = x[(*[slice(n if step else 1) for n, step in zip(shape, steps, strict=True)], ...)]
    return x.expand(shape) if torch.is_tensor(x) else np.broadcast_to(x, shape)


def extent(random):
    return random.choice([1, 2, 3, 3, 4, 5])


def matmul_shapes(random):
    m, n, k = (extent(random) for _ in "mnk")
    batch = [extent(random) for _ in range(random.randrange(4))]

    def stack(*core):
        own = batch[random.randrange(len(batch) + 1) :]
        return [k] if random.random() < 0.1 else [*(random.choice([x, x, 1]) for x in own), *core]

    return stack(m, k), stack(k, n)


def tensordot_case(random):
    summed = [extent(random) for _ in range(random.randrange(3))]
    shapes, axes = [], []
    for _ in "ab":
        extents = summed + [extent(random) for _ in range(random.randrange(3))]
        order = random.sample(range(len(extents)), len(extents))
        shapes.append([extents[i] for i in order])
        axes.append([order.index(i) for i in range(len(summed))])
    return shapes, axes


def einsum_case(random):
    extents = {label: extent(random) for label in "abcdeF"}
    draw = random.choices if random.random() < 0.15 else random.sample
    terms = [
        draw("abcdeF", k=random.randrange(5)) for _ in range(random.choice([1, 2, 2, 2, 3, 4]))
    ]
    shapes = [[extents[x] if random.random() < 0.95 else 1 for x in term] for term in terms]
    used = sorted({x for term in terms for x in term})
    output = "".join(random.sample(used, random.randrange(len(used) + 1)))
    text = ",".join(map("".join, terms)) + f"->{output}" * (random.random() < 0.9)
    if random.random() < 0.15:
        text = "..." + text.replace(",", ",...").replace("->", "->...")
        shapes = [[3, 2][random.randrange(3) :] + shape for shape in shapes]
    return shapes, text


def draw(random, name, library):
    """A function of the operands, and their shapes."""
    if name == "tensordot":
        shapes, axes = tensordot_case(random)
        return lambda a, b: library.tensordot(a, b, axes), shapes
    if name == "einsum":
        shapes, text = einsum_case(random)
        choices = [{}, {}, {"optimize": True}, {"order": random.choice("CFAK")}]
        return partial(
            library.einsum, text, **random.choice(choices) if library is np else {}
        ), shapes
    a, b = matmul_shapes(random)
    if name == "addmm":
        m, n, k = (extent(random) for _ in "mnk")
        return torch.addmm, [random.choice([[n], [n], [1, n], [m, 1], [m, n], []]), [m, k], [k, n]]
    if name == "linear":
        n = extent(random)
        return torch.nn.functional.linear, [a, [n, a[-1]], [n]][: random.choice([2, 3])]
    return getattr(library, name), (a, b)


@pytest.mark.parametrize("name", ["matmul", "dot", "tensordot", "einsum"])
def test_numpy(name):
    taken, types = 0, ["float64", "float32", "complex128", "int64", "int8", "bool"]
    for seed in range(CASES):
        random = Random(seed)
        (function, shapes), dtype = draw(random, name, np), random.choice(types)
        mixed = random.random() < 0.15
        operands = [view(random, x, random.choice(types) if mixed else dtype) for x in shapes]
        print(seed, function, [(x.shape, x.strides, x.dtype) for x in operands])
        taken += same(partial(function, *operands))
    assert taken > 0.5 * CASES


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["matmul", "dot", "tensordot", "einsum"])
def test_cupy(name):
    import cupy

    taken = 0
    for seed in range(CASES):
        random = Random(seed)
        function, shapes = draw(random, name, cupy)
        dtype = random.choice(["float64", "float32", "complex128", "int64"])
        operands = [view(random, shape, dtype, cupy.asarray) for shape in shapes]
        print(seed, function, [(x.shape, x.strides, x.dtype) for x in operands])
        taken += same(partial(function, *operands))
    assert taken > 0.1 * CASES


def with_gradients(function, operands, leaves):
    result = function(*operands)
    if not result.requires_grad:
        return result
    first = torch.autograd.grad(result, leaves, result.detach(), True, True, materialize_grads=True)
    total = sum((x * x).real.sum() for x in (result, *first))
    second = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
    return result, *[x.detach().flatten().clone() for x in (*first, *second)]


@each_device
@pytest.mark.parametrize("name", ["matmul", "addmm", "linear", "tensordot", "einsum"])
def test_torch(name, device):
    taken = 0
    for seed in range(CASES):
        random, leaves = Random(seed), []
        function, shapes = draw(random, name, torch)
        dtype = random.choice(["float64", "float64", "complex128", "int64"])

        def wrap(x, random=random, leaves=leaves):
            x = torch.from_numpy(x).to(device)
            if x.dtype != torch.int64 and random.random() < 0.5:
                leaves.append(x.requires_grad_())
            return x.conj() if random.random() < 0.3 else x

        operands = [view(random, shape, dtype, wrap, reverses=False) for shape in shapes]
        print(seed, function, [(x.shape, x.stride(), x.dtype, x.requires_grad) for x in operands])
        taken += bool(same(partial(with_gradients, function, operands, leaves)))
    assert taken > (0.7 if device == "cpu" else 0.1) * CASES
