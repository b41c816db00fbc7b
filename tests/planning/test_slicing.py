"""``memory_limit`` and ``progress``: sliced plans give what whole ones give, in less memory."""

import gc
import pickle
import re
import tracemalloc
import weakref

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.calls import cache
from layoutbridge.core.layout import TensorSpec, compact_strides
from layoutbridge.engines import limits
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.model import CudaModel
from layoutbridge.engines.rule_steps import plan
from layoutbridge.planning.slicing import search
from layoutbridge.problem.problem import pose
from layoutbridge.problem.settings import Settings
from layoutbridge.testing import assert_product_close
from tests.places import NUMPY, TORCH, TORCH_GPU, each_device
from tests.sliced import check_sliced, least_limit

# Whatever the order, an intermediate has more axes than any operand.
CLIQUE = "ab,ac,ad,bc,bd,cd->"


def clique(extent, dtype="float64"):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((extent, extent)).astype(dtype) for _ in range(6)]


@pytest.fixture
def small_device(monkeypatch):
    monkeypatch.setattr(limits, "default_limit", lambda device: limits.ALWAYS_ALLOWED)
    yield
    cache.clear()


@pytest.mark.parametrize(
    "types",
    [["float16", "bfloat16", "float32"], ["float64", "complex64"], ["bool", "int8", "uint32"]],
    ids=",".join,
)
def test_random_calls_in_slices(types):
    assert check_sliced(0, 40, [NUMPY, TORCH], types, backend="blas") > 5


@pytest.mark.gpu
def test_random_calls_in_slices_on_a_gpu():
    assert check_sliced(1, 60, [TORCH_GPU], ["float16", "float32", "complex128"]) > 10


def test_a_plan_that_fits_is_unchanged():
    for arguments in [CLIQUE, *clique(9)], ["ij,jk,kl", *clique(9)[:3]], clique(9)[:2]:
        whole = lb.plan(*arguments)
        assert str(lb.plan(*arguments, memory_limit=whole.scratch_bytes)) == str(whole)
        assert str(lb.plan(*arguments, memory_limit=float("inf"))) == str(whole)


def test_the_memory_that_is_really_used():
    operands, limit = clique(101), 1 << 19
    expected = lb.einsum(CLIQUE, *operands, backend="blas")
    sliced = lb.plan(CLIQUE, *operands, memory_limit=limit, backend="blas")
    assert sliced.scratch_bytes <= limit
    assert re.search(r"slices, to stay within 524,288 bytes: cut the sum over axis", str(sliced))
    sliced(*operands)
    tracemalloc.start()
    try:
        assert sliced(*operands) == pytest.approx(expected)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("subscripts", [CLIQUE, "ab,ac,ad,ae,bc,bd,be,cd,ce,de->e"])
def test_the_least_limit_is_exact(subscripts):
    operands = (clique(5) * 2)[: subscripts.count(",") + 1]
    least = least_limit(subscripts, *operands)
    sliced = lb.plan(subscripts, *operands, memory_limit=least)
    assert sliced.scratch_bytes == least
    assert_product_close(sliced(*operands), subscripts, *operands)
    with pytest.raises(lb.OutOfMemoryError, match=f"memory_limit={least} or more"):
        lb.einsum(subscripts, *operands, memory_limit=least - 1)


def test_hopeless_work_is_refused():
    huge = np.broadcast_to(np.ones(2 * 10**6, np.float32), (10**6, 2 * 10**6))[:, : 10**6]
    with pytest.raises(lb.OutOfMemoryError, match="the default memory_limit"):
        lb.einsum("ab,ac,ad,ae,bc,bd,be,cd,ce,de->", *[huge] * 10)


@pytest.mark.usefixtures("small_device")
def test_the_default_limit_also_holds_for_chains_of_plain_products():
    tall, path = np.ones((3000, 96)), [(0, 1), (0, 1)]
    arguments = "ij,kj,kl->il", tall, tall, tall
    with lb.trace(quiet=True) as calls:
        assert (lb.einsum(*arguments, optimize=path) == 3000 * 96).all()
    assert calls[0].plan.scratch_bytes <= limits.ALWAYS_ALLOWED


def test_a_control_group_lowers_the_hosts_memory(tmp_path):
    physical = limits.host_memory(tmp_path)
    for name, text in {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "123456\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.host_memory(tmp_path) == 123456 < physical


def test_a_sliced_sum_is_rounded_once():
    signs = np.repeat(np.float16([200, -200]), 2048)
    arguments = "i,i,i->", signs, abs(signs), np.ones_like(signs)
    options = {"backend": "blas", "bias": np.float16([3]).reshape(())}
    assert lb.einsum(*arguments, memory_limit=least_limit(*arguments, **options), **options) == 3


def test_thousands_of_parts_lose_no_digits():
    x = np.ones(1 << 18, np.float32)
    y = np.where(np.arange(len(x)) < 4096, 2.0**20, 2.0**-3).astype(np.float32)
    options = {"backend": "blas", "memory_limit": least_limit("i,i,i", x, y, x, backend="blas")}
    assert "slices" in str(lb.plan("i,i,i", x, y, x, **options))
    assert lb.einsum("i,i,i", x, y, x, **options) == np.float32(y.sum(dtype=np.float64))


def test_every_function_and_a_block_take_the_limit():
    a, b = (x.astype(">f4") for x in clique(300)[:2])
    options = {"memory_limit": 1e5, "backend": "blas"}
    with lb.trace(quiet=True) as calls:
        assert_product_close(lb.matmul(a, b, **options), a, b)
        with lb.options(**options):
            assert_product_close(lb.tensordot(a, b, 1), a, b)
            assert (lb.elementwise("ij,ji->ij", a, b) == a + b.T).all()
    assert max(call.plan.scratch_bytes for call in calls) <= 1e5


def test_a_sliced_plan_is_pickled_bound_and_tuned():
    operands, seen = clique(20), []
    options = {"memory_limit": 20_000, "backend": "blas"}
    expected, sliced = lb.einsum(CLIQUE, *operands), lb.plan(CLIQUE, *operands, **options)
    assert str(pickle.loads(pickle.dumps(sliced))) == str(sliced)
    tuned = lb.plan(CLIQUE, *operands, tune=True, progress=lambda x: seen.append(x), **options)
    assert tuned.scratch_bytes <= 20_000
    assert pickle.loads(pickle.dumps(tuned))(*operands) == pytest.approx(expected)
    assert not seen
    assert tuned(*operands) == pytest.approx(expected) == tuned.bind(*operands)()
    assert seen.count(1) == 2


@pytest.mark.parametrize("device", [CudaDevice(), CudaDevice(has_cutensor=False)])
def test_a_gpu_plan_is_sliced_with_aligned_slices(device):
    dtype = lb.inspect(np.float16([1])).dtype
    spec = TensorSpec((3000, 3000), compact_strides((3000, 3000)), dtype, "cuda:0")
    # Our kernels would fuse the large intermediate away.
    problem, model = pose(CLIQUE, [spec] * 6, {}, Settings(backend="cublas")), CudaModel(device)
    assert plan(problem, model).scratch_bytes > 80 << 30
    sliced = limits.plan_within(problem, model, default=40 << 30)
    assert 10 << 30 < sliced.scratch_bytes <= 40 << 30
    assert not any(mode.length % 8 for mode in sliced.steps[0].summed)


@pytest.mark.parametrize("limit", [-1, float("nan"), "1GB", 1j, [1]])
def test_a_limit_that_is_no_number_of_bytes(limit):
    with pytest.raises(lb.OptionError):
        lb.matmul(np.eye(2), np.eye(2), memory_limit=limit)


@each_device
def test_progress_rises_to_one(device):
    operands, seen = [torch.from_numpy(x).to(device) for x in clique(24)], []
    result = lb.einsum(CLIQUE, *operands, memory_limit=20_000, progress=seen.append)
    torch.testing.assert_close(result, torch.einsum(CLIQUE, *operands))
    assert len(seen) > 4
    assert seen == sorted(set(seen))
    assert seen[0] > 0
    assert seen[-1] == 1


def test_a_long_product_is_sliced_to_report_progress(monkeypatch):
    a = np.broadcast_to(np.ones(40_000, np.float32), (20_000, 40_000))[:, :20_000]
    square = np.lib.stride_tricks.as_strided(a, strides=(80_000, 4))
    assert "slices, to report progress" in str(lb.plan(square, square, progress=print))
    monkeypatch.setattr(search, "_REPORT_SECONDS", 1e-6)
    monkeypatch.setattr(search.cuts, "_STEP_COST", 0)
    monkeypatch.setattr(search, "_MOST_LOSS", 2)
    (a, b, *_), seen = clique(150), []
    assert_product_close(lb.matmul(a, b, progress=seen.append, backend="blas"), a, b)
    assert len(seen) > 2


def test_short_and_empty_calls_report_only_their_end():
    seen = []
    with lb.options(progress=seen.append):
        assert lb.einsum("i,,i", np.ones(3), 2.0, np.ones(3)) == 6
        assert lb.matmul(np.ones((0, 2)), np.ones((2, 2))).shape == (0, 2)
        assert lb.elementwise("i,i->i", np.ones(1), np.ones(1)) == 2
    assert seen == [1, 1, 1]


@pytest.mark.parametrize("error", [KeyboardInterrupt, StopIteration, MemoryError, ValueError])
def test_a_callback_stops_the_call_by_raising(error):
    operands, seen = clique(24), []

    def stop(share):
        seen.append(share)
        raise error("enough")

    with pytest.raises(error, match=r"^enough$"):
        lb.einsum(CLIQUE, *operands, memory_limit=20_000, progress=stop)
    assert len(seen) == 1
    assert seen[0] < 1


def test_no_cache_keeps_a_callback():
    class Bar:
        def __call__(self, share):
            self.share = share

    bar, x = Bar(), torch.ones(3, 3, requires_grad=True)
    for operands in [x] * 2, [x] * 3:
        lb.einsum(",".join(["ij"] * len(operands)), *operands, progress=bar).backward()
    assert bar.share == 1
    alive = weakref.ref(bar)
    del bar
    gc.collect()
    assert alive() is None
    with pytest.raises(lb.OptionError, match="must be a function"):
        lb.matmul(x, x, progress=True)
