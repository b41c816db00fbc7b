"""The tests that ship inside NumPy and opt_einsum pass with our functions swapped in."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SUITES = {
    "numpy._core.tests": [
        "test_einsum",
        "test_multiarray::TestMatmul",
        "test_multiarray::test_matmul_axes",
        "test_numeric::TestTensordot",
    ],
    "opt_einsum.tests": ["test_blas", "test_contract", "test_edge_cases", "test_input"],
}


@pytest.mark.parametrize("package", SUITES)
def test_its_own_tests_pass(package, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.api.swapped_in"]
    done = subprocess.run(
        [*command, "--pyargs", *(f"{package}.{name}" for name in SUITES[package])],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) calls of layoutbridge", done.stdout)[1]) > 1000
