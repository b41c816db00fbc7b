"""Scales for rows and columns, and any activation of the table, under torch and JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.test_util import check_grads
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import layoutbridge as lb
from layoutbridge.problem.epilogue import ACTIVATIONS, Activation
from tests.differentiable import gradients, leaves
from tests.integrations import test_jax
from tests.places import JAX, JAX_GPU, each, each_device

pytestmark = pytest.mark.usefixtures("fresh_compiler", "jax_device")

# The shapes of a, b, scale_a and scale_b.
SHAPES = {
    "matrices": [(3, 4), (4, 5), (3, 1), (1, 5)],
    "batched": [(2, 3, 4), (4, 5), (2, 3, 1), (5,)],
    "vector": [(3, 4), (4,), (3,), ()],
}
each_shape = pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)


def scaled(xp, a, b, rows, columns):
    if xp is lb:
        return lb.matmul(a, b, scale_a=rows, scale_b=columns, alpha=2)
    return 2 * rows * (a @ b) * columns


@each_shape
@each_device
def test_torch_scales(shapes, device):
    tensors, ours, theirs = (
        leaves(shapes, device=device),
        *(partial(scaled, x) for x in (lb, torch)),
    )
    assert_close(gradients(ours, tensors), gradients(theirs, tensors))
    assert gradcheck(ours, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, tensors, check_fwd_over_rev=True, fast_mode=True)
    for slot, x in enumerate(tensors):
        inputs = [*tensors[:slot], torch.stack([x, x.cos()], -1), *tensors[slot + 1 :]]
        mapped = tuple(-1 if i == slot else None for i in range(4))
        assert_close(*(gradients(torch.vmap(f, mapped), inputs) for f in (ours, theirs)))


@each_device
@pytest.mark.usefixtures("either_way")
def test_compiled_scales(device):
    tensors = leaves(SHAPES["batched"], device=device)
    ours = torch.compile(lambda *x: scaled(lb, *x), fullgraph=True, backend="aot_eager")
    assert_close(gradients(ours, tensors), gradients(partial(scaled, torch), tensors))


@each_shape
@each([JAX, JAX_GPU])
@pytest.mark.usefixtures("either_way")
def test_jax_scales(shapes, place):
    a, b, rows, columns = test_jax.arrays(shapes, place=place)
    tensors = a, b, jnp.stack([rows, rows**2], -1), columns

    def mapped(xp, *tensors):
        return jax.vmap(partial(scaled, xp), (None, None, -1, None))(*tensors)

    test_jax.assert_like_jax(mapped, tensors)


def test_second_derivatives_of_jax_scales():
    check_grads(jax.jit(partial(scaled, lb)), test_jax.arrays(SHAPES["matrices"]), order=2)


def silu(x, rectify, logistic):
    return x * logistic(x)


@pytest.mark.usefixtures("either_way")
def test_a_third_activation_needs_only_its_entry(monkeypatch):
    monkeypatch.setitem(ACTIVATIONS, "silu", Activation(silu))
    tensors = leaves([(3, 4), (4, 5), (5,)])
    values = [x.detach() for x in tensors]

    def ours(a, b, bias):
        return lb.matmul(a, b, bias=bias, activation="silu")

    def theirs(a, b, bias):
        return torch.nn.functional.silu(a @ b + bias)

    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for function in (ours, compiled, make_fx(ours)(*values)):
        assert_close(gradients(function, tensors), gradients(theirs, tensors))
    assert gradgradcheck(ours, tensors, fast_mode=True)
    arrays = [jnp.asarray(x.numpy()) for x in values]
    np.testing.assert_allclose(jax.jit(ours)(*arrays), theirs(*values))
    slope = jax.grad(lambda a: ours(a, *arrays[1:]).sum())(arrays[0])
    np.testing.assert_allclose(slope, torch.autograd.grad(theirs(*tensors).sum(), tensors[0])[0])
