"""What the host's planner chooses, and the numbers that its routes must not disturb."""

import pickle

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.core.integers import round_up
from layoutbridge.engines.cpu.blas.exact import exact_matmul
from layoutbridge.engines.cpu.blocks import Cut, block_count
from layoutbridge.engines.cpu.describe import usable_cores
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.engines.cpu.simd.sharing import contended_lines
from layoutbridge.testing import assert_product_close
from tests.cases import assert_right, random_values
from tests.described import planning_for

RNG = np.random.default_rng(0)
BACKENDS = pytest.mark.parametrize("backend", ["blas", "kernel"])


def planned(*arguments, compiler=True, **options):
    """The plan for one fixed machine, whatever this one is."""
    with planning_for(HostModel(Machine(4, "avx2", compiler))):
        return lb.plan(*arguments, **options)


def empty(*shape, dtype="f4"):
    return np.empty(shape, dtype)


@pytest.mark.parametrize(
    ("arguments", "backend"),
    [
        ((empty(100, 3, 3), empty(100, 3, 3)), "blas"),
        ((empty(1024, 1024), empty(1024, 1024).T), "blas"),
        ((empty(500_000, 3, 3), empty(500_000, 3, 3)), "kernel"),
        ((empty(8, 10**6), empty(10**6, 8)), "kernel"),
        ((empty(2048, 4096)[:, ::2], empty(2048, 8)), "kernel"),
        (("ab->a", empty(20_000, 3, dtype="u1")), "kernel"),
    ],
    ids=["small", "dense", "tiny batch", "tall", "stepped", "bytes"],
)
def test_kernels_take_only_large_awkward_products(arguments, backend):
    assert planned(*arguments).backend == backend
    assert planned(*arguments, copy=False).copied_bytes == 0


@pytest.mark.parametrize("subscripts", ["ab->a", "ab->b"])
def test_numpy_gets_no_sum_whose_inner_loop_is_short(subscripts):
    assert "[numpy] sum" not in str(planned(subscripts, empty(40_000, 2, dtype="i4")))


@pytest.mark.parametrize(("subscripts", "dtype"), [("abc->b", "f4"), ("abc->ac", "i8")])
def test_sums_that_blas_cannot_read_stay_sums(subscripts, dtype):
    assert "[numpy] sum" in str(
        planned(subscripts, empty(400, 300, 3, dtype=dtype), compiler=False)
    )


@pytest.mark.parametrize("width", [768, 3072])
@pytest.mark.parametrize(("thin_torch", "backend"), [(False, "kernel"), (True, "blas")])
def test_a_few_rows_stay_with_torch_where_it_reads_the_matrix_in_place(width, thin_torch, backend):
    x, weight = torch.ones(8, width), torch.ones(width, width).T
    with planning_for(HostModel(Machine(4, "avx2", thin_torch=thin_torch))):
        assert lb.plan(x, weight).backend == backend
        assert lb.plan(x.numpy(), weight.numpy()).backend == "kernel"
        assert (lb.matmul(x, weight) == width).all()


def test_without_llvmlite_the_kernel_backend_says_what_to_install():
    with pytest.raises(lb.BackendError, match=r"pip install '\.\[fast\]'"):
        planned(empty(2, 2), empty(2, 2), compiler=False, backend="kernel")


@pytest.mark.parametrize("compiler", [False, True])
def test_repacks_are_blockwise_reported_and_refused_on_request(compiler):
    arguments = "aebd,ce->dcba", empty(48, 48, 2000, 48, dtype="f2"), empty(24, 48, dtype="f2")
    plan = planned(*arguments, compiler=compiler)
    assert plan.scratch_bytes == 0
    # No block is packed over and over, nor is any left out of the count.
    assert plan.copied_bytes < 4 * arguments[1].nbytes
    assert compiler or plan.copied_bytes >= 2 * arguments[1].nbytes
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


@pytest.mark.parametrize("compiler", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_an_epilogue_takes_no_scratch_that_grows_with_the_result(compiler, dtype):
    a, line = empty(6000, 16, dtype=dtype), empty(6000, dtype=dtype)
    options = {"bias": line, "scale_a": line[:, None], "activation": "relu"}
    plan = planned(a, a.T, compiler=compiler, **options)
    assert plan.scratch_bytes == 0
    assert dtype == "int8" or "relu(scale_a * " in str(plan)


@BACKENDS
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_lone_integer_wraps_as_an_array_does(backend, rows, activation):
    a, b = np.full((rows, 3), 200, "i4"), np.ones((3, 1), "i4")
    options = {"dtype": "int8", "activation": activation, "backend": backend}
    assert lb.matmul(a, b, **options)[0, 0] == 88
    assert lb.matmul(a[0], b[:, 0], **options) == 88
    assert lb.einsum("i->", a[0], dtype="int8", backend=backend) == 88


@BACKENDS
def test_relu_sees_a_narrow_integer_after_it_has_wrapped(backend):
    a = np.full((40, 2), 10, "i1")
    assert not lb.matmul(a, a.T, activation="relu", backend=backend).any()


@BACKENDS
def test_scales_too_small_for_float32_together_do_not_vanish(backend):
    a = np.full((2, 2), 1e18, "f4")
    result = lb.matmul(a, a, scale_a=1e-25, scale_b=1e-25, backend=backend)
    np.testing.assert_allclose(result, 2e-14, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_kernels_gelu_holds_over_the_whole_range(dtype):
    x = np.array([*np.linspace(-12, 12, 961), -1e30, 1e30, -50, 50, np.inf, np.nan], dtype)
    ours, numpys = (
        lb.matmul(x[:, None], np.ones((1, 2), dtype), activation="gelu", backend=backend)
        for backend in ("kernel", "blas")
    )
    np.testing.assert_allclose(ours, numpys, rtol=8 * np.finfo(dtype).eps, atol=1e-35)


def test_a_plan_names_the_library_that_runs():
    for a, name in ((empty(300, 300, dtype="f8"), "numpy"), (torch.empty(300, 300), "torch")):
        assert f"[{name}]" in str(planned(a, a, backend="blas"))
    z = torch.empty(8, 8, dtype=torch.complex64)
    assert "[torch]" in str(planned(z.mH, z, backend="blas", copy=False))


def test_many_tiny_conjugated_matrices_are_not_multiplied_one_by_one():
    z = torch.randn(10_000, 2, 2, dtype=torch.complex64)
    assert "transb=C" not in str(planned(z.mH, z, compiler=False))
    torch.testing.assert_close(lb.matmul(z.mH, z, backend="kernel", copy=False), z.mH @ z)


@pytest.mark.parametrize("batch", [(), (2, 3)])
@pytest.mark.parametrize("tiny", [False, True])
def test_matrix_units_round_once_and_lose_no_tiny_number(batch, tiny):
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randn(*batch, 320, 320, generator=generator).bfloat16() for _ in "abc")
    a, b = (a * 2.0**-128, b * 2.0**127) if tiny else (a, b)
    with planning_for(HostModel(Machine(1, "avx2", False, bfloat16_units="tiles"))):
        for options in ({}, {"c": c, "beta": 0.5}):
            assert "below 2**-56" in str(lb.plan(a, b.mT, **options))
            assert_product_close(lb.matmul(a, b.mT, **options), a, b.mT, **options)


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "50000 100000"}, 1),
        ({"a/cpu.max": "100000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "90000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, files, most):
    unlimited = usable_cores(tmp_path)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == (most or unlimited)


@pytest.mark.parametrize("size", [300, 420, 512, 600, 777, 1024, 1500])
def test_sixteen_threads_get_even_shares_of_large_blocks(plan_for, size):
    plan_for(cores=16, instructions="avx512", cache_bytes=2 << 20)
    a, b = np.ones((2, size, size), "float16")
    step = lb.plan(a, b, backend="kernel")._schedule.steps[0]
    tasks = block_count(step.cuts, "m", "n") * step.shares
    assert tasks / round_up(tasks, 16) >= 0.75
    assert step.copied_bytes <= 10 * 2 * a.size * 4


def test_only_threads_that_split_a_cache_line_contend_for_it():
    def lines(block, threads):
        cuts = [Cut("m", 64, (4096, 0, 4), block), Cut("n", 100, (4, 0, 256), 100)]
        return contended_lines(cuts, 4, 0, threads)

    assert lines(4, 16) == 16 * 100
    assert 0 < lines(4, 2) < lines(4, 16)
    assert lines(16, 16) == lines(4, 1) == 0


def test_many_threads_do_not_split_a_short_innermost_batch(plan_for):
    plan_for(cores=16, instructions="avx512", cache_bytes=2 << 20, bfloat16_units="tiles")
    a, b = np.random.default_rng(0).integers(-4, 4, (2, 128, 128, 64)).astype("bfloat16")
    (step,) = lb.plan("ikc,jkc->ijc", a, b, backend="kernel")._schedule.steps
    assert block_count(step.cuts, "batch") <= 2
    exact = np.einsum("ikc,jkc->ijc", a.astype("f4"), b.astype("f4"), optimize=True)
    result = lb.einsum("ikc,jkc->ijc", a, b, backend="kernel")
    np.testing.assert_array_equal(result, exact.astype("bfloat16"))
