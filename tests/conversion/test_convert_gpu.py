"""``convert`` on a GPU: stream order, no host wait, no early reuse, and moves between devices."""

import gc
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.conversion.test_exchange_table import Interface, read
from tests.cuda.test_streams import ones, stall
from tests.places import CUPY, GPU, HOST, TORCH_GPU, Foreign, capturing, each, fetch

pytestmark = pytest.mark.gpu

TARGETS = ["torch", "cupy", "jax", "tvm"]


@contextmanager
def producing(source, side):
    """Make ``side`` the source's current stream alone, and give a way to make its tensors."""
    import cupy
    import tvm_ffi

    if source in ("torch", "dlpack"):
        with torch.cuda.stream(side):
            yield (lambda x: x) if source == "torch" else Foreign
    elif source == "tvm":
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), side.cuda_stream):
            yield tvm_ffi.from_dlpack
    else:
        with lb.exchange.registry.adapter_named("cupy").using_stream(side.cuda_stream, 0):
            yield cupy.from_dlpack if source == "cupy" else lambda x: Interface(cupy.from_dlpack(x))


def host_values(result, to):
    """Read a result on its framework's current stream, which is not the producer's."""
    if to == "tvm":
        import cupy

        # TVM and CuPy are both on the default stream here, unless CuPy is the producer.
        with cupy.cuda.Stream.null:
            return cupy.from_dlpack(result).get()
    return fetch(result)


def race(source, to, copy=False):
    """What the consumer reads of a tensor that is still to be doubled on the producer's stream."""
    base, side = ones(64).mul_(1), torch.cuda.Stream()
    torch.cuda.synchronize()
    with producing(source, side) as make:
        x = make(base)
        host_values(lb.convert(x, to, copy=copy), to)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            stall()
            base.mul_(2)
        result = lb.convert(x, to, copy=copy)
        assert not side.query(), "the host waited"
        values = host_values(result, to)
    torch.cuda.synchronize()
    return set(values.tolist())


PAIRS = [
    (source, to)
    for source, own in [
        ("torch", "torch"),
        ("cupy", "cupy"),
        ("tvm", "tvm"),
        ("dlpack", "torch"),
        ("interface", "cupy"),
    ]
    for to in TARGETS
    if to != own
]


@pytest.mark.parametrize(("source", "to"), PAIRS)
def test_the_consumer_waits_for_the_producer(source, to):
    assert race(source, to) == {2}


@pytest.mark.parametrize(("source", "to"), [("torch", "cupy"), ("dlpack", "jax"), ("cupy", "tvm")])
def test_a_copy_waits_for_the_producer(source, to):
    assert race(source, to, copy=True) == {2}


@pytest.mark.parametrize(("source", "to"), [("torch", "cupy"), ("cupy", "torch")])
def test_the_race_is_lost_without_the_ordering(monkeypatch, source, to):
    monkeypatch.setattr("layoutbridge.cuda.streams.order", lambda first, then: None)
    assert race(source, to) == {1}


def test_a_pending_jax_computation_is_ordered_first():
    import jax

    slow = jax.jit(lambda x, n: jax.lax.fori_loop(0, 30, lambda _, y: y @ x, x)[0, :8] + n)
    x = jax.numpy.eye(4096, dtype="float32")
    for n in (1, 2):
        assert lb.convert(slow(x, n), "torch", allow_writable=True).tolist() == [n + 1] + [n] * 7


def test_the_producer_cannot_reuse_memory_that_the_consumer_still_reads():
    import cupy

    def overwrite_free_blocks():
        return [cupy.zeros(1024, "f4") for _ in range(8)]

    side, x = torch.cuda.Stream(), CUPY.put(np.ones(1024, "f4"))
    with torch.cuda.stream(side):
        ones(1024).mul(3)
        overwrite_free_blocks()
        torch.cuda.synchronize()
        stall()
        result = lb.convert(x, "torch") * 3
    del x
    overwrite_free_blocks()
    assert not side.query()
    side.synchronize()
    assert (result == 3).all()


@pytest.mark.parametrize("to", TARGETS)
def test_lent_memory_is_released(to):
    x = ones(64)
    owner = weakref.ref(x)
    view = lb.convert(lb.from_pointer(x.data_ptr(), 64, "float32", device="cuda:0", owner=x), to)
    del x
    assert owner() is not None
    del view
    deadline = time.monotonic() + 10
    while owner() is not None and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert owner() is None


def test_converting_does_not_break_a_graph_capture():
    x, graph = CUPY.put(np.ones(8, "f4")), torch.cuda.CUDAGraph()
    with capturing(graph):
        result = lb.convert(x, "torch") * 2
    x.fill(4)
    graph.replay()
    assert (result == 8).all()


def check_move(place, to, device, expected):
    values = np.arange(12, dtype="f4").reshape(3, 4)
    sources = [place.put(values)]
    if place.framework != "jax":
        sources.append(place.view(values.T.ravel(), (3, 4), (1, 3), 0)[0])
    for x in sources:
        result = lb.convert(x, to, device=device)
        assert lb.inspect(result).device == expected
        assert read(result, to)[2] == values.tobytes()


@each(HOST)
@pytest.mark.parametrize("to", TARGETS)
def test_device_moves_data_to_the_gpu(place, to):
    check_move(place, to, "cuda", "cuda:0")


@each(GPU)
@pytest.mark.parametrize("to", ["numpy", "torch", "jax", "tvm"])
def test_device_moves_data_to_the_host(place, to):
    check_move(place, to, "cpu", "cpu")


def test_naming_the_same_device_still_shares():
    import cupy
    import jax

    x = ones(4)
    for device in ("cuda", "CUDA:0", 0, x.device, cupy.cuda.Device(0), jax.devices("gpu")[0]):
        assert lb.convert(x, "cupy", device=device).data.ptr == x.data_ptr()


def test_float8_and_lazy_signs_are_copied_exactly():
    codes = np.arange(256, dtype="u1")
    x = TORCH_GPU.put(codes).view(torch.float8_e4m3fn)
    assert read(lb.convert(x, "cupy", copy=True), "cupy")[::2] == ("float8_e4m3fn", codes.tobytes())
    z = TORCH_GPU.put(np.array([1 + 2j], "c8")).conj()
    assert lb.convert(z, "cupy", copy=None).get()[0] == 1 - 2j
    assert lb.convert(z, "numpy", device="cpu")[0] == 1 - 2j


def test_pinned_memory_counts_as_host():
    x = torch.ones(4).pin_memory()
    for source in (x, Foreign(x)):
        assert lb.convert(source, "numpy").ctypes.data == x.data_ptr()
