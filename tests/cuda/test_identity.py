"""Streams, contexts and memory are the caller's, whichever framework or thread names them."""

import threading

import pytest
import torch

import layoutbridge as lb
from tests.cuda.test_streams import ROUTES, each_route, ones, stall
from tests.places import capturing
from tests.test_package import python

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("given_out", [False, True])
def test_cupys_async_pool_does_not_reuse_what_a_named_stream_still_writes(given_out):
    import cupy

    side, n = torch.cuda.Stream(), 1024
    with cupy.cuda.using_allocator(cupy.cuda.MemoryAsyncPool().malloc):
        a, b = cupy.ones((2 * n, 2 * n), "f4")[::2, ::2], cupy.ones((n, n), "f4")
        out = cupy.zeros((n, n), "f4") if given_out else None
        for _ in range(2):
            with torch.cuda.stream(side):
                stall()
            lb.matmul(a, b, out, backend="cublas", stream=side)
            bystanders = [cupy.full(n * n, 7, "f4") for _ in range(8)]
            torch.cuda.synchronize()
            assert all((x == 7).all() for x in bystanders)


def test_a_view_dropped_in_another_thread_waits_for_the_per_thread_stream():
    import cupy

    side, views, got = torch.cuda.Stream(), [], cupy.zeros(1 << 20, "f4")
    queued, leave = threading.Event(), threading.Event()
    cupy.copyto(got, cupy.zeros_like(got))
    torch.cuda.synchronize()

    def consume():
        with torch.cuda.stream(side), cupy.cuda.Stream.ptds:
            views.append(lb.convert(ones(1 << 20), "cupy"))
            with torch.cuda.stream(torch.cuda.ExternalStream(2)):
                stall()
            cupy.copyto(got, views[0])
        queued.set()
        leave.wait()

    thread = threading.Thread(target=consume)
    thread.start()
    queued.wait()
    views.clear()
    with torch.cuda.stream(side):
        others = [torch.full((1 << 20,), 9.0, device="cuda") for _ in range(2)]
    torch.cuda.synchronize()
    leave.set()
    thread.join()
    assert (got == 1).all() and (others[0] == 9).all()


GREEN = """
import torch, layoutbridge as lb
from torch.cuda.green_contexts import GreenContext
a, b = torch.zeros(2, 512, 512, device="cuda")
b.fill_(1).clone(), torch.cuda._sleep(1), lb.matmul(a, b, backend="kernel")
context = GreenContext.create(num_sms=16, device_id=0)
context.set_context()
for value, backend in enumerate([None, "cublas", "kernel", "kernel"]):
    torch.cuda._sleep(100_000_000)
    print(lb.matmul(a.fill_(value), b, backend=backend, alpha=1 + value // 3).clone()[0, 0].item())
context.pop_context()
"""


def test_work_stays_in_a_green_context():
    assert python("-c", GREEN).split() == ["0.0", "512.0", "1024.0", "3072.0"]


@pytest.mark.parametrize("how", ["named", "converted", "named cupy"])
def test_a_host_that_runs_ahead_holds_bounded_memory(how):
    import cupy

    side, n, pool = cupy.cuda.Stream(non_blocking=True), 4096, cupy.cuda.MemoryPool()
    w, out = ones(n, n, dtype=torch.half), ones(n, n, dtype=torch.half)
    w_cupy, out_cupy = (lb.convert(x, "cupy") for x in (w, out))

    def step():
        if how == "named cupy":
            return lb.matmul(cupy.ones((n, n), "f2"), w_cupy, out_cupy, stream=side)
        if how == "named":
            return lb.matmul(torch.ones_like(w), w, out, stream=side)
        with side:
            return lb.matmul(lb.convert(torch.ones_like(w), "cupy"), w_cupy, out_cupy)

    torch.cuda.empty_cache()
    room, total = 1 << 30, torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
    pool.set_limit(room)
    try:
        with cupy.cuda.using_allocator(pool.malloc):
            step()
            with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
                stall()
            for _ in range(100):
                step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.synchronize()
    assert (out == n).all()


def test_tables_of_pointers_reach_a_busy_stream_without_a_wait():
    q = ones(256, 16, 64, 16, dtype=torch.half).transpose(1, 2)
    out = lb.matmul(q, q, backend="cublas", copy=False)
    assert "pointer array" in str(lb.plan(q, q, backend="cublas", copy=False))
    torch.cuda.synchronize()
    torch.cuda._sleep(3_000_000_000)
    busy = torch.cuda.Event()
    busy.record()
    for _ in range(30):
        lb.matmul(q, q, out, backend="cublas", copy=False)
    assert not busy.query()
    assert (out == 16).all()


def as_pointer(x):
    return lb.from_pointer(x.data_ptr(), x.shape, x.dtype, x.stride(), "cuda", owner=x)


def as_cupy(x):
    return lb.convert(x, "cupy")


@each_route
@pytest.mark.parametrize("foreign", [as_cupy, as_pointer])
@pytest.mark.parametrize("role", ["first", "both", "out", "copy"])
def test_work_on_other_frameworks_tensors_joins_torchs_capture(route, foreign, role):
    a, b = ROUTES[route]()
    x, y, out = foreign(a), foreign(b), torch.empty_like(a @ b)
    z = foreign(out)
    call = {
        "first": lambda: lb.matmul(x, b),
        "both": lambda: lb.matmul(x, y),
        "out": lambda: lb.matmul(a, b, z),
        "copy": lambda: lb.matmul(lb.convert(a, "cupy", copy=True), b),
    }[role]
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with capturing(graph):
        a.mul_(2)
        result = lb.convert(call(), "torch") + 0
    for replay in (1, 2):
        graph.replay()
        assert (result == 2**replay * a.shape[-1]).all()


FIRST_USE = """
import sys, torch, layoutbridge as lb
a, graph = torch.ones(8, 24, 24, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = lb.einsum("ikl,jlk->ij", a, a, backend=sys.argv[1])
a.fill_(2)
graph.replay()
print(result[0, 0].item())
"""


@pytest.mark.parametrize("backend", ["cublas", "cutensor", "kernel"])
def test_the_first_use_of_a_backend_can_be_captured(backend):
    assert float(python("-c", FIRST_USE, backend)) == 4 * 24 * 24
