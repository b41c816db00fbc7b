"""The GPU's grouped kernels: interpreted and compiled anywhere, and run where there is a GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.model import CudaModel
from layoutbridge.engines.gpu.triton.call import Integer, Scalar, leaves, variant_of
from layoutbridge.engines.gpu.triton.compiler import compile_variant
from layoutbridge.engines.gpu.triton.groups.plan import Traits
from layoutbridge.groups.lists import plan_pairs
from layoutbridge.groups.problem import plan_groups, pose_groups
from layoutbridge.planning.loops import Buffer
from layoutbridge.problem.problem import pose
from layoutbridge.problem.settings import Settings
from layoutbridge.testing import assert_groups_close, assert_product_close
from tests.gpu_plans import check_packed_groups, spec
from tests.groups.cases import check_bad_groups
from tests.places import CUPY, TORCH_GPU, capturing, each

PASSED = [Buffer, Scalar, Integer]
SHARED_BYTES = {(8, 0): 163 << 10, (9, 0): 227 << 10, (10, 0): 227 << 10}


def test_the_kernels_in_the_interpreter():
    command = [sys.executable, "-m", "tests.groups.simulated", "3"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "right", done.stderr


def steps_of(form, dtype, m, count, k, n, capability=(9, 0)):
    model = CudaModel(CudaDevice(capability, shared_bytes=SHARED_BYTES[capability]))
    a, b = spec((m, k), dtype), spec((k, n) if form in ("terms", "list") else (count, k, n), dtype)
    if form == "list":
        traits = Traits((m, n, k), (False, True, True))
        return plan_pairs(pose(None, [a, b], {}, Settings()), model, True, traits).steps
    groups = spec((m if form == "index" else count,), "int32")
    problem = pose_groups(form == "index", None, [a, b, groups], {}, Settings())
    return [step for step in plan_groups(problem, model).steps if step.engine.compiles]


@pytest.mark.parametrize(
    ("call", "capability"),
    [
        (("rows", "bfloat16", 65536, 64, 2048, 1408), (9, 0)),
        (("index", "float32", 10**6, 237, 64, 64), (8, 0)),
        (("terms", "complex64", 64, 89, 200000, 64), (10, 0)),
        (("list", "float64", 32, 0, 32, 32), (9, 0)),
    ],
)
def test_the_kernels_compile_and_fit(call, capability):
    for step in steps_of(*call, capability):
        # The launcher writes addresses first, then scalars, then integers.
        passed = [type(x) for _, x in leaves(step.call().arguments) if type(x) in PASSED]
        assert passed == sorted(passed, key=PASSED.index)
        compiled = compile_variant(variant_of(step.call()), capability)
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        assert compiled.metadata.shared <= SHARED_BYTES[capability]


def test_a_growing_batch_compiles_a_handful_of_times():
    steps = [x for m in range(2, 9000, 37) for x in steps_of("rows", "bfloat16", m, 64, 512, 512)]
    assert len({variant_of(step.call()) for step in steps}) <= 8


@pytest.mark.gpu
@each([TORCH_GPU, CUPY])
def test_bad_groups_give_nan(place):
    check_bad_groups(place)


@pytest.mark.gpu
def test_large_groups_of_odd_halves_are_repacked():
    check_packed_groups(TORCH_GPU, 700, [(200, 203), (201, 208), (200, 204), (301, 323)])


@pytest.mark.gpu
def test_a_graph_follows_sizes_that_change():
    a, b = torch.randn(300, 40, device="cuda"), torch.randn(3, 40, 50, device="cuda")
    sizes, index = torch.tensor([100] * 3, device="cuda"), torch.zeros(300, device="cuda").int()

    def calls():
        listed = lb.grouped_matmul([a[:9], a[9:]] * 9, [b[0], b[1]] * 9)
        return lb.ragged_matmul(a, b, sizes), lb.gather_matmul(a, b, index), listed

    calls()
    with capturing(graph := torch.cuda.CUDAGraph()):
        ragged, gathered, listed = calls()
    for new in ([0, 300, 0], [7, 1, 200]):
        sizes.copy_(torch.tensor(new))
        index.random_(3)
        a.normal_()
        graph.replay()
        assert_groups_close(ragged, a, b, new)
        assert_groups_close(gathered, a, b, index=index)
        assert_product_close(listed[-1], a[9:], b[1])


@pytest.mark.gpu
def test_sizes_on_the_host_are_checked_and_sent():
    a, b = torch.randn(30, 4, device="cuda"), torch.randn(2, 4, 5, device="cuda")
    for sizes in ([10, 20], np.array([30, 0], "uint8"), torch.tensor([1, 2])):
        assert_groups_close(lb.ragged_matmul(a, b, sizes), a, b, sizes)
    with pytest.raises(lb.ShapeError, match="adds up"):
        lb.ragged_matmul(a, b, [20, 20])
    with pytest.raises(lb.DeviceError, match="Move sizes"):
        lb.ragged_matmul(a.cpu(), b.cpu(), torch.tensor([1, 2], device="cuda"))
