"""GEMM for runtimes other than TVM: from Python, and from C."""

import ctypes
import signal
import subprocess
from ctypes import c_double, c_int, c_void_p
from pathlib import Path

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.exchange import dlpack
from tests.places import TORCH_GPU, WRITABLE, each, fetch
from tests.test_package import python
from tests.tvm.test_tvm import each_flag_pair, stored, values

GEMM = ctypes.CFUNCTYPE(c_int, *[c_void_p] * 3, c_int, c_int, c_double, c_double, c_void_p)


@each(WRITABLE)
@each_flag_pair
def test_flags_alpha_and_beta(place, transa, transb):
    a, b, c = values(4, 2, 3), values(3, 5), values(4, 2, 5)
    x, y, out = place.put(stored(a, transa)), place.put(stored(b, transb)), place.put(c)
    assert lb.tvm.call_gemm(x, y, out, transa, transb, alpha=3, beta=2) is out
    np.testing.assert_array_equal(fetch(out), 3 * a @ b + 2 * c)


def test_capsules_and_vectors():
    a, v, out = values(3, 2), values(3), np.empty(2, "f4")
    lb.tvm.call_gemm(a.__dlpack__(), v, out.__dlpack__(), transa=True, transb=True)
    np.testing.assert_array_equal(out, a.T @ v)


@each_flag_pair
def test_an_inner_extent_of_one_does_not_broadcast(transa, transb):
    a, b = stored(values(2, 1), transa), stored(values(3, 5), transb)
    with pytest.raises(lb.ShapeError):
        lb.tvm.call_gemm(a, b, values(2, 5), transa, transb)


def test_the_output_is_guarded():
    x = values(3, 3)
    refusals = {lb.OverlapError: x, lb.TransposedOutputError: x.copy().T, lb.ExchangeError: None}
    for error, out in refusals.items():
        with pytest.raises(error):
            lb.tvm.call_gemm(x, x, out, transb=True)


def test_default_options_apply():
    a, b, out = values(4, 6)[::2, ::2], values(5, 3, dtype="float64"), np.empty((2, 5))
    with lb.options(copy=False, backend="blas"), pytest.raises(lb.CopyRequiredError):
        lb.tvm.call_gemm(a, b, out, transb=True)
    np.testing.assert_array_equal(lb.tvm.call_gemm(a, b, out, transb=True), a @ b.T)


def test_it_needs_no_tvm():
    code = """
import sys
sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
import numpy as np, layoutbridge as lb, layoutbridge.tvm
print(lb.tvm.call_gemm(np.ones((3, 1)), np.ones((3, 1)), np.empty((1, 1)), True))
for needs_tvm in (lb.tvm.register, lb.tvm.offload_matmul):
    try:
        needs_tvm()
    except lb.BackendError as error:
        print(error)
"""
    report = python("-c", code)
    assert report.startswith("[[3.]]")
    assert report.count("pip install") == 2


class Contraction(ctypes.Structure):
    _fields_ = (
        *[(name, c_void_p) for name in ("gemm", "last_error")],
        *[(name, c_int) for name in ("transa", "interrupt", "status")],
        ("c", ctypes.c_float * 8),
        ("message", ctypes.c_char * 512),
    )


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    source = Path(__file__).parent / "hosts" / "gemm_host.c"
    library = tmp_path_factory.mktemp("host") / "host.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", source, "-o", library], check=True)

    def run(entry, transa, interrupt=False):
        pointers = lb.tvm.gemm_pointer(), lb.tvm.last_error_pointer()
        contraction = Contraction(*pointers, transa, interrupt, -1, (1,) * 8)
        getattr(ctypes.CDLL(library), entry)(ctypes.byref(contraction))
        return contraction.status, contraction.message.decode(), list(contraction.c)

    return run


@pytest.mark.parametrize("entry", ["run", "run_in_a_thread"])
def test_a_c_host(host, entry):
    status, message, c = host(entry, transa=False)
    assert (status, c) == (1, [1] * 8)
    assert message.startswith("ShapeError: a (shape (3, 2))")
    expected = 2 * np.arange(1, 7).reshape(2, 3) @ np.arange(1, 13).reshape(3, 4) + 1
    assert host(entry, transa=True) == (0, "", expected.ravel().tolist())


def test_an_interrupt_in_the_host_is_no_success(host):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert host("run", transa=True, interrupt=True) == (1, "KeyboardInterrupt: ", [1] * 8)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_null_tensor_is_a_failure():
    assert GEMM(lb.tvm.gemm_pointer())(None, None, None, 0, 0, 1, 0, None) == 1
    assert "Cannot use a" in lb.tvm.last_error()


@pytest.mark.gpu
def test_the_pointer_runs_on_the_given_stream():
    import torch

    a, b, out = (TORCH_GPU.put(values(*shape)) for shape in ((3, 2), (3, 5), (2, 5)))
    capsules, side = [torch.utils.dlpack.to_dlpack(x) for x in (a, b, out)], torch.cuda.Stream()
    arguments = *(dlpack.capsule_pointer(x, b"dltensor") for x in capsules), 1, 0, 1, 0
    gemm = GEMM(lb.tvm.gemm_pointer())
    a.mul_(1)
    assert gemm(*arguments, side.cuda_stream) == 0, lb.tvm.last_error()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(600_000_000)
        a.mul_(2)
    assert gemm(*arguments, side.cuda_stream) == 0
    assert not side.query()
    side.synchronize()
    np.testing.assert_array_equal(fetch(out), 2 * values(3, 2).T @ values(3, 5))
