"""``convert``: its options, its refusals, and the life of shared memory."""

import ctypes
import gc
import threading
import weakref

import jax
import numpy as np
import pyarrow
import pytest
import torch

import layoutbridge as lb
from layoutbridge.exchange import dlpack
from tests.conversion.test_exchange_table import read
from tests.places import Foreign, fetch
from tests.test_package import python

TARGETS = ["numpy", "torch", "jax", "tvm"]
each_target = pytest.mark.parametrize("to", TARGETS)


def aligned(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape).numpy()


def as_numpy(x):
    return np.from_dlpack(x).copy()


@each_target
@pytest.mark.parametrize("source", TARGETS)
def test_a_copy_is_independent_and_compact(source, to):
    values = aligned(3, 4).T
    expected = values.copy()
    result = lb.convert(lb.convert(values, source), to, copy=True)
    values[...] = -1
    np.testing.assert_array_equal(as_numpy(result), expected, strict=True)
    assert lb.inspect(result).strides == (3, 1)


@each_target
def test_copy_none_shares_where_it_can(to):
    x = aligned(3, 4)
    assert read(lb.convert(x, to, copy=None, device="CPU"), to)[1] == x.ctypes.data


def test_the_target_may_be_named_in_any_way():
    for to in (" Torch", torch, torch.ones(1)):
        assert type(lb.convert(aligned(2), to)) is torch.Tensor
    assert isinstance(lb.convert(aligned(2), jax.numpy), jax.Array)
    assert type(lb.convert(aligned(2), "dlpack")) is lb.Tensor
    for device in (torch.device("cpu"), jax.devices("cpu")[0], (1, 0)):
        assert lb.convert(aligned(2), "torch", device=device).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("error", "x", "to", "options"),
    [
        (lb.OptionError, aligned(2), "tensorflow", {}),
        (lb.OptionError, aligned(2), None, {}),
        (lb.OptionError, aligned(2), "torch", {"copy": "never"}),
        (lb.DeviceError, aligned(2), "torch", {"device": "mps"}),
        (lb.DeviceError, aligned(2), "numpy", {"device": "cuda:0"}),
        (lb.DeviceError, lb.from_pointer(1 << 20, 2, "f4", device="cuda:0"), "numpy", {}),
        (lb.DTypeError, np.array(["a"]), "torch", {"copy": True}),
        (lb.ExchangeError, {1.0}, "torch", {}),
        (lb.ExchangeError, np.ma.masked_equal([0, 1], 0), "torch", {"copy": True}),
        (lb.ExchangeError, torch.eye(2).to_sparse(), "numpy", {}),
        (lb.ExchangeError, torch.eye(2, device="meta"), "numpy", {}),
        (lb.ExchangeError, pyarrow.array([1.0, None]), "numpy", {}),
    ],
)
def test_refusals(error, x, to, options):
    with pytest.raises(error):
        lb.convert(x, to, **options)


def packed_field():
    records = np.zeros(3, "u1,f4")
    records["f1"] = 1, 2, 3
    return records["f1"]


Z = torch.tensor([[1 + 2j, 3 - 4j]])


@pytest.mark.parametrize("to", ["numpy", "jax", "tvm"])
@pytest.mark.parametrize("x", [Z.conj(), Z.mH, Z.conj().imag], ids=["conj", "mH", "imag"])
def test_lazy_signs_need_a_copy(x, to):
    with pytest.raises(lb.CopyRequiredError, match="signs"):
        lb.convert(x, to)
    np.testing.assert_array_equal(as_numpy(lb.convert(x, to, copy=None)), fetch(x), strict=True)


@pytest.mark.parametrize("to", ["torch", "jax", "tvm"])
@pytest.mark.parametrize(
    "x",
    [np.arange(3, dtype=">f4"), np.array([1 + 2j], ">c8"), packed_field(), packed_field()[:1]],
    ids=["swapped", "swapped complex", "field", "misaligned"],
)
def test_memory_that_only_numpy_reads_needs_a_copy(x, to):
    with pytest.raises(lb.CopyRequiredError):
        lb.convert(x, to)
    np.testing.assert_array_equal(as_numpy(lb.convert(x, to, copy=None)), x)


def test_a_producer_that_copies_is_found_out():
    class Copier(Foreign):
        def __dlpack__(self, **keywords):
            return self.inner.__dlpack__(**keywords, copy=True)

    with pytest.raises(lb.CopyRequiredError, match="only a copy"):
        lb.convert(Copier(aligned(3)), "numpy", allow_writable=True)
    assert lb.convert(Copier(aligned(3)), "numpy", copy=None).tolist() == [0, 1, 2]


def test_a_consumer_that_copies_is_found_out():
    class Copied(Foreign):
        pass

    class CopyingAdapter(lb.Adapter):
        name = "copied"

        def wrap(self, result):
            return Copied(as_numpy(result))

    lb.register_adapter(Copied, CopyingAdapter())
    with pytest.raises(lb.CopyRequiredError, match="made a copy"):
        lb.convert(aligned(3), "copied")
    assert fetch(lb.convert(aligned(3), "copied", copy=None)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("copy", [False, None, True])
def test_jax_never_narrows(copy):
    x = torch.tensor([2**40 + 7])
    assert lb.convert(x, "jax", copy=copy).item() == 2**40 + 7
    with jax.enable_x64(False), pytest.raises(lb.DTypeError, match="jax_enable_x64"):
        lb.convert(x, "jax", copy=copy)


def test_jax_computes_rightly_on_a_shared_transpose():
    x = aligned(2, 3, 4).transpose(2, 0, 1)
    np.testing.assert_array_equal(jax.jit(lambda y: y * 2)(lb.convert(x, "jax")), x * 2)


def test_read_only_memory_cannot_be_unlocked():
    for x in (jax.numpy.ones(3), jax.numpy.ones(3, "bfloat16"), pyarrow.array([1.0])):
        with pytest.raises(ValueError, match="WRITEABLE"):
            lb.convert(x, "numpy", allow_writable=True).flags.writeable = True


def test_a_derivative_is_never_cut():
    x = torch.ones(3, requires_grad=True)
    for copy in (False, True):
        with pytest.raises(lb.ExchangeError, match="grad"):
            lb.convert(x, "numpy", copy=copy)
        lb.convert(x, "torch", copy=copy).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    with torch.no_grad():
        assert lb.convert(torch.nn.Parameter(x), "numpy").tolist() == [1, 1, 1]
    forward = torch.autograd.forward_ad
    with forward.dual_level():
        dual = forward.make_dual(torch.ones(3), torch.ones(3))
        assert forward.unpack_dual(lb.convert(dual, "torch", copy=True)).tangent is not None
        with pytest.raises(lb.ExchangeError):
            lb.convert(dual, "numpy")


@pytest.mark.parametrize("copy", [False, True])
def test_autocast_changes_nothing(copy):
    with torch.autocast("cpu"):
        x = lb.convert(torch.ones(3), "numpy", copy=copy)
        assert lb.convert(x, "torch", copy=copy).dtype == torch.float32
        assert lb.convert(Z.conj(), "numpy", copy=None)[0, 0] == 1 - 2j
        with pytest.raises(lb.ExchangeError, match="grad"):
            lb.convert(torch.ones(3, requires_grad=True), "numpy", copy=copy)
        assert torch.is_autocast_enabled("cpu")


def test_a_batched_tensor_is_refused():
    with pytest.raises(lb.ExchangeError):
        torch.vmap(lambda row: lb.convert(row, "numpy"))(torch.ones(2, 3))


def test_torch_cannot_move_shared_host_memory():
    x = torch.ones(4, dtype=torch.bfloat16)
    view = lb.convert(x, "numpy")
    with pytest.raises(RuntimeError, match="not resizable"):
        x.resize_(1 << 20)
    assert view.tolist() == [1] * 4


def test_a_view_outlives_a_deleted_jax_array():
    x = jax.numpy.full(1 << 16, 3.0)
    view = lb.convert(x, "numpy")
    x.delete()
    jax.numpy.zeros(1 << 16).block_until_ready()
    assert (view == 3).all()


@each_target
@pytest.mark.parametrize("wrap", [lambda x: x, Foreign, np.ndarray.__dlpack__])
def test_memory_lives_exactly_as_long_as_its_views(wrap, to):
    x = aligned(4)
    owner, view = weakref.ref(x), lb.convert(wrap(x), to)
    del x
    gc.collect()
    assert owner() is not None
    assert as_numpy(view).tolist() == [0, 1, 2, 3]
    views = [view]
    del view
    thread = threading.Thread(target=views.clear)
    thread.start()
    thread.join()
    gc.collect()
    assert owner() is None


class Counted:
    """A producer whose deleter, written in Python, counts its calls."""

    def __init__(self, array):
        self.array, self.exported, self.deleted = array, 0, 0
        self.deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.delete)

    def delete(self, pointer):
        self.deleted += 1
        self.original(pointer)

    def __dlpack__(self, **keywords):
        capsule = self.array.__dlpack__(max_version=(1, 0))
        pointer = dlpack.capsule_pointer(capsule, b"dltensor_versioned")
        field = ctypes.c_void_p.from_address(pointer + 16)
        self.original = type(self.deleter)(field.value)
        field.value = ctypes.cast(self.deleter, ctypes.c_void_p).value
        self.exported += 1
        return capsule

    def __dlpack_device__(self):
        return 1, 0


@each_target
@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("copy", [False, None, True])
@pytest.mark.parametrize("step", [1, -1])
def test_the_deleter_runs_once_on_every_path(step, copy, bare, to):
    producer = Counted(aligned(4)[::step])
    x = producer.__dlpack__() if bare else producer
    try:
        lb.convert(x, to, copy=copy)
    except lb.CopyRequiredError:
        assert step == -1
    del x
    gc.collect()
    assert (producer.exported, producer.deleted) == (1, 1)


@pytest.mark.parametrize("source", TARGETS)
def test_sharing_consumes_a_capsule_and_nothing_else_does(source):
    capsule = lb.convert(aligned(2, 2), source, copy=True).__dlpack__()
    assert lb.inspect(capsule).shape == (2, 2)
    assert lb.matmul(capsule, capsule, like="numpy").tolist() == [[2, 3], [6, 11]]
    assert lb.einsum("ii", capsule, like="numpy") == 3
    with pytest.raises(lb.DeviceError):
        lb.convert(capsule, "numpy", device="cuda:0")
    view = lb.convert(capsule, "numpy")
    with pytest.raises(lb.ExchangeError, match="used up"):
        lb.convert(capsule, "numpy")
    with pytest.raises(RuntimeError):
        torch.from_dlpack(capsule)
    del capsule
    gc.collect()
    assert view.tolist() == [[0, 1], [2, 3]]


def test_memory_stays_flat_and_views_survive_exit():
    code = """
import gc, os, itertools, sys, jax, torch, layoutbridge as lb
from tests.places import Foreign
import psutil
names = ["numpy", "torch", "jax", "tvm"]
makers = [lambda x, name=name: lb.convert(x, name) for name in names]
makers += [Foreign, torch.Tensor.__dlpack__, lambda x: x.numpy()[::-1], lambda x: x[1:]]
cases = itertools.cycle(itertools.product(makers, names, [False, None]))
def churn(count):
    failed = 0
    for make, to, copy in itertools.islice(cases, count):
        try:
            lb.convert(make(torch.ones(1024)), to, copy=copy)
        except lb.CopyRequiredError:
            failed += 1
    gc.collect()
    return failed, psutil.Process().memory_info().rss, sys.getallocatedblocks()
before, after = churn(5_000), churn(100_000)
print(after[0], after[1] - before[1], after[2] - before[2])
alive = [lb.convert(make(torch.ones(8)), to, copy=None) for make in makers for to in names]
alive.append(alive)
"""
    failed, grown, blocks = map(int, python("-c", code).split())
    assert failed > 5_000
    # A leak of 32 bytes a conversion would exceed the first; of one object in 50, the second.
    assert grown < 3 << 20
    assert blocks < 2_000
