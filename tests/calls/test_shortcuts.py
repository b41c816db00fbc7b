"""Each shortcut gives the very bits of the general path, or leaves the call to it."""

from contextlib import nullcontext
from unittest.mock import patch

import jax
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import layoutbridge as lb
from layoutbridge.calls import cache, fast, integration
from layoutbridge.calls.entry import route
from layoutbridge.exchange import registry
from layoutbridge.testing import assert_product_close
from tests.calls.test_by_rule import network
from tests.calls.test_fast import bits
from tests.cases import pick

FRAMEWORKS = pytest.mark.parametrize("put", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])


def dense(rng, shape, dtype):
    """With its axes in any order, and any stride where the extent is 1."""
    order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
    values = rng.standard_normal((2, *[shape[axis] for axis in order]))
    values = values[0] + 1j * values[1] if "complex" in dtype else values[0]
    x = np.array(values, dtype).transpose(np.argsort(order))
    odd = pick(rng, [None, None, 0, x.itemsize, 99 * x.itemsize])
    strides = [
        odd if n == 1 and odd is not None else s for n, s in zip(shape, x.strides, strict=True)
    ]
    return np.lib.stride_tricks.as_strided(x, shape, strides)


def shortcut(form, a, b, bias=None):
    return fast.SHORTCUTS[type(a)](form, a, b, bias)


@pytest.mark.parametrize(
    "put", [np.asarray, torch.from_numpy, jax.device_put], ids=["numpy", "torch", "jax"]
)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_dense_pairs(put, dtype):
    served = 0
    for case in range(500):
        rng = np.random.default_rng(case)
        form, shapes = network(rng)
        if len(shapes) == 2:
            a, b = (put(dense(rng, shape, dtype)) for shape in shapes)
            if (result := shortcut(form, a, b)) is not None:
                served += 1
                general = route(form, (a, b), None, {})
                assert (type(result), bits(result)) == (type(general), bits(general))
                assert np.asarray(result).flags.c_contiguous
    assert served > 200


@FRAMEWORKS
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_matrices_and_layers_are_equal_on_every_path(put, dtype):
    for case in range(120):
        rng = np.random.default_rng(case)
        m, n, k = (pick(rng, [1, 2, 7, 33, 64, 500][: 5 + (x == "k")]) for x in "mnk")
        rows = (*pick(rng, [(), (), (1,), (3,)]), m)
        a, b, bias = (put(dense(rng, shape, dtype)) for shape in ((*rows, k), (k, n), (n,)))
        options = {"bias": bias} if case % 2 else {}
        general = route(None, (a, b), None, options)
        assert_product_close(general, a, b, **options)
        for _ in range(2):
            assert bits(lb.matmul(a, b, **options)) == bits(general)
        if min(m, n, k) > 1 and "by rule" in str(lb.plan(a, b)):
            out = put(np.empty(general.shape, dtype))
            assert bits(lb.matmul(a, b, out, **options)) == bits(general)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_padded_matrices_of_torch(dtype):
    served = 0
    for case in range(60):
        rng = np.random.default_rng(case)
        m, n, k = (pick(rng, [1, 70, 90, 130]) for _ in "mnk")
        a, b = (
            torch.from_numpy(dense(rng, (rows + 3, columns + 2), dtype))[:rows, :columns]
            for rows, columns in ((m, k), (k, n))
        )
        bias = torch.from_numpy(dense(rng, (n,), dtype)) if case % 2 else None
        if (result := shortcut(None, a, b, bias)) is not None:
            served += 1
            general = route(None, (a, b), None, {} if bias is None else {"bias": bias})
            assert (result.stride(), bits(result)) == (general.stride(), bits(general))
    assert served > 15


@FRAMEWORKS
def test_operands_at_one_address(put):
    for n in (3, 8, 40):
        x = put(np.random.default_rng(n).standard_normal((n, n)))
        for other in (x, x[...], x.T):
            assert bits(lb.matmul(x, other)) == bits(route(None, (x, other), None, {}))


@FRAMEWORKS
def test_new_shapes_leave_nothing_prepared(put):
    cache.clear()
    for n in range(2, 60):
        a, b = put(np.ones((3, n, 4))), put(np.ones((5, n)))
        np.testing.assert_array_equal(lb.tensordot(a, b, ([1], [1])), np.full((3, 4, 5), n))
        with pytest.raises(lb.ShapeError):
            lb.tensordot(a, put(np.ones((5, n + 1))), ([1], [1]))
    assert not cache.PREPARED


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **keywords or {})


def freed(x):
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("slot", range(3))
@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.double,
        torch.Tensor.to_sparse,
        torch._neg_view,
        freed,
        lambda x: torch.nested.nested_tensor([x, x]),
        lambda x: x.to("meta"),
        lambda x: x[:1].expand(x.shape),
        lambda x: torch.frombuffer(bytearray(99), dtype=x.dtype, count=x.numel(), offset=1).view_as(
            x
        ),
    ],
)
def test_a_known_shape_is_declined_for_other_tensors(slot, change):
    tensors = [torch.ones(2, 3), torch.ones(3, 4), torch.ones(4)]
    for _ in range(2):
        assert shortcut(None, *tensors) is not None
    tensors[slot] = change(tensors[slot])
    assert shortcut(None, *tensors) is None


def test_a_known_shape_is_declined_in_other_states():
    a, b, seen = torch.ones(2, 3), torch.ones(3, 4), []

    def ask(x):
        seen.append(shortcut(None, a, b))
        return x.sum()

    for context in (nullcontext(), torch.autocast("cpu", torch.bfloat16)):
        with context:
            assert {shortcut(None, a, b).dtype for _ in range(3)} == {(a @ b).dtype}
    for context in (
        Watching(),
        torch.autocast("cpu", torch.float16),
        torch.autograd.profiler.profile(),
    ):
        with context:
            ask(a)
    torch.vmap(ask)(a)
    torch.func.grad(ask)(a)
    assert seen == [None] * 5


def test_a_known_weight_follows_its_layout_and_subscripts():
    a, b = torch.randn(3, 3), torch.randn(3, 3)
    for other in (b, b.T, b[:, :1], b, b.view(9)[:3]):
        for _ in range(3):
            assert_product_close(lb.matmul(a, other), a, other)
    for form in ("ik,kj->ij", "ik,jk->ij", "ik,kj->ji", "ik,kj->ij") * 3:
        for _ in range(3):
            assert_product_close(lb.einsum(form, a, b), form, a, b)


def test_a_known_weight_is_followed_by_torchs_tools():
    a, b = torch.ones(2, 3), torch.ones(3, 4)
    for _ in range(3):
        lb.matmul(a, b)
    with FlopCounterMode(display=False) as counter:
        lb.matmul(a, b)
    assert counter.get_total_flops() == 48
    with forward_ad.dual_level():
        result = lb.matmul(forward_ad.make_dual(a, 2 * a), b)
        assert (forward_ad.unpack_dual(result).tangent == 6).all()
    assert (make_fx(lambda x, y: lb.matmul(x, y))(a, b)(2 * a, b) == 6).all()


def test_a_known_shape_stays_exact_when_torch_may_round():
    a, b = torch.full((64, 64), 1 + 2**-12), torch.eye(64)
    for _ in range(2):
        assert torch.equal(lb.matmul(a, b), a)
    flags = torch.backends.mkldnn.matmul
    before, flags.fp32_precision = flags.fp32_precision, "bf16"
    try:
        with patch.object(torch, "mm", side_effect=AssertionError):
            assert torch.equal(lb.matmul(a, b), a)
            assert torch.equal(lb.matmul(a, b, bias=b[0]), a + b[0])
    finally:
        flags.fp32_precision = before


def test_only_small_products_get_torchs_derivatives():
    small, large = (torch.ones(n, 128, requires_grad=True) for n in (2, 4200))
    weight = torch.ones(128, 120)
    assert shortcut(None, small, weight).requires_grad
    with torch.no_grad():
        assert not lb.matmul(large, weight).requires_grad
    assert shortcut(None, large, weight) is None
    assert lb.tensordot(small, weight.T, ([1], [1])).requires_grad


def test_jax_arrays_that_need_the_general_path():
    x, gone, weak = jax.numpy.ones((2, 2)), jax.numpy.ones((2, 2)), jax.numpy.full((2, 2), 1.0)
    gone.delete()
    for other in (gone, weak, x.astype("bfloat16"), x.astype("float32"), np.eye(2)):
        assert shortcut(None, x, other) is None
    with jax.enable_x64(False):
        assert shortcut(None, x, x) is None
    assert shortcut(None, x, x).dtype == "float64"


def test_an_integration_for_a_plain_class_comes_first():
    class Taking(lb.Integration):
        def call(self, form, operands, out, options):
            return "taken"

    x = np.eye(2)
    lb.matmul(x, x)
    with patch.dict(integration._registered):
        lb.register_integration(np.ndarray, Taking())
        result = lb.matmul(x, x)
    registry.note_registered(np.ndarray)
    registry.REGISTERED.remove(np.ndarray)
    assert result == "taken"
