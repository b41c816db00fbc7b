"""Tensors are read faithfully, or refused."""

import ctypes
import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import tvm_ffi
from torch._subclasses import FakeTensorMode

import layoutbridge as lb
from layoutbridge.exchange import dlpack
from tests.cases import pick, random_strides, random_values
from tests.places import CUPY, JAX, JAX_GPU, NUMPY, TORCH, TORCH_GPU, Foreign, each, fetch


@pytest.mark.parametrize(
    ("x", "order", "ld", "transposed", "contiguous"),
    [
        (np.ones((2, 3)), "row-major", 3, False, True),
        (np.ones((2, 3), order="F"), "column-major", 2, False, True),
        (np.ones((3, 2)).T, "column-major", 2, True, True),
        (np.ones((3, 2), order="F").T, "row-major", 3, True, True),
        (np.ones(6).reshape(3, 2).T, "column-major", 2, True, True),
        (np.ones((2, 8))[:, :3], "row-major", 8, False, False),
        (np.ones((4, 6))[::2, ::2], "strided", None, False, False),
        (np.ones((2, 3))[::-1], "strided", None, False, True),
        (np.ones(4), "both", 4, False, True),
        (np.ones(8)[::2], "column-major", 2, False, False),
        (np.ones((0, 3)), "both", 3, False, True),
        (torch.ones(5, 3, 2).mT, "column-major", 2, True, True),
        (torch.empty_strided((2, 3), (1, 2)), "column-major", 2, False, True),
        (torch.ones(2, 3, requires_grad=True), "row-major", 3, False, True),
        (Foreign(np.ones((3, 2)).T), "column-major", 2, None, True),
    ],
)
def test_inspect_classifies(x, order, ld, transposed, contiguous):
    info = lb.inspect(x)
    assert (info.order, info.leading_dimension) == (order, ld)
    assert (info.transposed, info.contiguous) == (transposed, contiguous)


def test_inspect_reports():
    x = torch.ones(9, dtype=torch.bfloat16)[1:].view(2, 4)
    info = lb.inspect(x)
    assert (str(info.dtype), str(info.device), info.readonly) == ("bfloat16", "cpu", False)
    assert (info.address, info.alignment) == (x.data_ptr(), 2)
    assert "row-major, ld 4" in str(info)
    assert lb.inspect(jnp.ones(2)).readonly


@each([NUMPY, TORCH, TORCH_GPU, CUPY])
def test_each_cheap_route_reads_what_dlpack_says(place):
    for seed in range(200):
        rng = np.random.default_rng(seed)
        shape = tuple(map(int, rng.integers(2, 5, rng.integers(0, 4))))
        strides, offset, size = random_strides(rng, shape, negative=place.framework != "torch")
        dtype = pick(rng, ["bool", "int16", "float16", "float32", "complex128"])
        x, _ = place.view(random_values(rng, size, dtype), shape, strides, offset)
        routes = [x, Foreign(x)] + [tvm_ffi.from_dlpack(Foreign(x))] * (
            min(strides, default=0) >= 0
        )
        infos = [lb.inspect(route) for route in routes]
        assert len({(i.shape, i.strides, i.dtype, i.device, i.address) for i in infos}) == 1
        assert infos[0].strides == strides


class Legacy:
    """A producer from before DLPack had versions, which sends NULL strides and a byte offset."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        capsule = self.array.__dlpack__()
        words = (ctypes.c_int64 * 6).from_address(dlpack.capsule_pointer(capsule, b"dltensor"))
        words[0], words[4], words[5] = words[0] - 24, 0, 24
        return capsule

    def __dlpack_device__(self):
        return 1, 0


def test_other_producers():
    import array_api_strict
    import pyarrow

    values = np.arange(6.0).reshape(2, 3)
    for x in (Legacy(values), array_api_strict.asarray(values), tvm_ffi.from_dlpack(values)):
        np.testing.assert_array_equal(np.from_dlpack(lb.matmul(x, values.T)), values @ values.T)
    assert np.from_dlpack(lb.matmul(pyarrow.array([1.0, 2.0]), values)).tolist() == [6, 9, 12]


def test_an_exported_result_lives_as_long_as_its_views():
    result = lb.matmul(Foreign(np.eye(2)), np.eye(2))
    memory, view = weakref.ref(result.owner), torch.from_dlpack(result)
    del result
    gc.collect()
    assert memory() is not None
    assert view.tolist() == [[1, 0], [0, 1]]
    del view
    assert memory() is None


def test_a_third_party_adapter():
    class Boxed(Foreign):
        pass

    class BoxAdapter(lb.Adapter):
        name = "Box"

        def wrap(self, result):
            return Boxed(result)

    lb.register_adapter(Boxed, BoxAdapter())
    x = np.eye(2)
    for result in (lb.matmul(Boxed(x), x), lb.matmul(x, x, like="box")):
        assert type(result) is Boxed
        np.testing.assert_array_equal(fetch(result), x)


def test_subclasses_give_the_same_values():
    values = np.arange(4.0).reshape(2, 2)
    for x in (values.view(np.recarray), np.ma.array(values, mask=False)):
        np.testing.assert_array_equal(lb.matmul(x, x), values @ values, strict=True)
    weight = torch.nn.Parameter(torch.from_numpy(values))
    with torch.no_grad():
        np.testing.assert_array_equal(lb.matmul(weight, weight), values @ values)


def freed():
    x = torch.ones(2000, 2)[-2:]
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ma.masked_equal(np.eye(2), 0),
        lambda: FakeTensorMode().from_tensor(torch.eye(2)),
        lambda: torch.eye(2, device="meta"),
        lambda: torch._efficientzerotensor((2, 2)),
        lambda: torch.eye(2).to_sparse(),
        lambda: Foreign(torch._efficientzerotensor((2, 2))),
        freed,
    ],
)
def test_tensors_whose_memory_is_not_their_values_are_refused(make):
    with pytest.raises(lb.ExchangeError, match="Cannot use b"):
        lb.matmul(np.eye(2), make())


@each([JAX, JAX_GPU])
def test_a_deleted_jax_array_is_refused(place):
    x = place.put(np.eye(2))
    x.delete()
    with pytest.raises(lb.ExchangeError, match="deleted"):
        lb.matmul(x, x)


def test_a_derivative_is_never_cut():
    with pytest.raises(lb.ExchangeError):
        lb.matmul(np.eye(2), torch.eye(2, requires_grad=True))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(lb.ExchangeError):
        lb.matmul(np.eye(2), torch.autograd.forward_ad.make_dual(torch.eye(2), torch.eye(2)))


@each([TORCH, TORCH_GPU])
def test_overwriting_a_saved_tensor_fails_at_backward(place):
    weight, saved, x = (place.put(np.eye(2)) for _ in range(3))
    loss = (weight.requires_grad_() * saved).sum()
    lb.matmul(x, x, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_managed_memory_counts_as_its_device():
    import cupy

    x = cupy.ndarray((2, 2), "f4", cupy.cuda.malloc_managed(16))
    x[...] = 2
    assert lb.inspect(Foreign(x)).device == "cuda:0"
    assert (fetch(lb.matmul(x, Foreign(x))) == 8).all()


def test_a_producer_whose_attributes_raise_is_refused():
    proxy = type("Proxy", (), {"__dlpack__": property(lambda self: 1 / 0)})()
    with pytest.raises(lb.ExchangeError, match="ZeroDivisionError"):
        lb.matmul(proxy, np.eye(2))


def test_a_result_follows_the_mode_of_its_own_call():
    x = torch.ones(3, 7)
    with torch.inference_mode():
        assert lb.matmul(x, x.T).is_inference()
    assert not lb.matmul(x, x.T).is_inference()
