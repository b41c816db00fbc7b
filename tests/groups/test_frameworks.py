"""Grouped products under torch's and JAX's derivatives, transformations and compilers."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge import gather_matmul, grouped_matmul, ragged_matmul
from layoutbridge.testing import assert_groups_close
from tests.cases import random_values
from tests.places import each_device

SIZES, INDEX = [2, 0, 4], [2, 0, 2, 2, 0, 0, 2]
# Each form's function, its shapes of a and b, and its groups. The last row or term is in none.
FORMS = {
    "rows": (ragged_matmul, (7, 4), (3, 4, 5), SIZES),
    "terms": (ragged_matmul, (4, 7), (7, 5), SIZES),
    "index": (gather_matmul, (7, 4), (3, 4, 5), INDEX),
}
each_form = pytest.mark.parametrize("form", FORMS)


def operands(form, types=("float64", "float64")):
    rng = np.random.default_rng(0)
    return [random_values(rng, *x) for x in zip(FORMS[form][1:3], types, strict=True)]


def dense(xp, form, a, b):
    """The same product from a table of which row or term is in which group."""
    member = np.eye(4)[INDEX if form == "index" else [0, 0, 2, 2, 2, 2, 3], :3]
    member = xp.asarray(member, dtype=a.dtype, **{"device": a.device} if xp is torch else {})
    return xp.einsum("kg,mk,kn->gmn" if form == "terms" else "mg,mk,gkn->mn", member, a, b)


def leaves(form, device="cpu", types=("float64", "float64")):
    return [torch.tensor(x, device=device, requires_grad=True) for x in operands(form, types)]


@each_device
@each_form
@pytest.mark.parametrize(
    "types", [("float64",) * 2, ("complex128",) * 2, ("float64", "complex128")]
)
def test_torch_derivatives(form, types, device):
    function, *_, groups = FORMS[form]
    groups = torch.tensor(groups, device=device)
    arguments = (lambda a, b: function(a, b, groups)), leaves(form, device, types)
    assert torch.autograd.gradcheck(*arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(*arguments, fast_mode=True)


@each_form
def test_torch_epilogue_and_transforms(form):
    function, *_, groups = FORMS[form]
    (a, b), bias = leaves(form), torch.randn(5, dtype=torch.float64, requires_grad=True)

    def ours(a, b, bias):
        return function(a, b, groups, alpha=2, bias=bias, activation="relu")

    def theirs(a, b, bias):
        return (2 * dense(torch, form, a, b) + bias).relu()

    for transform in (torch.func.jacrev, torch.func.jacfwd):
        got, wanted = (transform(f, (0, 1, 2))(a, b, bias) for f in (ours, theirs))
        torch.testing.assert_close(got, wanted)


def test_the_gradient_of_transposed_weights_has_their_layout():
    a, weights = torch.randn(7, 4), torch.randn(3, 5, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(ragged_matmul(a, weights.mT, SIZES).sum(), weights)
    assert gradient.is_contiguous()
    torch.testing.assert_close(gradient[2], a[2:6].sum(0).expand(5, 4))


def test_changing_the_sizes_cannot_spoil_a_gradient():
    (a, b), sizes = leaves("rows"), np.array(SIZES)
    result = ragged_matmul(a, b, sizes)
    sizes[:] = 1
    wanted = torch.autograd.grad(dense(torch, "rows", a, b).sum(), (a, b))
    torch.testing.assert_close(torch.autograd.grad(result.sum(), (a, b)), wanted)
    result = ragged_matmul(a, b, sizes := torch.tensor(SIZES))
    sizes += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        result.sum().backward()


def test_no_derivative_is_lost():
    a, b = leaves("rows")
    with pytest.raises(lb.ExchangeError, match="derivative"):
        ragged_matmul(a, b, SIZES, out=torch.empty(7, 5, dtype=a.dtype))
    with pytest.raises(lb.ExchangeError, match="derivative"):
        ragged_matmul(a.detach().numpy(), b, SIZES)
    assert ragged_matmul(a.detach().numpy(), b, SIZES, like="torch").requires_grad


def test_autocast():
    a, b = leaves("rows", types=("float32",) * 2)
    with torch.autocast("cpu", torch.bfloat16):
        result, (listed,) = ragged_matmul(a, b, SIZES), grouped_matmul([a], [b[0]])
    assert result.dtype == listed.dtype == torch.bfloat16
    assert_groups_close(result, a.bfloat16(), b.bfloat16(), SIZES)
    assert torch.autograd.grad(result.sum(), b)[0].dtype == torch.float32


@each_device
@each_form
def test_torch_compile(form, device):
    name, groups = FORMS[form][0].__name__, torch.tensor(FORMS[form][3], device=device)

    def loss(a, b, groups):
        return getattr(lb, name)(a.sin(), b, groups).square().sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    a, b = leaves(form, device)
    for given in (groups, groups.flip(0), groups.tolist()):
        got, wanted = (torch.autograd.grad(f(a, b, given), (a, b)) for f in (compiled, loss))
        torch.testing.assert_close(got, wanted)


def test_torch_export():
    class Layer(torch.nn.Module):
        def forward(self, a, b, sizes):
            return ragged_matmul(a, b, sizes)

    (a, b), file = leaves("rows"), io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (a, b, torch.tensor([1, 1, 1]))), file)
    result = torch.export.load(file).module()(a, b, torch.tensor(SIZES))
    torch.testing.assert_close(result, dense(torch, "rows", a, b))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_lists_have_derivatives_and_compile(dtype):
    shapes = (2, 3), (4, 1), (3, 2), (3, 5), (1, 2), (2, 2)
    tensors = [torch.randn(x, dtype=dtype, requires_grad=x not in shapes[2::3]) for x in shapes]

    def products(*tensors):
        return tuple(grouped_matmul(tensors[:3], tensors[3:]))

    assert [x.requires_grad for x in products(*tensors)] == [True, True, False]
    assert torch.autograd.gradcheck(products, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(products, tensors, fast_mode=True)
    compiled = torch.compile(products, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*tensors), products(*tensors))


@each_form
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_jax_transformations(form, dtype):
    function, *_, groups = FORMS[form]
    a, b = map(jnp.asarray, operands(form, ("float64", dtype)))

    def check(transform):
        ours = jax.jit(lambda a, b, g: transform(lambda a, b: function(a, b, g))(a, b))
        wanted = transform(lambda a, b: dense(jnp, form, a, b))(a, b)
        jax.tree.map(np.testing.assert_allclose, ours(a, b, jnp.asarray(groups)), wanted)

    check(lambda f: f)
    check(lambda f: jax.grad(lambda a, b: jnp.abs(f(a, b) + 1).sum(), (0, 1)))
    check(lambda f: jax.jacfwd(f))


@each_form
def test_jax_export_holds_no_callback(form):
    function, *_, groups = FORMS[form]
    tensors = [*map(jnp.asarray, (*operands(form), groups))]
    result = jax.export.export(jax.jit(function))(*tensors).call(*tensors)
    np.testing.assert_allclose(result, dense(jnp, form, *tensors[:2]))


def test_jax_checks_and_types():
    a, b = (jnp.asarray(x) for x in operands("rows", ("int32", "float16")))
    traced = jax.jit(lambda a, b: ragged_matmul(a, b, SIZES, alpha=0.5))(a // 2**24, b)
    assert traced.dtype == ragged_matmul(a, b, SIZES).dtype == (a @ b).dtype
    assert grouped_matmul([a], [b[0]])[0].dtype == (a @ b).dtype
    assert_groups_close(traced, (a // 2**24).astype(b.dtype), b, SIZES, alpha=0.5)
    with pytest.raises(lb.ShapeError, match="adds up to 9"):
        jax.jit(lambda a, b: ragged_matmul(a, b, [3, 3, 3]))(a, b)
    x = b.astype("float32")
    (listed,) = jax.jit(lambda x: grouped_matmul([x[0].T], [x[1]]))(x)
    np.testing.assert_allclose(listed, x[0].T @ x[1], rtol=1e-5)
