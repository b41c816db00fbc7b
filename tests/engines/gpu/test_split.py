"""precision="split" is as accurate as plain float32, and treats special values alike."""

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.places import fetch

pytestmark = pytest.mark.gpu
M, N, K = 2100, 2030, 1000


def normal(*shape, dtype=torch.float32):
    return torch.randn(
        shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))
    ).cuda()


def spread(*shape, decades):
    return 10 ** (decades * (2 * torch.special.ndtr(normal(*shape, 1)[..., 0]) - 1))


def split(*arguments, **options):
    plan = lb.plan(*arguments, precision="split", backend="kernel", **options)
    assert "float16 pieces" in str(plan)
    return plan(*(x for x in arguments if not isinstance(x, str)), out=options.get("out"))


def error(result, exact):
    return float(torch.linalg.vector_norm(result - exact) / torch.linalg.vector_norm(exact))


INPUTS = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (a.abs(), b.abs()),
    "cancelling": lambda a, b: (torch.cat([a, -a], 1), torch.cat([b, b * 1.001])),
    "scaled lines": lambda a, b: (a * spread(M, 1, decades=15), b * spread(1, N, decades=15)),
    "opposite scales": lambda a, b: (a * 1e30, b * 1e-36),
    "mildly scaled k": lambda a, b: (a * spread(K, decades=3), b / spread(K, decades=3)[:, None]),
    "scaled k": lambda a, b: (a * spread(K, decades=10), b / spread(K, decades=10)[:, None]),
    "scaled elements": lambda a, b: (a * spread(M, K, decades=8), b * spread(K, N, decades=8)),
}


@pytest.mark.parametrize("name", INPUTS)
def test_the_error_is_no_worse_than_sgemms(name):
    a, b = INPUTS[name](normal(M, K), normal(K, N))
    exact = a.double() @ b.double()
    # Tiles that fall back to plain arithmetic differ from SGEMM only in the order of their sums.
    assert error(split(a, b), exact) <= 1.02 * error(lb.matmul(a, b, backend="cublas"), exact)


def test_special_values_behave_as_in_full_precision():
    a, b = normal(M, K), normal(K, N)
    a[3, 5], a[700, 9], b[5, 600], b[8, 8], a[900] = np.inf, np.nan, 0, -np.inf, 0
    got, expected = fetch(split(a, b)), fetch(lb.matmul(a, b))
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_layouts_and_scalars(dtype):
    a, b = (
        normal(2, 30, 40, 50, 31, dtype=dtype).conj(),
        normal(31, 2, 2900, 40, dtype=dtype)[:, :, 1:],
    )
    out = normal(2, 2899, 50, 30, dtype=dtype)
    wide = torch.promote_types(dtype, torch.float64)
    exact = -2 * torch.einsum("bikjl,lbnk->bnji", a.to(wide), b.to(wide)) + 3 * out.to(wide)
    assert error(split("bikjl,lbnk->bnji", a, b, out=out, alpha=-2, beta=3), exact) < 4e-7
