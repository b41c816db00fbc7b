"""Products of a tensor with its own transpose come out exactly symmetric or Hermitian."""

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.testing import assert_product_close
from tests.cases import random_values
from tests.described import planning_for
from tests.groups.cases import check_symmetric
from tests.places import FLOATS, JAX, NUMPY, TORCH, fetch


def test_small_results():
    for seed in range(150):
        check_symmetric(np.random.default_rng(seed), [NUMPY, TORCH], FLOATS, 30)


def test_large_results_without_a_compiler():
    with planning_for(HostModel(Machine(has_compiler=False))):
        for seed in range(12):
            check_symmetric(np.random.default_rng(seed), [NUMPY, TORCH], FLOATS, 400)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 211, 130), "float32"),
        ((140, 4200), "float32"),
        ((300, 201), "bfloat16"),
        ((200, 250), "complex64"),
    ],
)
def test_one_triangle_is_computed(shape, dtype):
    x = TORCH.put(random_values(np.random.default_rng(0), shape, dtype))
    assert "one triangle" in str(lb.plan(x, x.mH))
    result = lb.matmul(x, x.mH)
    assert torch.equal(result, result.mH)
    assert_product_close(result, x, x.mH)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("cores", [2, 9])
def test_torch_mirrors_large_results_without_a_compiler(dtype, cores):
    x = TORCH.put(random_values(np.random.default_rng(0), (700, 40), dtype))
    with planning_for(HostModel(Machine(has_compiler=False, cores=cores))):
        assert ("mirror one triangle" in str(lb.plan(x, x.mH))) == (x.itemsize == 2)
        result = lb.matmul(x, x.mH)
    assert torch.equal(result, result.mH)
    assert_product_close(result, x, x.mH)


def test_under_autograd():
    x = torch.randn(21, 19, dtype=torch.float64, requires_grad=True)
    result = lb.matmul(x, x.T)
    assert torch.equal(result, result.T)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * x.sum(0).expand_as(x))


def test_what_only_looks_symmetric():
    rng = np.random.default_rng(0)
    x, z = rng.random((260, 200)), torch.randn(200, 260, dtype=torch.complex64)
    for arguments, options in [
        ((x[:200], x[:200]), {}),
        ((x[:250], x.T), {}),
        ((x[::2], x[:130].T), {}),
        ((x[:, :100], x[:, ::2].T), {}),
        ((x, x.T), {"bias": x[:, 0]}),
        ((x, x.T), {"c": rng.random((260, 260)), "beta": 1}),
        ((z, z.mH), {"alpha": 1j}),
        (("ik,jk->i", x, x), {}),
    ]:
        function = lb.einsum if isinstance(arguments[0], str) else lb.matmul
        assert_product_close(fetch(function(*arguments, **options)), *arguments, **options)
    # A plan that was made for one tensor may be run on two.
    y = rng.random(x.shape)
    assert_product_close(lb.plan(x, x.T)(x, y.T), x, y.T)


@pytest.mark.parametrize("place", [NUMPY, TORCH, JAX], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_dense_tensors_which_take_the_shortest_paths(place, dtype):
    rng = np.random.default_rng(0)
    for m, k in [(2, 1), (5, 3), (7, 30), (21, 19), (35, 50), (75, 90), (131, 7)]:
        x = place.put(random_values(rng, (3, m, k), dtype))
        y = x[0]
        for _ in range(2):
            results = [lb.tensordot(y, y, ([0], [0])), lb.einsum("bik,bjk->bij", x, x)]
            results += [
                lb.einsum("bik,bjk->ij", x, x),
                lb.einsum("bik,bik->b", x, x)[:, None, None],
            ]
            if place is not JAX:
                results += [lb.matmul(y, y.T), lb.matmul(x.mT, x), lb.matmul(y, y.T, alpha=0.3)]
            assert all((fetch(z) == fetch(z).mT).all() for z in results)
