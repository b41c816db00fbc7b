"""Work on torch's tensors uses torch's threads, and never wakes those of NumPy's BLAS."""

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.calls.entry import route
from layoutbridge.testing import assert_product_close
from tests.calls.test_by_rule import by_its_steps
from tests.calls.test_shortcuts import shortcut


@pytest.fixture
def torchs_products(monkeypatch):
    calls = []
    for name in ("mm", "bmm"):
        usual = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *x, f=usual, **y: calls.append(f) or f(*x, **y))
    return calls


def operands(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [torch.tensor(rng.standard_normal(shape)).to(dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("dtype", "subscripts", "shapes"),
    [
        (torch.complex64, "mk,k->m", [(70, 70), (70,)]),
        (torch.complex128, "mk,kn->nm", [(50, 50), (50, 50)]),
        (torch.complex64, "bmk,bkn->bmn", [(3, 50, 50), (3, 50, 50)]),
        (torch.float16, "mk,kn->mn", [(110, 110), (110, 110)]),
    ],
)
def test_products_that_openblas_would_thread(torchs_products, dtype, subscripts, shapes):
    tensors = operands(dtype, *shapes)
    result = route(subscripts, tuple(tensors), None, {})
    assert torchs_products
    assert torch.equal(result, lb.einsum(subscripts, *tensors))
    assert_product_close(result, subscripts, *tensors)
    assert torch.equal(result, by_its_steps(subscripts, tuple(tensors), {}))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_a_long_dot_product_goes_to_numpy_in_short_runs(dtype):
    plan = str(lb.plan(*operands(dtype, (12_000,), (12_000,)), backend="blas"))
    assert "[numpy] gemm" in plan and "in runs of 10000" in plan


@pytest.mark.parametrize("cores", [2, 16])
@pytest.mark.parametrize(
    "shapes", [[(16, 64, 5), (16, 5, 384)], [(2, 24, 1, 64), (2, 24, 64, 200)]]
)
def test_many_cores_share_a_long_stack_of_small_matrices(plan_for, torchs_products, cores, shapes):
    plan_for(cores=cores)
    a, b = operands(torch.float32, *shapes)
    result = route(None, (a, b), None, {})
    assert bool(torchs_products) == ("[torch] gemm" in str(lb.plan(a, b))) == (cores == 16)
    assert_product_close(result, a, b)
    assert torch.equal(result, lb.matmul(a, b))
    assert torch.equal(result, by_its_steps(None, (a, b), {}))


def test_a_long_stack_of_gram_matrices_stays_symmetric(plan_for):
    plan_for(cores=16)
    (x,) = operands(torch.float32, (100, 37, 41))
    result = lb.matmul(x, x.mT)
    assert torch.equal(result, result.mT)
    assert_product_close(result, x, x.mT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("batch", [(40,), (1, 40), (5, 8)])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 150, 33), (31, 30, 65), (70, 2, 70)])
@pytest.mark.parametrize("turned", [False, True])
def test_torchs_own_call_gives_a_shared_stack_the_same_bits(
    plan_for, dtype, batch, m, n, k, turned
):
    plan_for(cores=16)
    a, b, bias = operands(dtype, (*batch, m, k), (*batch, *(k, n)[:: (-1) ** turned]), (n,))
    b = b.mT if turned else b
    for _ in range(2):
        assert torch.equal(shortcut(None, a, b), route(None, (a, b), None, {}))
    assert_product_close(lb.matmul(a, b, bias=bias), a, b, bias=bias)
