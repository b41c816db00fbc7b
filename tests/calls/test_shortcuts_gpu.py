"""On a GPU too, a shortcut gives the very bits of the general path, or leaves the call to it."""

from itertools import product

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.calls import cache
from layoutbridge.calls.entry import route
from layoutbridge.testing import assert_product_close
from tests.calls.test_by_rule import by_its_steps, network
from tests.calls.test_fast import bits
from tests.calls.test_shortcuts import Watching, dense, freed, shortcut

pytestmark = pytest.mark.gpu


def ones(*shape):
    return torch.ones(shape, device="cuda")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_dense_pairs_and_layers(dtype):
    served = 0
    for case in range(200):
        rng, options = np.random.default_rng(case), {}
        form, shapes = network(rng)
        if case % 4 == 0:
            m, n, k = map(int, 8 * rng.integers(1, 20, 3))
            form, shapes = None, [(m, k), (k, n)]
            options = {"bias": torch.from_numpy(dense(rng, (n,), dtype)).cuda()}
        if len(shapes) == 2:
            a, b = (torch.from_numpy(dense(rng, shape, dtype)).cuda() for shape in shapes)
            cache.clear()
            if (result := shortcut(form, a, b, options.get("bias"))) is not None:
                served += 1
                assert bits(result) == bits(route(form, (a, b), None, options))
                assert_product_close(result, *[form] * bool(form), a, b, **options)
    assert served > 60


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("form", [None, "...k,nk->...n"])
def test_a_layer_takes_new_rows_as_the_general_path_would(dtype, form):
    rng = np.random.default_rng(0)
    cache.clear()
    for k, n in ((1, 8), (24, 1), (7, 13), (768, 256)):
        weight, bias = (torch.from_numpy(dense(rng, x, dtype)).cuda() for x in ((n, k), (n,)))
        b = weight if form else weight.T
        for case in range(24):
            rows = map(int, 2 ** rng.uniform(0, 5, 1 + case % 2))
            a = torch.from_numpy(dense(rng, (*rows, k), dtype)).cuda().contiguous()
            options = {"bias": bias} if case % 3 == 0 and n == 256 and dtype != "float64" else {}
            result = shortcut(form, a, b, options.get("bias"))
            assert bits(result) == bits(by_its_steps(form, (a, b), options))
            assert_product_close(result, *[form] * bool(form), a, b, **options)


def test_an_algorithm_that_does_not_serve_a_shape_is_replaced(monkeypatch):
    from layoutbridge.engines.gpu.cublas import matmul

    def prepared(side):
        cache.clear()
        a, b = ones(side, side).half(), ones(side, side).half()
        assert (lb.matmul(a, b) == side).all()
        (product,) = cache.PREPARED.values()
        return product

    for_aligned = prepared(64)._gemm[1]
    monkeypatch.setattr(prepared(63)._asked[0], "algorithms", {})
    monkeypatch.setattr(matmul, "_for_class", lambda *_: for_aligned)
    layouts, choice, _ = (product := prepared(63))._gemm
    assert choice.workspace_for(product._asked[0], layouts) is not None


@pytest.mark.parametrize("slot", range(3))
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.double, torch.Tensor.cpu, torch.Tensor.to_sparse, torch._neg_view, freed],
)
def test_a_known_shape_is_declined_for_other_tensors(slot, change):
    cache.clear()
    tensors = [ones(2, 4), ones(4, 4), ones(4)]
    assert shortcut(None, *tensors) is not None
    tensors[slot] = change(tensors[slot])
    assert shortcut(None, *tensors) is None


@pytest.mark.parametrize("grad", [False, True])
def test_a_known_shape_follows_torchs_state(grad):
    a, b = ones(64, 64) + 2**-12, torch.eye(64, device="cuda", requires_grad=grad)
    for _ in range(2):
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cuda", dtype):
                assert (lb.matmul(a, b).dtype, lb.matmul(a, b).requires_grad) == (dtype, grad)
                assert shortcut(None, a, b) is not None
        assert lb.matmul(a, b).requires_grad == grad
        with Watching():
            assert shortcut(None, a, b) is None
        torch.set_float32_matmul_precision("high")
        try:
            assert torch.equal(lb.matmul(a, b), a)
        finally:
            torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_sums_that_torch_makes_under_autocast_are_rounded_once(dtype):
    torch.manual_seed(0)
    for m, n, k in product((1, 8, 33, 128), (1, 16, 127), (64, 97, 128, 1024)):
        a, b = (torch.randn(x, device="cuda").to(dtype).requires_grad_() for x in ((m, k), (k, n)))
        with torch.autocast("cuda", dtype):
            result = lb.matmul(a, b)
        grad = torch.randn_like(result)
        of_a, of_b = torch.autograd.grad(result, (a, b), grad)
        for total, x, y in ((result, a, b), (of_a, grad, b.T), (of_b, a.T, grad)):
            assert_product_close(total.detach(), x.detach(), y.detach())
