"""The samples of torch's own operator tests, with our functions swapped in."""

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db

import layoutbridge as lb
from tests.places import each_device

# The samples of einsum put its operands first.
FUNCTIONS = {
    "einsum": lambda operands, subscripts: lb.einsum(subscripts, operands),
    "matmul": lb.matmul,
    "tensordot": lb.tensordot,
}
TYPES = ["uint8", "int32", "int64", "bfloat16", "float32", "float64", "complex128"]


def with_gradients(function, sample, tensors):
    result = function(sample.input, *sample.args, **sample.kwargs)
    if not result.requires_grad:
        return [result]
    first = torch.autograd.grad(result, tensors, result.detach(), create_graph=True)
    total = sum((x * x).real.sum() for x in first) + sum(x.real.sum() for x in tensors)
    return [result, *first, *torch.autograd.grad(total, tensors)]


@each_device
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.usefixtures("either_way")
def test_samples(name, dtype, device):
    (op,), dtype = (op for op in op_db if op.name == name), getattr(torch, dtype)
    # A GPU's torch has no integer products, so there the host's are the reference.
    is_exact = not (dtype.is_floating_point or dtype.is_complex)
    with_grad = dtype in (torch.float64, torch.complex128)
    tolerance = {"rtol": 0.05, "atol": 2} if dtype is torch.bfloat16 else {}
    tolerance = {"rtol": 1e-4, "atol": 1e-3} if dtype is torch.float32 else tolerance
    samples = list(op.sample_inputs("cpu" if is_exact else device, dtype, with_grad))
    assert samples
    for sample in samples:
        values = sample.input if isinstance(sample.input, list) else [sample.input, *sample.args]
        tensors = [x for x in values if torch.is_tensor(x)]
        theirs = with_gradients(op, sample, tensors)
        if is_exact:
            sample = sample.transform(lambda x: x.to(device) if torch.is_tensor(x) else x)
        ours = with_gradients(FUNCTIONS[name], sample, tensors)
        assert_close(ours, theirs, check_device=not is_exact, **tolerance)
