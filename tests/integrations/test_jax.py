"""Our calls under jit, grad and vmap, against jax.numpy's."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import layoutbridge as lb
from tests.differentiable import CASES, EPILOGUES, each_case, each_type
from tests.places import JAX, JAX_GPU, each
from tests.test_package import python

pytestmark = pytest.mark.usefixtures("jax_device")


def arrays(shapes, dtype="float64", place=JAX):
    rng = np.random.default_rng(0)
    draws = (rng.normal(size=(2, *shape)) for shape in shapes)
    return [place.put((x + 1j * y if "complex" in dtype else x).astype(dtype)) for x, y in draws]


def with_gradients(function, tensors):
    def both(*tensors):
        result, pull = jax.vjp(function, *tensors)
        return result, pull(jnp.cos(result))

    return jax.jit(both)(*tensors)


def assert_close(ours, theirs, tolerance=1e-10):
    check = partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance, strict=True)
    jax.tree.map(check, ours, theirs)


def assert_like_jax(call, tensors):
    assert_close(*(with_gradients(partial(call, xp), tensors) for xp in (lb, jnp)))


@each_case
@pytest.mark.usefixtures("either_way")
def test_values_and_gradients(case):
    assert_like_jax(case.call, arrays(case.shapes, "complex128"))


@each_type
@each([JAX, JAX_GPU])
@pytest.mark.parametrize("name", ["conjugated", "broadcast"])
@pytest.mark.usefixtures("our_plans")
def test_check_grads(name, dtype, place):
    tensors = arrays(CASES[name].shapes, dtype, place)
    check_grads(jax.jit(partial(CASES[name].call, lb)), tensors, order=1 if place.is_gpu else 2)


def test_derivatives_without_jit():
    a, b, c = arrays([(3, 4), (4, 5), (5,)], "complex128")
    call = partial(lb.matmul, alpha=0.5 - 2j, beta=3j)
    check_grads(lambda a, b, c: call(a, b, c=c), (a.real, b, c), order=1)
    with jax.disable_jit():
        assert_close(jax.jvp(lambda a: call(a, b, c=c), (a,), (a,))[1], (0.5 - 2j) * a @ b)


@each([JAX, JAX_GPU])
@pytest.mark.parametrize("activation", EPILOGUES)
@pytest.mark.usefixtures("either_way")
def test_bias_and_activation(activation, place):
    def call(xp, a, b, c, bias):
        if xp is lb:
            return lb.matmul(a, b.T, beta=2, c=c, bias=bias, activation=activation)
        return getattr(jax.nn, activation or "identity")(a @ b.T + 2 * c + bias)

    tensors = arrays([(2, 3, 4), (5, 4), (3, 5), (5,)], place=place)
    assert_close(jax.jit(partial(call, lb))(*tensors), call(jnp, *tensors))
    assert_like_jax(call, tensors)
    tensors[3] = jnp.stack([tensors[3], -tensors[3]], 1)
    mapped = (jax.vmap(partial(call, xp), (None, None, None, 1)) for xp in (lb, jnp))
    assert_close(*(function(*tensors) for function in mapped))


@each([JAX, JAX_GPU])
@pytest.mark.usefixtures("either_way")
def test_scales_under_jit_and_grad(place):
    def call(xp, a, b, scale, bias):
        if xp is lb:
            return lb.matmul(a, b, scale_a=3, scale_b=scale, bias=bias)
        return 3 * scale * (a @ b) + bias

    assert_like_jax(call, arrays([(3, 4), (4, 5), (1,), (5,)], place=place))
    narrow = place.put(np.full((32, 32), 0.5, "float8_e4m3fn"))
    ours = jax.jit(lambda x, s: lb.matmul(x, x.T, scale_a=s, dtype="bfloat16"))
    assert (ours(narrow, place.put(np.float32(2))) == 16).all()


@pytest.mark.parametrize("mapped", [(0, None), (None, 2), (1, 0)])
@pytest.mark.usefixtures("either_way")
def test_vmap(mapped):
    pairs = zip(arrays([(2, 3, 4), (4, 5)]), mapped, strict=True)
    tensors = [x if at is None else jnp.stack([x, x * x, -x], at) for x, at in pairs]
    assert_like_jax(lambda xp, a, b: jax.vmap(xp.matmul, mapped)(a, b), tensors)


@pytest.mark.usefixtures("either_way")
def test_hessian_scan_and_remat():
    def loss(xp, w):
        step = jax.checkpoint(lambda x, _: (jnp.tanh(xp.matmul(x, w)), None))
        return jax.lax.scan(step, w[0], length=3)[0].sum()

    (w,) = arrays([(3, 3)])
    assert_close(*(jax.jit(jax.hessian(partial(loss, xp)))(w) for xp in (lb, jnp)))


@pytest.mark.usefixtures("either_way")
def test_constants_scalars_and_integers():
    (x,), constant = arrays([(4, 5)], "float32"), np.arange(12, dtype="i1").reshape(3, 4)
    ours = with_gradients(lambda x: lb.einsum("ik,kj,", constant, x, 0.5), [x])
    assert_close(ours, with_gradients(lambda x: constant @ x / 2, [x]), 1e-4)
    assert jax.jit(lambda s: lb.einsum("ij,", x, s))(2.0).dtype == "float32"
    product = jax.jit(partial(lb.matmul, dtype="int32"))(constant * 10, constant.T)
    assert_close(product, (constant.astype("i4") * 10) @ constant.T)
    assert jax.jit(lb.matmul)(jnp.ones((2, 0)), jnp.ones((0, 3))).tolist() == [[0] * 3] * 2


@each([JAX, JAX_GPU])
def test_nothing_is_copied_and_no_transpose_is_left_to_xla(place):
    def both(q, k):
        result, pull = jax.vjp(partial(CASES["transposed"].call, lb), q, k)
        return pull(result)

    tensors = arrays([(64, 32), (48, 64)], "float32", place)
    forward = jax.jit(partial(CASES["heads"].call, lb))
    with lb.options(copy=False):
        program = forward.lower(*arrays(CASES["heads"].shapes, place=place)).compile().as_text()
    assert " transpose(" not in program and " copy(" not in program
    with lb.trace(quiet=True) as calls:
        jax.block_until_ready(jax.jit(both)(*tensors))
    assert sorted(call.site.gradient for call in calls) == [False, True, True]
    assert {call.site.filename for call in calls} == {CASES["transposed"].call.__code__.co_filename}
    assert calls.copied_bytes == 0


@each([JAX, JAX_GPU])
@pytest.mark.parametrize("pooled", [True, False])
def test_eager_results_can_be_chained_and_donated(place, pooled, monkeypatch):
    if place.is_gpu and not pooled:
        monkeypatch.setattr("layoutbridge.cuda.pool.RETAINED_BYTES", 0)
    start, shift = np.arange(7700.0).reshape(700, 11), np.roll(np.eye(11), 1, axis=1)
    x, increment = place.put(start), jax.jit(lambda x: x + 1, donate_argnums=0)
    for _ in range(40):
        x = increment(lb.matmul(x, place.put(shift)))
        # This would land in the donated memory if that had been freed.
        lb.matmul(x, place.put(0 * shift))
    np.testing.assert_array_equal(x, np.roll(start + 40, 40, axis=1))
    assert x.devices() == place.put(start).devices()
    x.delete()
    with pytest.raises(lb.ExchangeError, match="deleted"):
        lb.matmul(x, place.put(shift))


@pytest.mark.gpu
def test_eager_results_return_to_the_pool_from_any_thread():
    from layoutbridge.cuda.driver import check, cu
    from layoutbridge.cuda.pool import _pool

    def in_use():
        attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        return int(check(cu.cuMemPoolGetAttribute(_pool(0), attribute)))

    x = JAX_GPU.put(np.ones((128, 128), "f4"))
    results = [lb.matmul(x, x) for _ in range(200)]
    assert all((np.array(result) == 128).all() for result in results[::2])
    left, deadline = in_use() - 195 * x.nbytes, time.monotonic() + 10
    with ThreadPoolExecutor(1) as pool:
        pool.submit(results.clear).result()
    while in_use() > left and time.monotonic() < deadline:
        lb.matmul(x, x).block_until_ready()
    assert in_use() <= left


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.usefixtures("our_plans")
def test_products_are_ordered_among_xlas_own_kernels(dtype):
    def chain(x, shift):
        for _ in range(8):
            x = lb.matmul(x + 1, shift)
        return x

    start = np.arange(2048 * 2048).reshape(2048, 2048) % 101
    shift = jnp.roll(jnp.eye(2048, dtype=dtype), 1, axis=1)
    result = jax.jit(chain)(jnp.asarray(start, dtype), shift)
    np.testing.assert_array_equal(np.asarray(result).astype(int), np.roll(start + 8, 8, axis=1))


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (lb.ExchangeError, {"like": "numpy"}),
        (lb.ExchangeError, {"out": np.zeros((2, 2))}),
        (lb.ShapeError, {"c": np.zeros(3), "beta": 1}),
        (lb.CopyRequiredError, {"dtype": "float32", "copy": False, "backend": "blas"}),
        (lb.BackendError, {"backend": "cublas"}),
        (lb.OptionError, {"stream": 0}),
    ],
)
def test_refusals_under_jit_are_our_errors(error, options):
    with pytest.raises(error):
        jax.jit(lambda x: lb.matmul(x, x, **options))(jnp.eye(2))


def test_defaults_neither_miss_a_jitted_function_nor_stay_in_it():
    function, x = jax.jit(lambda x: lb.matmul(x, x)), jnp.eye(2)
    assert function(x).dtype == "float64"
    with lb.options(dtype="float32"):
        assert function(x).dtype == "float32"
    assert function(x).dtype == "float64"


def test_python_may_exit_with_products_still_queued():
    code = """import jax, layoutbridge as lb
jax.config.update("jax_platforms", "cpu")
x = jax.numpy.ones((1000, 1000))
slow, ours = jax.jit(lambda x: x @ x @ x), jax.jit(lambda x: lb.matmul(x, x, copy=False))
for _ in range(4):
    ours(slow(x))
print("queued")"""
    assert python("-c", code) == "queued\n"


def test_a_foreign_operand_may_change_before_a_pullback():
    foreign, w = np.full((1, 1), 5.0), jnp.ones((1, 1))
    with lb.trace(quiet=True) as calls:
        result, pull = jax.vjp(lambda w: lb.matmul(w, foreign), w)
        result.block_until_ready()
    foreign *= 7
    assert pull(w)[0].item() == 5
    assert calls.copied_bytes == foreign.nbytes
    function = jax.grad(lambda w: lb.matmul(w, foreign, copy=False).sum())
    with pytest.raises(lb.CopyRequiredError):
        function(w)
    assert jax.jit(function)(w).item() == 35
