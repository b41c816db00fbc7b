"""GPU discipline: the caller's stream, no host wait, valid memory, and graph capture."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.places import CUPY, GPU, TORCH_GPU, Foreign, capturing, each, fetch

pytestmark = pytest.mark.gpu


def stall():
    """Keep torch's current stream busy for a few tenths of a second."""
    torch.cuda._sleep(600_000_000)


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, device="cuda", dtype=dtype)


# One for each mechanism: a plain call, pointer tables, scratch memory and workspace.
ROUTES = {
    "plain": lambda: (ones(32, 16), ones(16, 8)),
    "heads": lambda: (ones(2, 5, 3, 16).transpose(1, 2), ones(2, 7, 3, 16).permute(0, 2, 3, 1)),
    "repacked": lambda: (ones(64, 32)[::2, ::2], ones(16, 8)),
    "split": lambda: (ones(64, 16384, dtype=torch.half), ones(16384, 64, dtype=torch.half)),
}
each_route = pytest.mark.parametrize("route", ROUTES)


@each_route
@pytest.mark.parametrize("named", [False, True])
def test_work_is_queued_on_the_callers_stream_without_waiting(route, named):
    a, b = ROUTES[route]()
    side = torch.cuda.Stream()
    # The first use of a kernel loads it, for which CUDA may wait.
    lb.matmul(a, b, stream=side)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        lb.matmul(a.mul_(1), b)
        torch.cuda.synchronize()
        stall()
        a.mul_(2)
        result = None if named else lb.matmul(a, b)
    result = lb.matmul(a, b, stream=side) if named else result
    assert not side.query()
    side.synchronize()
    assert (result == 2 * a.shape[-1]).all()


@each(GPU)
@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["torch", "dlpack"])
def test_another_frameworks_producer_is_ordered_first(place, wrap):
    a, b, side = place.put(np.ones((8, 16), "f4")), ones(16, 4), torch.cuda.Stream()
    lb.matmul(a, wrap(b.mul_(1)))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        stall()
        result = lb.matmul(a, wrap(b.mul_(3)))
        assert not side.query()
        assert (fetch(result) == 48).all()


def test_a_pending_jax_computation_is_ordered_first():
    import jax

    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, y: y @ x, x)[:8, :8] * 3)
    x, b = jax.numpy.eye(4096, dtype="float32"), ones(8, 4)
    lb.matmul(slow(x), b, like="torch")
    assert (lb.matmul(slow(x), b, like="torch") == 3).all()


def test_another_framework_cannot_overwrite_an_operand_too_early():
    a, b = ones(8, 16), CUPY.put(np.ones((16, 4), "f4"))
    b *= 1
    lb.matmul(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        result = lb.matmul(a, b)
        b *= 0
        assert (result == 16).all()


@each([TORCH_GPU, CUPY])
def test_operands_outlive_work_on_a_named_stream(place):
    a, b, side = place.put(np.ones((8, 16), "f4")), ones(16, 4), torch.cuda.Stream()
    lb.matmul(a, b, stream=side.cuda_stream)
    with torch.cuda.stream(side):
        stall()
    foreign = Foreign(ones(16, 4))
    results, reference = [lb.matmul(a, x, stream=side) for x in (b, foreign)], weakref.ref(foreign)
    del a, b, foreign
    # These would take the operands' memory, if it were free.
    others = [torch.zeros(16, 4, device="cuda"), place.put(np.zeros((8, 16), "f4"))]
    assert reference() is not None
    side.synchronize()
    assert all((fetch(x) == 16).all() for x in results) and not any(x.any() for x in others)
    deadline = time.monotonic() + 10
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert reference() is None


@each_route
def test_concurrent_streams_share_no_workspace(route):
    streams, operands = [torch.cuda.Stream() for _ in range(4)], [ROUTES[route]() for _ in range(4)]
    for i, (a, _) in enumerate(operands):
        a.fill_(i / 4)
    results = []
    for _ in range(50):
        for i, stream in enumerate(streams):
            results.append((i, lb.matmul(*operands[i], stream=stream)))
    torch.cuda.synchronize()
    assert all((result == i / 4 * a.shape[-1]).all() for i, result in results)


@each_route
def test_torch_graph_capture_even_of_a_first_call(route):
    a, b = ROUTES[route]()
    graph = torch.cuda.CUDAGraph()
    with capturing(graph):
        result = lb.matmul(a, b, alpha=0.5)
    for value in (2, 4):
        a.fill_(value)
        lb.matmul(*ROUTES[route]())
        graph.replay()
        assert (result == value / 2 * a.shape[-1]).all()


@each_route
def test_cupy_graph_capture(route):
    import cupy

    a, b = ROUTES[route]()
    x, y = cupy.from_dlpack(a), cupy.from_dlpack(b)
    out = lb.matmul(x, y)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        lb.matmul(x, y, out=out)
        graph = stream.end_capture()
    for value in (2, 3):
        a.fill_(value)
        graph.launch()
        assert (out == value * a.shape[-1]).all()


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("kind", ["result", "jax result", "view"])
def test_memory_can_be_dropped_during_a_capture(kind, non_blocking):
    import cupy

    source, counter = ones(8, 8), cupy.zeros(4)
    owner = weakref.ref(source)
    x = lb.from_pointer(source.data_ptr(), (8, 8), "float32", device="cuda:0", owner=source)
    like = "jax" if kind == "jax result" else None
    dropped = lb.convert(x, "torch") if kind == "view" else lb.matmul(x, x, like=like)
    counter += 1
    del source, x
    torch.cuda.synchronize()
    time.sleep(0.05)
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        counter += 1
        del dropped
        time.sleep(0.02)
        graph = stream.end_capture()
    graph.launch()
    assert (counter == 2).all()
    deadline = time.monotonic() + 10
    while owner() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert owner() is None


def bound_kernel():
    a, b, out = ones(16, 16), ones(16, 16), ones(16, 16)
    return a, out, lb.plan(a, b, out=out, backend="kernel", alpha=0.5).bind(a, b, out=out)


def test_a_bound_kernel_follows_the_current_stream_and_may_be_dropped_early():
    a, out, run = bound_kernel()
    run()
    a.mul_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        stall()
        a.mul_(3)
        assert run() is out
        del run
        assert not side.query(), "the host waited"
    side.synchronize()
    assert (out == 24).all()


def test_a_kernel_can_be_bound_run_and_dropped_during_a_capture():
    a, out, earlier = bound_kernel()
    graph, twice = torch.cuda.CUDAGraph(), ones(16, 16)
    with capturing(graph):
        earlier()
        later = lb.plan(out, out, backend="kernel").bind(out, out, out=twice)
        later()
        del later
    a.fill_(2)
    graph.replay()
    assert (twice == 16**3).all()


def test_threads_share_a_bound_kernel():
    a, out = ones(16, 16), ones(16, 16)
    run = lb.plan(a, a, out=out, beta=1, backend="kernel").bind(a, a, out=out)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: run(), range(2000)))
    assert (out == 1 + 16 * 2000).all()


def test_the_current_device_is_left_as_it_was():
    last = torch.cuda.device_count() - 1
    x = torch.ones(4, 4, device=last)
    result = lb.matmul(x, x)
    assert (result.device, torch.cuda.current_device()) == (x.device, 0)
    assert (result == 4).all()


@pytest.mark.parametrize("rows", [2**30 + 8, 2**31 + 8])
def test_strides_past_32_bits(rows):
    base = torch.zeros(2 * rows + 128, device="cuda", dtype=torch.half)
    b = torch.eye(64, device="cuda", dtype=torch.half)
    for step in (1, 2):
        a = base.as_strided((3, 64), (rows, step))
        a.copy_(torch.arange(192).view(3, 64))
        assert torch.equal(lb.matmul(a, b), a)
        assert torch.equal(lb.matmul(a[:, None], b.expand(3, 64, 64).clone())[:, 0], a)
        assert torch.equal(
            lb.matmul(a.clone(), b, out=a, alpha=2)[2], 2 * torch.arange(128, 192).cuda()
        )


def test_more_than_two_to_the_31_elements():
    a = ones(2**25 + 64, 64, dtype=torch.half)
    a[-1] = 2
    result = lb.matmul(a, ones(64, 8, dtype=torch.half))
    assert (result[:-1] == 64).all()
    assert (result[-1] == 128).all()


@pytest.mark.parametrize("backend", ["cublas", "cutensor", "kernel"])
def test_every_backend_can_be_captured_after_a_warm_up(backend):
    a, b = ROUTES["heads"]()
    lb.matmul(a, b, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with capturing(graph):
        result = lb.matmul(a, b, backend=backend)
    a.fill_(2)
    graph.replay()
    assert (result == 32).all()


def test_a_result_that_dies_in_a_garbage_cycle_is_freed_safely():
    x = Foreign(ones(64, 64))
    for _ in range(200):
        result = lb.matmul(x, x)
        cycle = [result.ready, result]
        cycle.append(cycle)
        memory = weakref.ref(result.owner)
        del result, cycle
        gc.collect(1)
    # A background thread holds each result until its work has ended.
    deadline = time.monotonic() + 10
    while memory() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
        gc.collect()
    assert memory() is None
    assert (fetch(lb.matmul(x, x)) == 64).all()
