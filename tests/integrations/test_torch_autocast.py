"""Autocast narrows our calls where it narrows torch's, and casts each weight once."""

import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import layoutbridge as lb
from tests.differentiable import CASES, leaves
from tests.places import each_device

pytestmark = pytest.mark.usefixtures("either_way")

CALLS = {name: CASES[name] for name in CASES if name != "chain"} | {
    "outer": ([(3,), (4,)], lambda xp, a, b: xp.einsum("i,j", a, b)),
    "rows": ([(3, 4), (3, 4)], lambda xp, a, b: xp.einsum("ij,ij->i", a, b)),
    "one term": ([(3, 1), (1, 4)], lambda xp, a, b: xp.einsum("ik,kj", a, b)),
    "matrices": ([(3, 4), (4, 5)], lambda xp, a, b: xp.tensordot(a, b, 1)),
    "no axis summed": ([(3,), (4,)], lambda xp, a, b: xp.tensordot(a, b, 0)),
    "every axis summed": ([(3, 4), (3, 4)], lambda xp, a, b: xp.tensordot(a, b, 2)),
}


@each_device
@pytest.mark.parametrize("name", CALLS)
def test_types_are_torchs(name, device):
    shapes, call = CALLS[name]
    tensors = leaves(shapes, "float32", device)
    with torch.autocast(device, torch.bfloat16):
        assert_close(call(lb, *tensors), call(torch, *tensors), rtol=0.02, atol=0.05)


@each_device
@pytest.mark.parametrize("grad", [False, True])
def test_what_is_narrowed_and_what_is_left(device, grad):
    a, b, bias = (x.requires_grad_(grad) for x in leaves([(3, 4), (5, 4), (5,)], "float32", device))
    out = torch.empty(3, 5, device=device)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = lb.matmul(a, b.T, bias=bias), torch.nn.functional.linear(a, b, bias)
        assert lb.einsum("ik,jk", a, b.bfloat16()).dtype == torch.bfloat16
        assert lb.matmul(a.double(), b.T.double()).dtype == torch.float64
        assert lb.inspect(a).dtype == "float32"
        with torch.no_grad():
            lb.matmul(a, b.T, out=out)
            planned = lb.plan(a, b.T)(a, b.T)
    assert_close(ours, theirs)
    assert_close((out, planned), (a @ b.T,) * 2)
    if grad:
        assert_close(*(torch.autograd.grad(x.sum(), (a, b, bias)) for x in (ours, theirs)))


def cast_of(result):
    """The node that cast the one operand which needs a gradient."""
    (node,) = (node for node, _ in result.grad_fn.next_functions if node is not None)
    return node


@each_device
@pytest.mark.parametrize("cached", [True, False])
def test_a_weight_is_cast_once_in_a_block(cached, device):
    (w,), x = leaves([(4, 5)], "float32", device), torch.ones(3, 4, device=device)
    with torch.autocast(device, torch.bfloat16, cache_enabled=cached):
        first, second = lb.matmul(x, w), lb.matmul(x, w)
    assert (cast_of(first) is cast_of(second)) == cached
    w.data.zero_()
    with torch.autocast(device, torch.bfloat16):
        assert not lb.matmul(x, w).any()
    weight = weakref.ref(w)
    del w, first, second
    assert weight() is None


@each_device
def test_a_cast_made_without_grad_cuts_no_later_gradient(device):
    (w,), x = leaves([(4, 5)], "float32", device), torch.ones(3, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        with torch.no_grad():
            lb.matmul(x, w, alpha=2)
        result = checkpoint(lambda: lb.matmul(x, w, alpha=2), use_reentrant=False)
    result.sum().backward()
    assert (w.grad == 6).all()
