"""Nested derivatives, functionalize, and other frameworks' operands beside a derivative."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.func import functionalize, grad, jacfwd, jacrev, jvp
from torch.testing import assert_close

import layoutbridge as lb
from tests.differentiable import EPILOGUES, leaves, torch_epilogue
from tests.places import JAX, each_device

compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")

NESTINGS = {
    "forward over forward": lambda f: jacfwd(jacfwd(f)),
    "reverse over forward": lambda f: jacrev(jacfwd(f)),
    "forward three times": lambda f: jacfwd(jacfwd(jacfwd(f))),
    "forward twice over reverse": lambda f: jacfwd(jacfwd(jacrev(f))),
    "functionalize": functionalize,
    "functionalize over grad": lambda f: functionalize(grad(f)),
    "grad over functionalize": lambda f: grad(functionalize(f)),
    "forward over functionalize": lambda f: jacfwd(functionalize(f)),
    "functionalize over vmap": lambda f: lambda x: functionalize(torch.vmap(f))(x.expand(2, 3)),
}


def cubic_forms(activation, device):
    """One function of a vector, by our calls and by torch's. Each tensor depends on it."""
    w, x = (x.detach() for x in leaves([(3, 3), (3,)], device=device))

    def ours(x):
        hidden = lb.matmul(w * x, x, scale_a=x, bias=x.cos(), activation=activation)
        return lb.einsum("i,i,i", x, x, hidden)

    def theirs(x):
        return (x * x * torch_epilogue(activation, x * ((w * x) @ x) + x.cos())).sum()

    return ours, theirs, x


@each_device
@pytest.mark.parametrize("activation", EPILOGUES)
@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
def test_nested_transforms(nest, activation, device):
    ours, theirs, x = cubic_forms(activation, device)
    assert_close(nest(ours)(x), nest(theirs)(x))


def test_a_tangent_of_a_tangent():
    ours, theirs, x = cubic_forms(None, "cpu")

    def twice(function):
        return jvp(lambda y: jvp(function, (y,), (y.sin(),))[1], (x,), (x,))

    assert_close(twice(ours), twice(theirs))


@each_device
@pytest.mark.usefixtures("fresh_compiler", "either_way")
def test_forward_mode_inside_a_compiled_function(device):
    ours, theirs, x = cubic_forms("relu", device)
    assert_close(compiled(lambda x: jvp(ours, (x,), (x,)))(x), jvp(theirs, (x,), (x,)))


def test_options_that_torchs_own_operations_cannot_keep_are_refused():
    x = torch.ones(3)
    with pytest.raises(lb.ExchangeError, match="backend="):
        functionalize(grad(lambda x: lb.matmul(x, x, backend="blas")))(x)


@pytest.mark.parametrize("name", ["b", "scale_b"])
def test_a_foreign_operand_may_change_before_backward(name):
    w, foreign = torch.ones(1, 1, dtype=torch.float64, requires_grad=True), np.full((1, 1), 5.0)
    with lb.trace(quiet=True) as calls:
        result = lb.matmul(w, **{"b": torch.ones_like(w), name: foreign})
    foreign *= 7
    result.backward()
    assert w.grad.item() == 5
    assert calls.copied_bytes == foreign.nbytes
    assert "backward pass" in str(calls[0].plan)


def test_a_foreign_operand_may_change_before_a_pullback():
    foreign = np.full((1, 1), 5.0)
    mapped = torch.vmap(lambda w: lb.matmul(w, foreign))
    result, pull = torch.func.vjp(mapped, torch.ones(2, 1, dtype=torch.float64))
    foreign *= 7
    assert pull(torch.ones_like(result))[0].tolist() == [[5], [5]]


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1]])
def test_a_copy_for_backward_is_reported_and_can_be_forbidden(view):
    (w,), x = leaves([(3, 4)]), np.arange(20.0).reshape(4, 5)[view]
    with pytest.raises(lb.CopyRequiredError):
        lb.matmul(w, x, copy=False)
    with lb.trace(quiet=True) as calls:
        assert_close(lb.matmul(w, x), w @ torch.tensor(x.copy()))
    assert calls.copied_bytes == x.nbytes


def test_only_what_backward_reads_or_torch_cannot_share_is_copied():
    w, bias = leaves([(3, 4), (3,)])
    addend = np.arange(3.0)
    with lb.trace(quiet=True) as calls:
        lb.matmul(w, JAX.put(np.ones((4, 5))))
        lb.matmul(w, w.T, bias=addend)
        lb.matmul(w.detach(), np.ones((4, 3)), bias=bias)
        lb.matmul(w, w.T, bias=addend[::-1])
    assert [call.copied_bytes for call in calls] == [0, 0, 0, addend.nbytes]
