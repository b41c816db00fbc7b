"""The tests that ship inside NumPy, SciPy and torch pass, unchanged, while we take their calls."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.integrations.accelerate.comparing import accelerated
from tests.places import each_device

SUITES = {
    "numpy._core.tests": [
        "test_einsum",
        "test_multiarray::TestMatmul",
        "test_multiarray::TestMatmulOperator",
        "test_multiarray::TestMatmulInplace",
        "test_multiarray::TestDot",
        "test_multiarray::test_matmul_axes",
        "test_numeric::TestTensordot",
    ],
    "scipy.linalg.tests": ["test_matfuncs"],
}
OPERATORS = ["matmul", "__rmatmul__", "mm", "bmm", "einsum", "tensordot", "nn.functional.linear"]


@pytest.mark.parametrize("package", SUITES)
def test_its_own_tests_pass(package, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not slow"]
    command += ["-p", "tests.integrations.accelerate.suite_plugin", "--pyargs"]
    done = subprocess.run(
        [*command, *(f"{package}.{name}" for name in SUITES[package])],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) calls taken", done.stdout)[1]) > 100


def with_gradients(op, sample):
    result = op(sample.input, *sample.args, **sample.kwargs)
    values = sample.input if isinstance(sample.input, list) else [sample.input, *sample.args]
    leaves = [x for x in values if torch.is_tensor(x) and x.requires_grad]
    return result, leaves and torch.autograd.grad(result, leaves, result.detach())


@each_device
@pytest.mark.parametrize("name", OPERATORS)
def test_torchs_samples(name, device):
    op, taken = next(op for op in op_db if op.name == name), 0
    for dtype in op.supported_dtypes(device):
        with_grad = dtype in (torch.float64, torch.complex128)
        loose = {1: (0, 0), 2: (0.05, 2), 4: (1e-4, 1e-3), 8: (1e-7, 1e-7)}
        rtol, atol = loose[dtype.to_real().itemsize if dtype.to_real().is_floating_point else 1]
        for sample in op.sample_inputs(device, dtype, with_grad):
            theirs = with_gradients(op, sample)
            with accelerated() as report:
                ours = with_gradients(op, sample)
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)
            assert ours[0].stride() == theirs[0].stride()
            taken += report.taken
    assert taken >= 5
