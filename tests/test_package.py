"""The package as a newcomer meets it."""

import subprocess
import sys

import pytest


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_import_and_a_numpy_call_load_no_framework():
    code = "import sys, numpy, layoutbridge as lb; lb.matmul(numpy.eye(2), numpy.eye(2))\n"
    loaded = set(python("-c", code + "print(*sys.modules)").split())
    assert not loaded & {"torch", "jax", "cupy", "tvm_ffi", "cuda", "nvmath"}
    assert not loaded & {"llvmlite", "triton", "cffi"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_module_runs_the_main_job(device):
    report = python("-m", "layoutbridge")
    assert f"a: float32 (64, 96) on {device}, strides (1, 64), column-major" in report
    assert "(ok)" in report
