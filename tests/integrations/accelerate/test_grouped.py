"""torch's grouped product keeps its values, strides, gradients and errors."""

import time

import pytest
import torch
from torch.nn.functional import grouped_mm

from tests.integrations.accelerate.comparing import accelerated, same, tensor


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


A, B = tensor(10, 8, dtype="float32"), tensor(3, 8, 16, dtype="float32", seed=1)
OFFS = offsets(3, 3, 10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_and_terms_are_grouped(dtype):
    a, b = A.to(dtype), B.to(dtype)
    assert same(lambda: grouped_mm(a, b, offs=OFFS))
    assert same(lambda: grouped_mm(a, b.mT.contiguous().mT, offs=offsets(0, 1, 10)))
    assert same(lambda: grouped_mm(a.T, a + 1, offs=OFFS))
    # torch leaves the rows after the last group undefined.
    assert same(lambda: grouped_mm(a, b, offs=offsets(2, 5, 7))[:7])


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
def test_gradients(turned, needs):
    def gradients():
        pair = A.clone(), B.mT.contiguous().mT if turned else B.clone()
        leaves = [x.requires_grad_() for x, need in zip(pair, needs, strict=True) if need]
        y = grouped_mm(*pair, offs=OFFS)
        return y, *torch.autograd.grad(y, leaves, y.detach())

    assert same(gradients) == 1 + sum(needs)


@pytest.mark.filterwarnings("ignore")
def test_gradients_can_be_batched():
    def gradients():
        y = grouped_mm(a := A.clone().requires_grad_(), B, offs=OFFS)
        return torch.autograd.grad(y, a, torch.stack([y, y + 1]).detach(), is_grads_batched=True)

    assert same(gradients)


@pytest.mark.parametrize(
    "call",
    [
        lambda: grouped_mm(A, B, offs=OFFS + 5),
        lambda: grouped_mm(A, B, offs=OFFS.long()),
        lambda: grouped_mm(A, B, offs=OFFS[:2]),
        lambda: grouped_mm(A, B),
        lambda: grouped_mm(A, B, offs=OFFS, out_dtype=torch.float16),
        lambda: grouped_mm(A.double(), B.double(), offs=OFFS),
        lambda: grouped_mm(A[:, :6].contiguous(), B[:, :6], offs=OFFS),
        lambda: grouped_mm(A, B[..., :6], offs=OFFS),
        lambda: grouped_mm(B.mT, B),
        lambda: grouped_mm(B.mT, B[0], offs=offsets(4, 8, 16)),
    ],
)
def test_the_rest_is_torchs(call):
    assert not same(call)


def test_by_default_torch_serves_it_until_the_kernels_are_ready(monkeypatch):
    monkeypatch.setattr("layoutbridge.integrations.accelerate.budget.BUDGET.saved", 1e9)
    a, b = tensor(900, 24, dtype="float32"), tensor(300, 24, 20, dtype="float32")
    offs, end = offsets(*range(3, 901, 3)), time.monotonic() + 60
    expected = grouped_mm(a, b, offs=offs)
    with accelerated(everything=False) as report:
        while not report.taken:
            assert torch.equal(grouped_mm(a, b, offs=offs), expected)
            assert time.monotonic() < end
    assert report.declined
    assert "300 pairs of 3×24 by 24×20 matrices" in str(report)
