"""A compiled program starts our CPU kernels by itself, and gets what a direct call gets."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.integrations.jax import handler
from layoutbridge.testing import assert_product_close
from tests.cases import random_values
from tests.test_package import python

pytestmark = pytest.mark.usefixtures("jax_device")
on_kernels = partial(lb.einsum, backend="kernel")


def targets(function, *arrays):
    text = jax.jit(function).lower(*arrays).as_text()
    return [name for name in (handler.TARGET, "callback") if name in text]


def values(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [random_values(rng, shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtype"),
    [
        ("bij,bjk->bik", [(5000, 3, 4), (5000, 4, 2)], "float32"),
        ("abcd,ebd->aec", [(20, 9, 31, 7), (13, 9, 7)], "complex64"),
        ("ni,nj->ij", [(90_000, 4), (90_000, 3)], "float64"),
        ("ab,bc,cd->ad", [(9, 30), (30, 17), (17, 5)], "float32"),
        ("nij,njk,nkl->nil", [(60_000, 4, 4)] * 3, "float32"),
        ("abc->cab", [(11, 12, 13)], "int32"),
    ],
    ids=["batch", "permuted", "split", "chain", "fused", "copy"],
)
def test_same_bits_as_a_direct_call(subscripts, shapes, dtype):
    arrays, function = values(*shapes, dtype=dtype), partial(on_kernels, subscripts)
    assert targets(function, *arrays) == [handler.TARGET]
    result = jax.jit(function)(*arrays)
    assert_product_close(result, subscripts, *arrays)
    np.testing.assert_array_equal(result, function(*arrays))


@pytest.mark.parametrize("alpha", [0.5, -3])
def test_scalars_and_the_tensors_of_options(alpha):
    def layer(bias, x, c, w):
        return on_kernels("ij,kj", x, w, alpha=alpha, beta=2, c=c, bias=bias, activation="relu")

    arrays = values((9,), (40, 21), (40, 9), (9, 21))
    assert targets(layer, *arrays) == [handler.TARGET]
    np.testing.assert_array_equal(jax.jit(layer)(*arrays), layer(*arrays))


def test_work_that_a_rule_gives_to_blas_takes_a_kernel_that_gains():
    q, k = values((16, 16, 8), (16, 64, 16, 8))
    function = partial(lb.einsum, "bhd,bthd->bht")
    assert lb.plan("bhd,bthd->bht", q, k).backend == "blas"
    assert targets(function, q, k) == [handler.TARGET]
    assert_product_close(jax.jit(function)(q, k), "bhd,bthd->bht", q, k)
    assert targets(function, q[:1], k[:1]) == []


def test_what_needs_python_calls_back(monkeypatch):
    arrays, function = values((7, 6), (6, 5)), partial(on_kernels, "ij,jk")
    assert targets(partial(lb.matmul, backend="blas"), *arrays) == ["callback"]
    assert targets(partial(function, progress=float), *arrays) == ["callback"]
    with lb.trace(quiet=True):
        assert targets(function, *arrays) == ["callback"]
    monkeypatch.setattr(handler, "_BUDGET_BYTES", -1)
    assert targets(function, *arrays) == ["callback"]


def test_programs_run_side_by_side_and_outlive_their_functions():
    x, y = values((20_000, 4, 4), (20_000, 4, 4))
    function = jax.jit(partial(on_kernels, "bij,bjk->bik"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale, f=function: f(x * scale, y), [1, 2, 4, 8] * 4))
    del function
    gc.collect()
    for result, scale in zip(results, [1, 2, 4, 8] * 4, strict=True):
        np.testing.assert_array_equal(result, results[0] * scale)


def test_a_plan_of_another_process_is_named_in_an_error():
    (x,) = values((4, 4))
    targets(partial(on_kernels, "ij->ji"), x)
    call = jax.ffi.ffi_call(handler.TARGET, (jax.typeof(x),) * 2)
    with pytest.raises(Exception, match="plan of another process"):
        jax.block_until_ready(call(x, key=np.int64(1)))


def test_helpers_flush_subnormals_only_for_a_caller_that_does():
    """Threads inherit that mode, and here a callback on XLA's thread starts them."""
    code = """
import jax, numpy as np, layoutbridge as lb
x, y = np.full((2, 30_000, 8, 8), 1e-20, "float32")
with lb.options(backend="kernel"):
    with lb.trace(quiet=True):
        called_back = jax.jit(lb.matmul)(x, y).block_until_ready()
    assert all(lb.matmul(x, y).all() for _ in range(5))
    assert len(np.unique([called_back, jax.jit(lb.matmul)(x, y)])) == 1
"""
    python("-c", f"import os; os.environ['JAX_PLATFORMS'] = 'cpu'{code}")
