"""float8 on a GPU: every value, any scale, any layout."""

import pytest
import torch

import layoutbridge as lb

pytestmark = pytest.mark.gpu
TYPES = [torch.float8_e4m3fn, torch.float8_e5m2]


def small_integers(*shape, dtype=torch.float32):
    generator = torch.Generator("cuda").manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, device="cuda", generator=generator).to(dtype)


@pytest.mark.parametrize("source", TYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("backend", [None, "kernel"])
def test_every_value_widens_exactly(source, dtype, backend):
    values = torch.arange(256, device="cuda", dtype=torch.uint8).view(source)[:, None]
    result = lb.matmul(values, torch.ones(1, 1, device="cuda", dtype=dtype), backend=backend)
    torch.testing.assert_close(result, values.to(dtype), rtol=0, atol=0, equal_nan=True)


SCALES = {
    "number": lambda lines: small_integers(8)[4] + 3,
    "misaligned number": lambda lines: (small_integers(8) + 3)[1],
    "half number": lambda lines: small_integers(1, dtype=torch.half) + 3,
    "lines": lambda lines: small_integers(*lines),
    "stepped lines": lambda lines: small_integers(*lines, 3)[..., 1],
    "none": lambda lines: None,
}


@pytest.mark.parametrize("of_a", SCALES)
@pytest.mark.parametrize("of_b", ["number", "lines", "none"])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("backend", [None, "kernel"])
def test_scales_of_any_form(of_a, of_b, dtype, backend):
    m, n, k = 100, 160, 32
    a, b = small_integers(m, k, dtype=TYPES[0]), small_integers(n, k, dtype=TYPES[0]).T
    scales = {"scale_a": SCALES[of_a]((m, 1)), "scale_b": SCALES[of_b]((1, n))}
    expected = a.double() @ b.double()
    for scale in scales.values():
        expected = expected if scale is None else expected * scale
    for bias in (None, small_integers(n, dtype=dtype)):
        options = {"dtype": dtype, "backend": backend, "bias": bias, **scales}
        with lb.trace(quiet=True) as calls:
            result = lb.matmul(a, b, **options)
        assert torch.equal(result, (expected if bias is None else expected + bias).to(dtype))
        assert str(calls[0].plan) == str(lb.plan(a, b, **options))


def test_row_and_column_scales_are_one_cublas_call():
    a = small_integers(2048, 2048, dtype=TYPES[0])
    options = {"scale_a": small_integers(2048, 1), "scale_b": small_integers(1, 2048)}
    with lb.trace(quiet=True) as calls:
        lb.matmul(a, a.T, dtype="bfloat16", **options)
    assert [line[:11] for line in str(calls[0].plan).splitlines() if line[1] == "."] == [
        "1. [cublas]"
    ]


@pytest.mark.parametrize("source", TYPES)
def test_a_repack_keeps_every_bit(source):
    a = torch.arange(256, device="cuda", dtype=torch.uint8).view(source).repeat(64, 1).T
    b = torch.eye(64, device="cuda").to(TYPES[0])
    finite = a.float().isfinite().all(1)
    result = lb.matmul(a, b, backend="cublas")
    assert torch.equal(result[finite], a.float()[finite])
    assert not result[~finite].isfinite().any()
