"""A call that the result's framework accepts gives that framework's type, shape and values."""

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum
import pytest
import torch

import layoutbridge as lb
from tests.places import CUPY, NUMPY, TORCH, TORCH_GPU, each, fetch

RNG = np.random.default_rng(0)


def integers(*shape, dtype="f8"):
    return RNG.integers(-3, 4, shape).astype(dtype)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    np.testing.assert_array_equal(fetch(ours), fetch(theirs), strict=True)


@pytest.mark.parametrize("scalar", [300, -1, 1e6, True, 2j, np.int16(300), np.float32(0.5)])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "float16", "float32"])
def test_python_scalars_promote_as_in_numpy(scalar, dtype):
    x = np.ones(2, dtype)
    assert_same(lb.einsum(",i->i", scalar, x), np.einsum(",i->i", scalar, x))
    assert_same(lb.tensordot(scalar, x, 0), np.tensordot(scalar, x, 0))


def test_a_result_without_axes_is_a_scalar_where_numpy_gives_one():
    x = integers(3, dtype="f4")
    for _ in range(2):
        assert_same(lb.matmul(x, x), np.matmul(x, x))
        assert_same(lb.einsum("i->", x), np.einsum("i->", x))
        assert_same(lb.plan(x, x).bind(x, x)(), np.matmul(x, x))
        assert_same(lb.tensordot(x, x, 1), np.tensordot(x, x, 1))
    out = np.zeros((), "f4")
    assert lb.matmul(x, x, out=out) is lb.matmul(x, x, out=(out,)) is out


@pytest.mark.parametrize("order", ["C", "F", "A", "K", "f"])
@pytest.mark.parametrize("orders", ["CC", "FF", "CF"])
@each([NUMPY, CUPY])
def test_order_lays_out_the_result(order, orders, place):
    values = [np.asarray(integers(40, 40), order=x) for x in orders]
    a, b = (place.put(x) if x.flags.c_contiguous else place.put(x.T).T for x in values)
    ours = lb.matmul(a, b, order=order)
    np.testing.assert_array_equal(fetch(ours), values[0] @ values[1])
    if order != "K":
        assert ours.strides == np.matmul(*values, order=order).strides


@pytest.mark.parametrize("casting", ["no", "equiv", "safe", "same_kind", "unsafe"])
@pytest.mark.parametrize("dtype", [None, "i4", "f4", "f8", "c16"])
@pytest.mark.parametrize("out", [None, "i8", "f4", "f8"])
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_casting_accepts_and_refuses_what_matmul_does(casting, dtype, out):
    a, b = integers(3, 4) / 2, integers(4, 2, dtype="f4")

    def run(matmul):
        return matmul(a, b, out and np.zeros((3, 2), out), dtype=dtype, casting=casting)

    try:
        expected = run(np.matmul)
    except TypeError:
        with pytest.raises(lb.DTypeError):
            run(lb.matmul)
    else:
        assert_same(run(lb.matmul), expected)
        assert_same(
            run(lambda a, b, out, **o: lb.plan(a, b, out=out, **o)(a, b, out=out)), expected
        )


@pytest.mark.parametrize(
    ("a", "b", "axes"),
    [
        ((3, 4, 5), (3, 4, 5), [(-2, -1), (-1, -2), (0, 1)]),
        ((3, 4, 5), (3, 2), [(1, 0), (0, 1), (2, 0)]),
        ((3, 4, 5), (3,), [(1, 0), 0, 0]),
        ((4,), (2, 4, 3), [(0,), (1, 0), (-1,)]),
        ((4,), (4,), [0, 0, ()]),
    ],
)
def test_axes_say_where_the_matrices_lie(a, b, axes):
    a, b = integers(*a), integers(*b)
    assert_same(lb.matmul(a, b, axes=axes), np.matmul(a, b, axes=axes))
    assert_same(lb.plan(a, b, axes=axes)(a, b), np.matmul(a, b, axes=axes))


@pytest.mark.parametrize("axes", [1, [(0, 1)], [(0, 0), (0, 1), (0, 1)], [(0, 1), (0, 2), (0, 1)]])
def test_bad_axes_are_refused(axes):
    with pytest.raises(lb.ShapeError, match="does not fit"):
        lb.matmul(np.eye(2), np.eye(2), axes=axes)


def test_an_ellipsis_left_out_of_the_output_is_summed():
    x = torch.from_numpy(integers(2, 3, 4, 5))
    assert_same(lb.einsum("n...i,n...j->nij", x, x), torch.einsum("n...i,n...j->nij", x, x))


@each([TORCH, TORCH_GPU])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8"])
@pytest.mark.parametrize("subscripts", ["ij->i", "ij->ji", "ii", "ii->i", "ij->"])
def test_torch_sums_integers_as_int64(place, dtype, subscripts):
    x = place.put(np.full((3, 3), 100).astype(dtype))
    assert_same(lb.einsum(subscripts, x), torch.einsum(subscripts, x))


@pytest.mark.parametrize(
    "dims", [1, ([2], [0]), [[1, 2], [1, 0]], torch.tensor([1]), torch.tensor([[0], [0]])], ids=str
)
def test_torchs_dims_broadcast(dims):
    a, b = torch.from_numpy(integers(2, 3, 4)), torch.from_numpy(integers(1, 3))
    assert_same(lb.tensordot(a, b, dims=dims), torch.tensordot(a, b, dims=dims))
    assert_same(lb.tensordot(a, b, dims), torch.tensordot(a, b, dims))


def test_torch_takes_its_operands_in_one_list():
    a, b = torch.from_numpy(integers(2, 3)), torch.from_numpy(integers(3, 4))
    assert_same(lb.einsum("ij,jk", [a, b]), a @ b)
    assert_same(lb.einsum("ij->ji", (a,)), a.T)
    assert_same(lb.plan("ij,jk", [a, b])(a, b), a @ b)


@pytest.mark.parametrize(
    ("precision", "ours"),
    [
        (None, "full"),
        ("highest", "full"),
        ("float32", "full"),
        ("tensorfloat32", "tf32"),
        (jax.lax.Precision.HIGHEST, "full"),
        (jax.lax.Precision.DEFAULT, "tf32"),
        (("high", "highest"), "full"),
        (jax.lax.DotAlgorithmPreset.F32_F32_F32, "full"),
        (jax.lax.DotAlgorithm("float32", "float32", "float32"), "full"),
    ],
    ids=str,
)
def test_jaxs_spellings_of_precision(precision, ours):
    x = jnp.asarray(integers(3, 3, dtype="f4"))
    assert_same(lb.matmul(x, x, precision=precision), x @ x)
    assert str(lb.plan(x, x, precision=precision)) == str(lb.plan(x, x, precision=ours))


def test_a_plan_promotes_as_jax_does():
    a, b = jnp.ones((2, 2), jnp.int32), jnp.ones((2, 2), jnp.float32)
    assert_same(lb.plan(a, b)(a, b), a @ b)
    assert_same(lb.plan(",ij", 2.0, b)(2.0, b), 2.0 * b)


def test_jaxs_preferred_element_type():
    x, wide = jnp.full((2, 2), 100, jnp.int8), {"preferred_element_type": jnp.int32}
    assert_same(lb.matmul(x, x, **wide), jnp.matmul(x, x, **wide))
    assert_same(lb.tensordot(x, x, 1, **wide), jnp.tensordot(x, x, 1, **wide))
    assert_same(jax.jit(lambda x: lb.einsum("ij,jk", x, x, **wide))(x), jnp.matmul(x, x, **wide))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lb.matmul(x, x, dtype="f4", preferred_element_type="f4"),
        lambda x: lb.tensordot(x, x, 1, dims=1),
        lambda x: lb.matmul(x, x, order="W"),
        lambda x: lb.matmul(x, x, out_sharding=jax.P()),
        lambda x: lb.matmul(x, x, casting="never"),
        lambda x: lb.matmul(x, x, colour=[]),
        lambda x: lb.einsum("ij,jk", x, x, axes=[]),
    ],
)
def test_keywords_that_contradict_or_mean_nothing(call):
    with pytest.raises(lb.OptionError):
        call(np.eye(2))


def test_keywords_that_change_nothing():
    assert_same(lb.matmul(np.eye(2), np.eye(2), subok=False, out_sharding=None), np.eye(2))


def test_keyword_tensors_may_come_in_any_order():
    x, c, bias, scale = integers(2, 2), integers(2, 2), integers(2), np.array([3.0])
    options = {"scale_b": scale, "bias": bias, "beta": 2, "c": c, "scale_a": 0.5, "alpha": 4}
    for given in (options, dict(reversed(options.items()))):
        assert_same(lb.matmul(x, x, **given), 6 * x @ x + 2 * c + bias)


CHAIN = "ij,jk,kl->il", integers(100, 2), integers(2, 100), integers(100, 2)
# Left to right, the intermediate is 100 × 100. From the right it is 2 × 2.
WASTEFUL = 100 * 100 * 8


@pytest.mark.parametrize("optimize", [True, False, None, "greedy", "auto-hq", ("optimal", 10)])
def test_a_strategy_leaves_the_order_to_us(optimize):
    assert lb.plan(*CHAIN, optimize=optimize).scratch_bytes < WASTEFUL
    assert_same(lb.einsum(*CHAIN, optimize=optimize), np.einsum(*CHAIN))


def test_a_path_or_a_tree_is_followed():
    import cotengra

    path = [(0, 1), (0, 1)]
    tree = cotengra.einsum_tree(CHAIN[0], *(x.shape for x in CHAIN[1:]), optimize=path)
    for optimize in (
        path,
        ["einsum_path", *path],
        opt_einsum.contract_path(*CHAIN, optimize=path)[0],
        tree,
    ):
        assert lb.plan(*CHAIN, optimize=optimize).scratch_bytes >= WASTEFUL
        assert_same(lb.einsum(*CHAIN, optimize=optimize), np.einsum(*CHAIN))


@pytest.mark.parametrize(
    ("path", "wasteful"),
    [
        ([(0, 1), (0, 2), (0, 1)], True),
        ([(2, 3), (0, 1), (0, 1)], False),
        ([(1,), (0, 1, 2, 3)], False),
    ],
)
def test_a_path_counts_scalar_operands(path, wasteful):
    arguments = "ij,,jk,kl->il", CHAIN[1], 2.0, *CHAIN[2:]
    assert (lb.plan(*arguments, optimize=path).scratch_bytes >= WASTEFUL) == wasteful
    assert_same(lb.einsum(*arguments, optimize=path), np.einsum(*arguments))


@pytest.mark.parametrize(
    "optimize", ["quick", 3, [0, 1], [(0, 1)], [(0, 3), (0, 1)], [(0, 0), (0, 1)], {}, len], ids=str
)
def test_anything_else_in_optimize_is_refused(optimize):
    for function in (lb.einsum, lb.plan):
        with pytest.raises(lb.OptionError, match="optimize="):
            function(*CHAIN, optimize=optimize)


def test_our_order_keeps_intermediates_small():
    x = np.empty((500, 500))
    assert lb.plan("ij,jk,kl,jk->il", x, x, x, x).scratch_bytes <= 3 * x.nbytes
    # An operator between two matrix product states: left to right, no intermediate passes 200 kB.
    arguments = []
    for at in range(0, 150, 5):
        state = np.empty((32, 2, 32))
        arguments += [state, [at, at + 3, at + 5], state, [at + 2, at + 4, at + 7]]
        arguments += [np.empty((5, 2, 2, 5)), [at + 1, at + 3, at + 4, at + 6]]
    assert lb.plan(*arguments, []).scratch_bytes < 32 << 20
