"""Derivatives, vmap and autocast on torch tensors, against torch's own operations."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import layoutbridge as lb
from tests.differentiable import (
    CASES,
    EPILOGUES,
    each_case,
    each_type,
    gradients,
    leaves,
    torch_epilogue,
)
from tests.places import each_device


@each_case
@each_type
@each_device
@pytest.mark.usefixtures("either_way")
def test_first_and_second_derivatives(case, dtype, device):
    tensors, ours = leaves(case.shapes, dtype, device), partial(case.call, lb)
    assert_close(gradients(ours, tensors), gradients(partial(case.call, torch), tensors))
    assert gradcheck(ours, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, tensors, check_fwd_over_rev=True, fast_mode=True)


@each_type
@each_device
@pytest.mark.parametrize("c_shape", [(2, 3, 5), (5,), (3, 1), ()])
@pytest.mark.usefixtures("either_way")
def test_derivatives_with_alpha_beta_and_c(dtype, device, c_shape):
    alpha, beta = (0.5 - 2j, 3j) if dtype == "complex128" else (-0.5, 3)
    tensors = leaves([(2, 3, 4), (5, 4), c_shape], dtype, device)

    def ours(a, b, c):
        return lb.matmul(a, b.mH, alpha=alpha, beta=beta, c=c)

    theirs = gradients(lambda a, b, c: alpha * (a @ b.mH) + beta * c, tensors)
    assert_close(gradients(ours, tensors), theirs)
    assert gradcheck(ours, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, tensors, fast_mode=True)


@each_device
@pytest.mark.parametrize("shapes", [[(3, 4), (5,)], [(2, 3, 4), (3, 1)], [(4,), ()]])
@pytest.mark.parametrize("wanted", [(0, 1, 2), (0,), (1,), (2,)])
def test_a_layer_with_any_of_its_gradients(shapes, wanted, device):
    tensors = leaves([shapes[0], (5, 4), shapes[1]], device=device)

    def layer(product, *chosen):
        given = dict(zip(wanted, chosen, strict=True))
        return product(*(given.get(i, x.detach()) for i, x in enumerate(tensors)))

    ours = partial(layer, lambda x, w, bias: lb.matmul(x, w.T, bias=bias))
    theirs = partial(layer, lambda x, w, bias: x @ w.T + bias)
    chosen = [tensors[i] for i in wanted]
    assert_close(gradients(ours, chosen), gradients(theirs, chosen))
    assert gradgradcheck(ours, chosen, fast_mode=True)


@pytest.mark.parametrize("activation", EPILOGUES)
@each_device
@pytest.mark.usefixtures("either_way")
def test_derivatives_of_bias_and_activation(activation, device):
    tensors = leaves([(2, 3, 4), (5, 4), (3, 5), (5,)], device=device)

    def ours(a, b, c, bias):
        return lb.matmul(a, b.T, beta=2, c=c, bias=bias, activation=activation)

    def theirs(a, b, c, bias):
        return torch_epilogue(activation, a @ b.T + 2 * c + bias)

    assert_close(gradients(ours, tensors), gradients(theirs, tensors))
    assert gradcheck(ours, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(ours, tensors, fast_mode=True)
    for mapped in [(0, None, None, None), (None, None, None, 0), (None, 0, 0, 0)]:
        inputs = [
            x if at is None else torch.stack([x, -2 * x])
            for x, at in zip(tensors, mapped, strict=True)
        ]
        results = (gradients(torch.vmap(f, mapped), inputs) for f in (ours, theirs))
        assert_close(*results)


@each_device
def test_scales_are_applied_once_and_have_derivatives(device):
    tensors = leaves([(3, 4), (4, 5), (1,), (5,)], device=device)

    def ours(a, b, scale, bias):
        return lb.matmul(a, b, scale_a=scale, scale_b=3, bias=bias, activation="relu")

    def theirs(a, b, scale, bias):
        return (3 * scale * (a @ b) + bias).relu()

    assert_close(gradients(ours, tensors), gradients(theirs, tensors))
    assert gradcheck(ours, tensors, check_forward_ad=True, fast_mode=True)
    tensors[2] = torch.stack([tensors[2], -tensors[2]])
    assert_close(*(torch.vmap(f, (None, None, 0, None))(*tensors) for f in (ours, theirs)))


def test_float8_operands_pass_gradients_on():
    a, b, scale = leaves([(3, 4), (4, 5), ()], "float32")

    def call(product):
        return gradients(
            lambda a, b, s: product(*(x.to(torch.float8_e4m3fn) for x in (a, b)), s), (a, b, scale)
        )

    ours = call(lambda a, b, s: lb.matmul(a, b, scale_b=s))
    assert_close(ours, call(lambda a, b, s: s * (a.float() @ b.float())))


def test_only_alpha_hides_nans_at_zero():
    x = torch.tensor([torch.nan], requires_grad=True)
    assert lb.einsum(",i", 0, x).isnan().all()
    assert lb.einsum("i,", x, 2, alpha=0).item() == 0


def test_mixed_types_get_gradients_of_their_own():
    (a,), (b,) = leaves([(3, 4)], "float32"), leaves([(4, 5)], "complex128")
    steps = torch.arange(5)

    def theirs(a, b):
        return 2.5 * torch.einsum("ik,kj,j->i", a.to(b.dtype), b, steps.to(b.dtype))

    ours = gradients(lambda a, b: lb.einsum("ik,kj,j,->i", a, b, steps, 2.5), (a, b))
    assert_close(ours, gradients(theirs, (a, b)))


@each_case
@pytest.mark.parametrize("at", [0, -1])
def test_vmap_of_each_operand_and_its_gradient(case, at):
    tensors = leaves(case.shapes)
    for slot, tensor in enumerate(tensors):
        inputs = [*tensors[:slot], torch.stack([tensor, tensor.cos()], at), *tensors[slot + 1 :]]
        mapped = tuple(at if i == slot else None for i in range(len(tensors)))
        functions = (torch.vmap(partial(case.call, xp), mapped) for xp in (lb, torch))
        assert_close(*(gradients(function, inputs) for function in functions))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_function_transforms(transform):
    x, w = (x.detach() for x in leaves([(3, 4), (4, 4)]))

    def loss(xp, x):
        return xp.matmul(x, xp.matmul(w, w.T)).sin().sum()

    assert_close(*(transform(partial(loss, xp))(x) for xp in (lb, torch)))


@pytest.mark.usefixtures("either_way")
def test_a_dual_keeps_its_tangent():
    a, b, tangent = (x.detach() for x in leaves([(3, 4), (4, 5), (4, 5)]))
    with forward_ad.dual_level():
        result = lb.matmul(a, forward_ad.make_dual(b, tangent))
        assert_close(tuple(forward_ad.unpack_dual(result)), (a @ b, a @ tangent))


@each_device
def test_gradients_copy_nothing_and_lie_as_their_operands_do(device):
    x, w = leaves([(6, 32, 48), (40, 48)], "float32", device)
    view = w.T
    with lb.trace(quiet=True) as calls:
        result = lb.matmul(x, view)
        _, grad = torch.autograd.grad(result, (x, view), torch.ones_like(result))
    assert [call.site.gradient for call in calls] == [False, True, True]
    assert calls.copied_bytes == 0
    assert grad.stride() == view.stride()


@pytest.mark.usefixtures("either_way")
def test_only_the_operands_that_a_gradient_reads_are_saved():
    (w,), x = leaves([(4, 4)]), torch.ones(3, 4, dtype=torch.float64)
    hidden = w * 2
    first, second = lb.matmul(x, hidden), lb.matmul(x, w)
    hidden += 1
    first.sum().backward()
    assert_close(w.grad, torch.full_like(w, 6))
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


def test_a_gradient_flows_past_an_operand_of_another_framework():
    (w,), x = leaves([(4, 5)]), np.arange(12.0).reshape(3, 4)
    theirs = gradients(lambda w: torch.from_numpy(x) @ w, [w])
    assert_close(gradients(lambda w: lb.matmul(x, w, like="torch"), [w]), theirs)
    assert_close(gradients(lambda w: lb.einsum("kj,ik->ij", w, x), [w]), theirs)


def test_a_gradient_that_cannot_flow_is_an_error():
    (w,), out = leaves([(2, 2)]), torch.zeros(2, 2, dtype=torch.float64)
    with torch.no_grad():
        bound = lb.plan(w, w, out=out).bind(w, w, out=out)
    for call in (
        lambda: lb.matmul(w, w, out=out),
        lambda: lb.matmul(out, out, out=w),
        lambda: lb.matmul(w, w, like="numpy"),
        lambda: lb.matmul(np.eye(2), w),
        lambda: lb.matmul(np.eye(2), np.eye(2), beta=1, c=w),
        lambda: lb.elementwise("ij,ji->ij", w, w),
        lambda: lb.plan(w, w)(w, w),
        lambda: torch.vmap(lambda x: lb.matmul(x, x, out=out))(out[None]),
        bound,
    ):
        with pytest.raises(lb.ExchangeError):
            call()
    assert not out.any()


def test_errors_are_the_same_with_a_gradient():
    a, b = leaves([(3, 1), (4, 5)])
    with pytest.raises(lb.ShapeError, match="1 columns but b"):
        lb.matmul(a, b)
    freed = torch.ones(4, 4, dtype=torch.float64)
    freed.untyped_storage().resize_(0)
    with pytest.raises(lb.ExchangeError, match="Cannot use a"):
        lb.matmul(freed, b)
    with pytest.raises(lb.CopyRequiredError):
        lb.matmul(b.T, b, dtype="float32", copy=False, backend="blas")
    with pytest.raises(lb.DTypeError, match="gelu"):
        lb.matmul(b.T, b, dtype="complex128", activation="gelu")
    with pytest.raises(lb.OptionError, match="Unknown option"):
        lb.matmul(b.T, b, gamma=2)


@pytest.mark.usefixtures("either_way")
def test_checkpointing():
    from torch.utils.checkpoint import checkpoint

    case = CASES["batch against matrix"]
    tensors = leaves(case.shapes)
    ours = gradients(partial(checkpoint, case.call, lb, use_reentrant=False), tensors)
    assert_close(ours, gradients(partial(case.call, torch), tensors))
