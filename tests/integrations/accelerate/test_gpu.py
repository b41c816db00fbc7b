"""torch and CuPy on a GPU. Their random calls are in ``test_random_calls``."""

import time

import pytest
import torch

from tests.integrations.accelerate.comparing import accelerated, integers, same, tensor
from tests.places import capturing

pytestmark = pytest.mark.gpu


def pair(dtype="float32"):
    """The framework writes out the broadcast weights, a gigabyte in float32."""
    shapes = (256, 16, 1, 256), (16, 256, 256)
    return [tensor(*shape, dtype=dtype, device="cuda") for shape in shapes]


def test_by_default_a_plan_takes_over_once_it_is_compiled(monkeypatch):
    monkeypatch.setattr("layoutbridge.integrations.accelerate.budget.BUDGET.saved", 1e9)
    (x, y), end = pair(), time.monotonic() + 120
    expected = x @ y
    with accelerated(everything=False) as report:
        while not report.taken:
            assert torch.equal(x @ y, expected)
            assert time.monotonic() < end
    assert "Times on a GPU are estimates" in str(report)


def test_a_gram_matrix_is_computed_as_one_triangle():
    import cupy

    x = tensor(4096, 2048, device="cuda")
    other, y = x + 1, cupy.asarray(x)
    assert same(lambda: x @ x.T)
    assert same(lambda: y @ y.T)
    assert same(lambda: [x @ x.T, x @ other.T]) == 2
    with accelerated(), torch.profiler.profile() as profile:
        (x @ x.T).cpu()
    assert any("triangle" in event.name for event in profile.events())


def test_tf32_and_autocast_stay_with_torch():
    x, y = pair()
    with torch.autocast("cuda"):
        assert not same(lambda: x @ y)
    torch.set_float32_matmul_precision("high")
    try:
        assert not same(lambda: x @ y)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_call_waits_its_turn_on_the_current_stream():
    x, y = pair()
    expected, stream = (x + 1) @ y, torch.cuda.Stream()
    with accelerated() as report:
        x @ y
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            result = (x + 1) @ y
    stream.synchronize()
    assert torch.equal(result, expected)
    assert report.taken == 2


def test_a_graph_captures_torchs_own_kernels():
    (x, y), graph = pair(), torch.cuda.CUDAGraph()
    expected = (x + 1) @ y
    with accelerated() as report, capturing(graph):
        result = x @ y
    x += 1
    graph.replay()
    assert torch.equal(result, expected)
    assert not report.taken


def test_cupys_operator_is_taken_unless_it_has_out_or_is_captured():
    import cupy

    x, y = cupy.asarray(integers(5, 7)), cupy.asarray(integers(7, 3))
    assert same(lambda: x @ y)
    assert not same(lambda: cupy.matmul(x, y, out=cupy.empty((5, 3))))
    assert not same(lambda: x @ x)
    with accelerated() as report, cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        cupy.einsum("ij->ji", x)
        stream.end_capture()
    assert "being captured" in str(report)
