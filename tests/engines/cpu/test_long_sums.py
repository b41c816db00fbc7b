"""No route adds a long sum term by term. Equal terms make every rounding err the same way."""

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.engines.cpu.blas.sums import add_into, total
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from tests.described import planning_for

LONG = 1_000_003
# One after another, a million tenths come out 1% too large in float32.
SUMS = [("kj->j", 3), ("jk->j", 3), ("kj->", 2), ("akj->j", 2), ("kj->j", 20)]
PRODUCTS = ["kj,k->j", "jk,k->j", "k,k->", "ki,kj->ij", "ik,jk->ij", "kj,kj->j"]
ROUTES = pytest.mark.parametrize(
    ("backend", "cores", "wrap"),
    [
        ("blas", 2, np.asarray),
        ("blas", 2, torch.from_numpy),
        ("kernel", 1, np.asarray),
        ("kernel", 16, np.asarray),
    ],
    ids=["numpy", "torch", "one core", "many cores"],
)


def tenths(term, width, dtype):
    shape = [{"k": LONG, "a": 2}.get(label, width) for label in term]
    return np.full(shape, 0.1, dtype)


@ROUTES
@pytest.mark.parametrize(("subscripts", "width"), SUMS)
def test_sums(backend, cores, wrap, subscripts, width):
    x = tenths(subscripts.partition("->")[0], width, "f4")
    with planning_for(HostModel(Machine(cores))):
        result = np.asarray(lb.einsum(subscripts, wrap(x), backend=backend))
    np.testing.assert_allclose(result, 0.1 * x.size / result.size, rtol=1e-5)


@ROUTES
@pytest.mark.parametrize("subscripts", PRODUCTS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_products(backend, cores, wrap, subscripts, dtype):
    a, b = (tenths(term, 2, dtype) for term in subscripts.partition("->")[0].split(","))
    wide = np.promote_types(dtype, "f4")
    with planning_for(HostModel(Machine(cores))):
        result = lb.einsum(subscripts, wrap(a), wrap(b), backend=backend, dtype=wide)
    exact = float(a.flat[0]) ** 2 * LONG
    np.testing.assert_allclose(np.asarray(result), exact, rtol=600 * np.finfo(wide).eps)


@ROUTES
@pytest.mark.parametrize("terms", [100, 4096, 100_003])
def test_dot_products_of_columns(backend, cores, wrap, terms):
    a, b = (np.full((terms, 24), 0.1, "f4") * np.arange(1, 25, dtype="f4") for _ in "ab")
    with planning_for(HostModel(Machine(cores))):
        plan = lb.plan("kj,kj->j", wrap(a), wrap(b), backend=backend)
        results = plan(wrap(a), wrap(b)), lb.einsum("kj,kj->j", wrap(a), wrap(b))
    assert plan.copied_bytes == 0
    for result in results:
        np.testing.assert_allclose(np.asarray(result), terms * a[0].astype("f8") ** 2, rtol=1e-4)


@pytest.mark.parametrize("backend", ["blas", "kernel"])
def test_an_infinite_term_stays_infinite(backend):
    x = np.ones((LONG, 2), "f4")
    x[5, 0] = np.inf
    with planning_for(HostModel(Machine(1))):
        np.testing.assert_array_equal(lb.einsum("kj->j", x, backend=backend), [np.inf, LONG])


@pytest.mark.parametrize("seed", range(20))
def test_every_term_is_added_once(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(9, size=rng.choice([1, 5, 33, 70], 3)).astype("f8")
    x = x.transpose(rng.permutation(3))[::-1]
    axes = tuple(rng.permutation(3)[: rng.integers(1, 4)])
    np.testing.assert_array_equal(total(x, axes, x.dtype), x.sum(axes, keepdims=True))
    count, result = int(rng.integers(2100)), np.zeros(1)
    add_into(result, np.arange(count + 1.0))
    assert result == count * (count + 1) / 2


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize("length", [16, 33, 256, 257, 1031, 70_001])
@pytest.mark.parametrize("axes", [(2,), (0, 2), (1, 2), (0, 1, 2)])
def test_every_term_of_a_row_is_added_once(dtype, length, axes):
    shape = 3, 50_000 // length + 1, length + 2
    x = np.random.default_rng(0).integers(9, size=shape).astype(dtype)[..., :length]
    for rows in (x, x[..., ::-1]):
        np.testing.assert_array_equal(total(rows, axes, x.dtype), rows.sum(axes, keepdims=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("subscripts", ["k->", "ak->a", "ka->a", "akb->ba", "kaj->a", "akbj->ab"])
def test_no_partial_sum_of_torchs_halves_is_rounded(dtype, subscripts):
    term, rng = subscripts.partition("->")[0], np.random.default_rng(0)
    shape = [{"k": 70_000}.get(label, 3) for label in term]
    x = torch.from_numpy(rng.integers(100, 120, shape)).to(dtype)
    first, second = x.chunk(2, term.index("k"))
    second.copy_(-first)
    with planning_for(HostModel(Machine(4, has_compiler=False))):
        plan, result = lb.plan(subscripts, x), lb.einsum(subscripts, x)
    assert not result.any()
    assert ("[torch] sum" in str(plan)) == (len(term) > 1 and "j" not in term)
