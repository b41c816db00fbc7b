"""Plans: held, pickled, bound and cached."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.places import CUPY, FLOATS, GPU, HOST, NUMPY, TORCH, TORCH_GPU, each, each_device, fetch
from tests.products import check_matmuls

A, B = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)


@each([NUMPY, TORCH, TORCH_GPU, CUPY])
def test_a_pickled_plan_runs_on_new_operands(place):
    plan = pickle.loads(pickle.dumps(lb.plan(place.put(A), place.put(B), alpha=2)))
    assert plan.backend == ("cublas" if place.is_gpu else "blas")
    np.testing.assert_array_equal(fetch(plan(place.put(A + 1), place.put(B))), 2 * (A + 1) @ B)
    out = place.put(np.zeros((2, 4)))
    assert plan(place.put(A), place.put(B), out=out) is out
    np.testing.assert_array_equal(fetch(out), 2 * A @ B)


def test_a_plan_refuses_other_layouts():
    plan = lb.plan(A, B)
    with pytest.raises(lb.ShapeError, match=r"a is .*column-major.*plan is for"):
        plan(np.asfortranarray(A), B)
    with pytest.raises(lb.DTypeError):
        plan(A.astype("f4"), B)
    with pytest.raises(lb.OptionError, match="2 operand"):
        plan(A)
    with pytest.raises(lb.OptionError, match="pass out"):
        lb.plan(A, B, out=np.zeros((2, 4)), beta=1)(A, B)


def test_a_plan_is_immutable_explains_itself_and_holds_no_tensor():
    a = A.copy()
    plan, reference = lb.plan(a, B), weakref.ref(a)
    plan(a, B)
    del a
    gc.collect()
    assert reference() is None
    assert "transa=N transb=N m=4 n=2 k=3 lda=4 ldb=3 ldc=4" in str(plan)
    with pytest.raises(AttributeError):
        plan.backend = "kernel"


@each([NUMPY, TORCH, TORCH_GPU, CUPY])
def test_a_bound_plan_sees_new_values(place):
    a, b, out = place.put(A), place.put(B), place.put(np.zeros((2, 4)))
    run = lb.plan(a, b, out=out, beta=1).bind(a, b, out=out)
    run()
    a *= 2
    assert run() is out
    np.testing.assert_array_equal(fetch(out), 3 * A @ B)


@each([TORCH, TORCH_GPU])
def test_a_bound_plan_bumps_the_version_and_notices_moved_memory(place):
    a, b, out = place.put(A), place.put(B), place.put(np.zeros((2, 4)))
    run, version = lb.plan(a, b).bind(a, b, out=out), out._version
    run()
    assert out._version > version
    b.resize_(1000, 1000)
    with pytest.raises(lb.ExchangeError, match="b has moved"):
        run()


def test_bind_checks_overlap():
    x = torch.eye(3)
    with pytest.raises(lb.OverlapError):
        lb.plan(x, x).bind(x, x, out=x)


@each_device
def test_many_threads(device):
    places = [p for p in (GPU if device == "cuda" else HOST) if p.framework != "jax"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: check_matmuls(seed % 2, 25, places, FLOATS[2:4]), range(8)))


@each([NUMPY, TORCH_GPU, CUPY])
def test_tuning_leaves_out_untouched(place):
    rng = np.random.default_rng(0)
    values = [rng.integers(-3, 4, shape).astype("f4") for shape in ((20, 1, 12, 30), (10, 30, 8))]
    a, b, out = *map(place.put, values), place.put(np.ones((20, 10, 12, 8), "f4"))
    plan = pickle.loads(pickle.dumps(lb.plan(a, b, out=out, beta=2, tune=True)))
    assert "as measured" in str(plan)
    assert (fetch(out) == 1).all()
    np.testing.assert_array_equal(fetch(plan(a, b, out=out)), values[0] @ values[1] + 2)
