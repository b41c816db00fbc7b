"""Bias, activation and narrow types give the same values, fused or not."""

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.places import each_device

ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def randn(*shape, device, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(dtype).to(device)


def assert_rounded(result, exact, slack=1e-5):
    tolerance = 0.51 * torch.finfo(result.dtype).eps
    torch.testing.assert_close(result.double(), exact, rtol=tolerance, atol=slack)


@each_device
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("m", "n"), [(200, 128), (7, 5)])
def test_bias_and_activation(device, activation, dtype, m, n):
    a, b, bias, c = (
        randn(*s, device=device, dtype=dtype) for s in ((2, m, 24), (n, 24), (n,), (m, n))
    )
    product, activate = a.double() @ b.double().T, ACTIVATIONS[activation]
    assert_rounded(lb.matmul(a, b.T, bias=bias, activation=activation), activate(product + bias))
    assert_rounded(lb.matmul(a, b.T, activation=activation, alpha=0.5), activate(product / 2))
    assert_rounded(
        lb.einsum("bik,jk->bij", a, b, c=c, beta=2, bias=c[:, :1], activation=activation),
        activate(product + 2 * c.double() + c[:, :1]),
    )
    assert_rounded(
        lb.matmul(a, b.T, alpha=0, bias=bias, activation=activation), activate(0 * product + bias)
    )


@each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("activation", ["ReLU", "gelu"])
def test_an_activation_keeps_nan(device, dtype, activation):
    a = torch.ones(128, 64, device=device, dtype=dtype)
    a[3, 0] = torch.nan
    result = lb.matmul(a, torch.ones_like(a).T, bias=a.new_ones(128), activation=activation)
    assert result.isnan().sum(1).nonzero().tolist() == [[3]]
    assert result[3].isnan().all()


@each_device
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(256, 128, 64), (1, 16, 32), (33, 7, 19)])
def test_int8_into_int32(device, transposed, m, n, k):
    a, b = ((50 * randn(x, k, device=device)).to(torch.int8) for x in (m, n))
    b = b.T if transposed else b.T.contiguous()
    expected = (a.double() @ b.double()).int()
    out = lb.matmul(a, b, dtype="int32")
    assert torch.equal(out, expected)
    assert torch.equal(lb.matmul(a, b, out=out, beta=1), 2 * expected)


@each_device
@pytest.mark.parametrize("types", [(E4M3, E4M3), (E5M2, E4M3), (E5M2, E5M2)], ids=str)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("n", "k", "transposed"), [(128, 64, True), (128, 64, False), (7, 19, True)]
)
def test_float8_with_scales(device, types, dtype, n, k, transposed):
    a, b = randn(80, k, device=device, dtype=types[0]), randn(n, k, device=device, dtype=types[1])
    b = b.T if transposed else b.T.contiguous()
    half, bias = (
        torch.tensor([[0.5]], device=device),
        randn(n, device=device, dtype=dtype or torch.float32),
    )
    exact = 1.5 * a.double() @ b.double()
    # Tensor cores sum float8 products with about 13 bits.
    slack = 2**-11 * float((a.double().abs() @ b.double().abs()).max())
    result = lb.matmul(a, b, scale_a=half, scale_b=3, dtype=dtype)
    assert result.dtype == (dtype or torch.float32)
    assert_rounded(result, exact, slack)
    assert_rounded(
        lb.matmul(a, b, scale_a=6 * half, scale_b=half[0, 0], bias=bias, dtype=dtype),
        exact + bias,
        slack,
    )


@pytest.mark.parametrize(
    ("error", "match", "options"),
    [
        (lb.ShapeError, "bias has shape", {"bias": np.ones(3)}),
        (lb.ShapeError, "Pass one number, or one for each row", {"scale_a": np.ones(2)}),
        (lb.OptionError, "Choose from relu, gelu", {"activation": "tanh"}),
        (lb.DTypeError, "not defined for complex", {"activation": "relu", "dtype": "c16"}),
        (lb.DTypeError, "not supported", {"dtype": E4M3}),
    ],
)
def test_bad_epilogues(error, match, options):
    with pytest.raises(error, match=match):
        lb.matmul(np.eye(2), np.eye(2), **options)


def test_a_bias_inside_out_is_refused():
    out = np.ones((2, 2))
    with pytest.raises(lb.OverlapError, match="bias"):
        lb.matmul(np.eye(2), np.eye(2), out=out, bias=out[0])


@each_device
def test_a_negated_float8_view_keeps_its_sign(device):
    a = randn(32, 32, device=device).round().to(E4M3)
    assert torch.equal(lb.matmul(a.T._neg_view(), a.T), -a.float().T @ a.float().T)
