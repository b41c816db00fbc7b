"""What the host's planner chooses, and the numbers that its routes must not disturb."""

import ctypes
import mmap
import pickle
import sys

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.engines import models
from layoutbridge.engines.cpu.blas.exact import exact_matmul
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from tests.cases import assert_right, random_values

RNG = np.random.default_rng(0)
BACKENDS = pytest.mark.parametrize("backend", ["blas", "kernel"])


def planned(*arguments, numba=True, **options):
    """The plan for one fixed machine, whatever this one is."""
    model = HostModel(Machine(4, "avx2", numba))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(models._models, "cpu", model)
        return lb.plan(*arguments, **options)


def empty(*shape, dtype="f4"):
    return np.empty(shape, dtype)


@pytest.mark.parametrize(
    ("arguments", "backend"),
    [
        ((empty(1000, 3, 3), empty(1000, 3, 3)), "blas"),
        ((empty(1024, 1024), empty(1024, 1024).T), "blas"),
        ((empty(500_000, 3, 3), empty(500_000, 3, 3)), "kernel"),
        ((empty(8, 10**6), empty(10**6, 8)), "kernel"),
        ((empty(2048, 4096)[:, ::2], empty(2048, 8)), "kernel"),
    ],
    ids=["small", "dense", "tiny batch", "tall", "stepped"],
)
def test_kernels_take_only_large_awkward_products(arguments, backend):
    assert planned(*arguments).backend == backend
    assert planned(*arguments, copy=False).copied_bytes == 0


def test_without_numba_the_kernel_backend_says_what_to_install():
    with pytest.raises(lb.BackendError, match=r"pip install '\.\[fast\]'"):
        planned(empty(2, 2), empty(2, 2), numba=False, backend="kernel")


@pytest.mark.parametrize("numba", [False, True])
def test_repacks_are_blockwise_reported_and_refused_on_request(numba):
    arguments = "aebd,ce->dcba", empty(48, 48, 2000, 48, dtype="f2"), empty(24, 48, dtype="f2")
    plan = planned(*arguments, numba=numba)
    assert plan.scratch_bytes == 0
    # No block is packed over and over, nor is any left out of the count.
    assert plan.copied_bytes < 4 * arguments[1].nbytes
    assert numba or plan.copied_bytes >= 2 * arguments[1].nbytes
    assert ("block by block" in str(plan)) == bool(plan.copied_bytes)
    with pytest.raises(lb.CopyRequiredError):
        planned("aebd,ce->dcba", arguments[1].astype(">f2")[:, :, :50], arguments[2], copy=False)


def test_a_kernel_plan_survives_pickling():
    a, b = random_values(RNG, (70, 33), "f4"), random_values(RNG, (50, 33), "f4").T
    plan = pickle.loads(pickle.dumps(lb.plan(a, b, backend="kernel")))
    np.testing.assert_array_equal(plan(a, b), lb.matmul(a, b, backend="kernel"))
    assert_right(plan(a, b), np.matmul, [a, b], "f4")


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("k", [1, 2, 255, 256, 257, 4096])
def test_integers_are_exact_at_every_magnitude(dtype, k):
    """Equal entries make the largest sums that a range check can let through."""
    for x_bits in range(0, 64, 3):
        for y_bits in (0, 7, 8, 12, 21, 22, 27, 45, 63):
            edges = [[2**n - 1, -(2**n), 2 ** min(n, 62), 1 - 2**n] for n in (x_bits, y_bits)]
            x, y = (np.tile(np.int64(row), (k, 1)).astype(dtype) for row in edges)
            for rows in (x.T, x.T[:1]):
                out = np.empty((len(rows), 4), dtype)
                np.testing.assert_array_equal(exact_matmul(rows, y, out, np.matmul), rows @ y)


@BACKENDS
def test_booleans_are_true_whatever_their_byte(backend):
    a = RNG.choice(np.uint8([0] * 30 + [1, 2, 128]), (70, 80)).view(bool)
    result = lb.matmul(a, a.T.copy(), backend=backend)
    expected = (a.view("u1") != 0) @ (a.view("u1") != 0).T
    np.testing.assert_array_equal(result.view("u1"), expected.view("u1"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_kernels_round_half_types_as_numpy_does(dtype):
    halves = np.arange(1 << 16, dtype="u2").view(dtype)
    with np.errstate(all="ignore"):
        exact = halves.astype("f4")
        values = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, exact * np.float32(1.001)])
        expected = values.astype(dtype).astype("f4")
    rounded = lb.einsum("i->i", values, dtype=dtype, backend="kernel")
    widened = lb.einsum("i->i", rounded, dtype="float32", backend="kernel")
    np.testing.assert_array_equal(widened, expected)


@pytest.mark.parametrize("subscripts", ["ik,jk->ij", "ik,kj->ij", "ik->i", "ki,ki->i"])
def test_spare_lanes_turn_no_infinity_into_nan(subscripts):
    extents = {"i": 3, "j": 3, "k": 101}
    terms = subscripts.partition("->")[0].split(",")
    operands = [np.full([extents[x] for x in term], np.inf, "f4") for term in terms]
    assert np.isposinf(lb.einsum(subscripts, *operands, backend="kernel")).all()


def before_a_guard_page(values):
    """A copy after whose last byte any access faults."""
    size = values.nbytes + -values.nbytes % mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), "u1")
    guard = ctypes.c_void_p(pages.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    copy = pages[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(
    "subscripts", ["ik,kj->ij", "ik,jk->ij", "ki,jk->ji", "kj,kj->j", "ij->ji"]
)
@pytest.mark.parametrize("extents", [(3, 3, 3), (300, 37, 21)])
def test_kernels_stay_within_their_tensors(subscripts, extents):
    *operands, out = (
        before_a_guard_page(random_values(RNG, [extents["ijk".index(x)] for x in term], "i4"))
        for term in subscripts.replace("->", ",").split(",")
    )
    expected = np.einsum(subscripts, *operands) + out
    lb.einsum(subscripts, *operands, out=out, beta=1, backend="kernel")
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.bfloat16, torch.int64])
def test_threaded_products_of_torch_tensors(dtype):
    a, b = (torch.randint(-2, 3, (2, 3, 80, 100)).to(dtype) for _ in "ab")
    expected = (a.to(torch.complex128) @ b[0].mT.to(torch.complex128)).real.to(dtype)
    assert torch.equal(lb.matmul(a, b[0].mT, backend="blas"), expected)
    out = torch.ones(80, 90, dtype=dtype)[:, :80].T
    lb.matmul(a[1, 2], b[0, 2].T, out=out, allow_transposed_out=True, backend="blas")
    assert torch.equal(out, expected[1, 2])


def test_torchs_precision_setting_does_not_reach_full_precision():
    a, settings = torch.full((256, 256), 1 + 2**-12), torch.backends.mkldnn.matmul
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        assert torch.equal(lb.matmul(a, torch.eye(256)), a)
    finally:
        settings.fp32_precision = before


def test_numpys_error_state_is_neither_obeyed_nor_changed():
    a = np.full((4, 4), 1e38, "f4")
    with np.errstate(all="raise"):
        assert np.isinf(lb.matmul(a, a)).all()
        assert np.isinf(lb.plan(a, a).bind(a, a, out=np.empty_like(a))()).all()
        assert np.geterr()["over"] == "raise"


def test_a_bound_plan_notices_a_resized_numpy_array():
    a, out = np.ones((4, 4)), np.empty((4, 4))
    run = lb.plan(a, a).bind(a, a, out=out)
    a.resize((2000, 2000), refcheck=False)
    with pytest.raises(lb.ExchangeError, match="has moved"):
        run()
