"""JAX's promotion, weak types and keywords, alike eagerly and under jit."""

from functools import partial
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import layoutbridge as lb
from tests.places import JAX, JAX_GPU, each

pytestmark = pytest.mark.usefixtures("jax_device")

TYPES = ["bool", "uint8", "int8", "uint32", "int32", "bfloat16", "float16", "float32", "complex64"]


@pytest.fixture(params=[False, True], ids=["32-bit", "64-bit"])
def either_width(request):
    with jax.enable_x64(request.param):
        yield


def assert_same(ours, theirs):
    assert (ours.dtype, ours.weak_type) == (theirs.dtype, theirs.weak_type)
    np.testing.assert_array_equal(ours, theirs)


def assert_like_jax(call, cases):
    """All cases make one program, as each costs a compilation."""

    def run(xp, cases):
        return [call(xp, *operands) for operands in cases]

    theirs = jax.jit(partial(run, jnp))(cases)
    jax.tree.map(assert_same, run(lb, cases), theirs)
    jax.tree.map(assert_same, jax.jit(partial(run, lb))(cases), theirs)


def small(dtype):
    return jnp.asarray(np.arange(4).reshape(2, 2).astype(dtype))


def matmul(xp, a, b):
    return xp.matmul(a, b)


@each([JAX, JAX_GPU])
@pytest.mark.usefixtures("either_width", "either_way")
def test_mixed_types(place):
    assert_like_jax(matmul, [(small(a), small(b)) for a, b in combinations(TYPES, 2)])


@each([JAX, JAX_GPU])
@pytest.mark.usefixtures("either_width", "either_way")
def test_weak_arrays(place):
    weak = [jnp.full((2, 2), value) for value in (100, 0.5)]
    strong = [small(dtype) for dtype in ("bool", int, "bfloat16", "float32")]
    assert_like_jax(matmul, [(a, b) for a in weak for b in weak + strong])


@pytest.mark.usefixtures("either_width", "either_way")
@pytest.mark.parametrize("scalar", [True, 3, 0.5, np.float16(2), np.float64(0.5), np.int8(3)])
def test_scalars(scalar):
    cases = [(small(dtype),) for dtype in ("bool", int, "bfloat16", "float32")]
    assert_like_jax(lambda xp, x: xp.einsum(",ij->ji", scalar, x), cases)


@pytest.mark.usefixtures("either_width")
def test_numpy_operands():
    cases = [(small("float32"),), (small("int8"),)]
    for dtype in ("int64", "float64"):
        assert_like_jax(lambda xp, x, w=np.eye(2, dtype=dtype): xp.matmul(x, w), cases)  # noqa: B008


@pytest.mark.usefixtures("either_way")
def test_keywords():
    def call(xp, a, b):
        return (
            xp.matmul(a, b, preferred_element_type=jnp.float32),
            xp.tensordot(a, b, axes=1, precision=jax.lax.Precision.HIGHEST),
            xp.einsum("ij,jk,kl", a, b, a, precision="default", optimize=[(1, 2), (0, 1)]),
        )

    assert_like_jax(call, [(small(dtype), small(dtype)) for dtype in ("int8", "bfloat16")])


@pytest.mark.usefixtures("either_width", "either_way")
def test_a_gradient_beside_integers():
    counts, x = small("int32"), small("float32")
    assert_same(*(jax.grad(lambda x, xp=xp: xp.matmul(counts, x).sum())(x) for xp in (lb, jnp)))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.usefixtures("either_way")
def test_a_weak_integer_wraps_to_a_narrow_one(dtype):
    a, b = jnp.full((2, 2), 100), small(dtype)
    for function in (lb.matmul, jax.jit(lb.matmul)):
        assert_same(function(a, b), a.astype(dtype) @ b)


def test_another_frameworks_result_follows_its_rules():
    assert lb.matmul(small("int32"), small("float32"), like="numpy").dtype == "float64"
