"""Derivatives and Dask graphs of many operands go in pairs, and keep to ``memory_limit``."""

from functools import partial

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import layoutbridge as lb
from layoutbridge.testing import assert_product_close
from tests.differentiable import each_type, gradients, leaves
from tests.places import each_device
from tests.planning.test_slicing import CLIQUE

NETWORKS = {
    "ring": ("ab,bc,cd,da->", [(2, 3), (3, 4), (4, 5), (5, 2)]),
    "shared label": ("ni,ij,nj,n->n", [(4, 2), (2, 3), (4, 3), (4,)]),
    "broadcast": ("bij,bjk,bkl,bx->li", [(1, 2, 3), (1, 3, 4), (5, 1, 2), (5, 3)]),
    "diagonal": ("iij,jk,kll,m->mi", [(2, 2, 3), (3, 4), (4, 3, 3), (2,)]),
}
each_network = pytest.mark.parametrize(("subscripts", "shapes"), NETWORKS.values(), ids=NETWORKS)
# A callback keeps the call whole, so that its backward pass makes the intermediates again.
each_way = pytest.mark.parametrize("options", [{}, {"progress": float}], ids=["kept", "remade"])


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr("layoutbridge.integrations.torch.derivatives._FEW_ELEMENTS", 0)


def chain(*matrices, **options):
    labelled = [x for i, matrix in enumerate(matrices) for x in (matrix, [i, i + 1])]
    return lb.einsum(*labelled, [0, len(matrices)], **options)


def products(calls):
    return sum(len(call.plan._schedule.problem.factors) - 1 for call in calls)


@each_device
@pytest.mark.parametrize(("options", "count"), [({}, 93), ({"copy": False}, 123)])
def test_a_chain_takes_three_products_for_each_link(options, count, device, our_plans):
    matrices = leaves([(3, 3)] * 32, device=device)
    ours = gradients(partial(chain, **options), matrices)
    assert products(our_plans) == count
    assert_close(ours, gradients(lambda *x: torch.linalg.multi_dot(x), matrices))


def test_a_large_and_cheap_intermediate_is_not_kept():
    def kept(shapes, **options):
        found = []
        with torch.autograd.graph.saved_tensors_hooks(found.append, lambda _: None):
            lb.einsum("ni,ij,nj->n", *leaves(shapes), **options)
        return len(found)

    assert kept([(20_000, 8), (8, 8), (20_000, 8)]) == 3
    assert kept([(20_000, 8), (8, 8), (20_000, 8)], backend="blas") == 4
    assert kept([(1000, 300), (300, 300), (1000, 300)]) == 4


def test_a_chain_under_transforms(our_plans):
    matrices = leaves([(3, 3)] * 32)
    ours = torch.func.grad(lambda x: chain(*x).sum())(matrices)
    assert products(our_plans) == 93
    assert_close(ours, torch.autograd.grad(torch.linalg.multi_dot(matrices).sum(), matrices))


@pytest.mark.usefixtures("jax_device")
def test_a_chain_in_jax():
    matrices = [jnp.eye(3) + 0.01 * i for i in range(32)]
    ours = jax.value_and_grad(lambda x: chain(*x).sum())
    assert str(jax.make_jaxpr(ours)(matrices)).count("layoutbridge_contract") == 93
    expected = jax.jit(jax.grad(lambda x: jnp.linalg.multi_dot(x).sum()))(matrices)
    np.testing.assert_allclose(jax.jit(ours)(matrices)[1], expected, rtol=1e-4)


@each_network
@each_type
@each_way
@pytest.mark.usefixtures("either_way")
def test_derivatives_of_any_order(subscripts, shapes, dtype, options):
    tensors, ours = leaves(shapes, dtype), partial(lb.einsum, subscripts, **options)
    assert_close(gradients(ours, tensors), gradients(partial(torch.einsum, subscripts), tensors))
    assert gradcheck(ours, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, tensors, check_fwd_over_rev=True, fast_mode=True)


@each_way
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_an_epilogue_a_path_and_constant_operands(activation, options):
    def ours(a, c, scale, bias):
        given = {"alpha": 2, "scale_a": scale, "bias": bias, "activation": activation}
        given |= {"optimize": [(1, 3), (0, 1), (0, 1), (0, 1)], **options}
        return lb.einsum("ij,jk,,kl,lm->im", a, np.eye(3, 4), -0.5, fixed, c, **given)

    fixed, tensors = torch.ones(4, 4).int(), leaves([(2, 3), (4, 5), (2, 1), (5,)])
    assert gradcheck(ours, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, tensors, fast_mode=True)


@each_network
@each_way
@pytest.mark.usefixtures("jax_device")
def test_second_derivatives_in_jax(subscripts, shapes, options):
    def second(einsum):
        first = jax.grad(lambda x: jnp.sin(einsum(subscripts, *x)).sum())
        return jax.jit(jax.grad(lambda x: sum((y * y).sum() for y in first(x))))(values)

    with jax.enable_x64():
        values = [jnp.asarray(x.detach().numpy()) for x in leaves(shapes)]
        options = {"casting": "unsafe"} if options else {}
        for x, y in zip(second(partial(lb.einsum, **options)), second(jnp.einsum), strict=True):
            np.testing.assert_allclose(x, y)


@pytest.mark.usefixtures("either_way", "jax_device")
def test_intermediates_of_half_types_do_not_overflow():
    tensors = [torch.full((2, 2), x).half().requires_grad_() for x in (2.0**10, 2.0**10, 2.0**-14)]
    ours = partial(lb.einsum, "ij,jk,kl", optimize=[(0, 1), (0, 1)])
    assert ours(*tensors).tolist() == [[256] * 2] * 2
    assert ours(*tensors).dtype == torch.float16
    result, _ = jax.vjp(ours, *(jnp.asarray(x.detach().numpy()) for x in tensors))
    assert (result.dtype, result.tolist()) == (jnp.float16, [[256] * 2] * 2)


def test_a_recorded_graph_keeps_one_operator_and_shares_intermediates():
    matrices = leaves([(3, 3)] * 8)
    graph = make_fx(lambda *x: chain(*x))(*matrices)
    assert graph.code.count("layoutbridge.contract") == 1
    with lb.trace(quiet=True) as calls:
        ours = gradients(graph, matrices)
    assert products(calls) == 7 + 6 + 14
    assert_close(ours, gradients(lambda *x: torch.linalg.multi_dot(x), matrices))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_keep_to_the_limit(backend):
    tensors, limit = leaves([(20, 20)] * 6), 30_000

    def ours(*x):
        return lb.einsum(CLIQUE, *x, memory_limit=limit, backend="blas")

    ours = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    with lb.trace(quiet=True) as calls:
        assert_close(gradients(ours, tensors), gradients(partial(torch.einsum, CLIQUE), tensors))
    assert len(calls) == 7
    assert max(call.plan.scratch_bytes for call in calls) <= limit


@pytest.mark.usefixtures("fresh_compiler", "jax_device")
def test_compiled_programs_report_progress():
    values, seen = [x.detach().float() for x in leaves([(20, 20)] * 6)], []

    def ours(*x):
        return lb.einsum(CLIQUE, *x, backend="blas")

    for compiled, operands in [
        (torch.compile(ours, backend="aot_eager", fullgraph=True), values),
        (jax.jit(ours), [jnp.asarray(x.numpy()) for x in values]),
    ]:
        for _ in range(2):
            seen = []
            with lb.options(memory_limit=20_000, progress=seen.append):
                assert_product_close(compiled(*operands), CLIQUE, *values)
            assert len(seen) > 2


@each_network
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_dask_in_pairs(subscripts, shapes, dtype):
    values = [(3 * x.detach().numpy()).astype(dtype) for x in leaves(shapes)]
    result = lb.einsum(subscripts, *(da.from_array(x, chunks=1) for x in values), alpha=2)
    assert result.dtype == dtype
    assert_product_close(result.compute(scheduler="synchronous"), subscripts, *values, alpha=2)


def test_dask_takes_whichever_way_has_fewer_tasks():
    def tasks(x):
        return len(x.__dask_graph__())

    matrices = [da.full((8, 8), float(i), chunks=2) for i in range(1, 7)]
    in_pairs = matrices[0]
    for matrix in matrices[1:]:
        in_pairs = lb.matmul(in_pairs, matrix)
    assert tasks(chain(*matrices)) == tasks(in_pairs) < 4**6
    assert (chain(*matrices).compute(scheduler="synchronous") == 720 * 8**5).all()
    stack = da.ones((8, 3, 3), chunks=(2, 3, 3))
    assert tasks(lb.einsum("bij,bjk,bkl->bil", stack, stack, stack)) == 2 * tasks(stack)
    with pytest.raises(lb.OptionError, match="ProgressBar"):
        chain(*matrices, progress=print)
