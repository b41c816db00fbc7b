"""Memory known only by a pointer, a capsule or ``__cuda_array_interface__``."""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.places import TORCH_GPU, fetch

BLOCK = np.arange(6, dtype="f4")
ADDRESS = BLOCK.ctypes.data


def test_from_pointer_reads_any_strides():
    for address in (ADDRESS, np.uint64(ADDRESS), BLOCK.ctypes.data_as(ctypes.c_void_p)):
        assert np.from_dlpack(lb.from_pointer(address, 6, np.float32)).tolist() == BLOCK.tolist()
    x = lb.from_pointer(ADDRESS + 4, [2, 3], torch.float32, (-1, 2), torch.device("cpu"))
    assert lb.convert(x, "numpy").tolist() == [[1, 3, 5], [0, 2, 4]]
    assert lb.matmul(x, np.ones(3, "f4"), like="numpy").tolist() == [9, 6]
    assert lb.convert(lb.from_pointer(0, (0, 3), "Float32"), "torch").shape == (0, 3)


def test_from_pointer_as_an_output():
    out = np.zeros(2, "f4")
    a = lb.from_pointer(ADDRESS, (2, 3), "float32")
    lb.einsum("ij->i", a, out=lb.from_pointer(out.ctypes.data, 2, "float32"))
    assert out.tolist() == [3, 12]
    with pytest.raises(lb.ReadOnlyError):
        lb.einsum("ij->i", a, out=lb.from_pointer(out.ctypes.data, 2, "float32", readonly=True))


def test_the_owner_lives_as_long_as_any_view():
    block = np.ones(4)
    owner = weakref.ref(block)
    view = torch.from_dlpack(lb.from_pointer(block.ctypes.data, 4, "float64", owner=block))[1:]
    del block
    assert owner() is not None
    del view
    assert owner() is None


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (lb.ExchangeError, (0, 3, "float32")),
        (lb.ExchangeError, (-8, 3, "float32")),
        (lb.ExchangeError, (1.5, 3, "float32")),
        (lb.ExchangeError, (ADDRESS, 3, "float32", -(2**50))),
        (lb.ShapeError, (ADDRESS, -1, "float32")),
        (lb.ShapeError, (ADDRESS, (2.0,), "float32")),
        (lb.ShapeError, (ADDRESS, (1,) * 65, "float32")),
        (lb.ShapeError, (ADDRESS, (2**40, 2**40), "float32")),
        (lb.ShapeError, (ADDRESS, (2, 3), "float32", (1,))),
        (lb.ShapeError, (ADDRESS, 1, "float32", 2**70)),
        (lb.DTypeError, (ADDRESS, 3, "text")),
        (lb.DTypeError, (ADDRESS, 3, None)),
        (lb.DTypeError, (ADDRESS, 3, object)),
        (lb.DTypeError, (ADDRESS, 3, ">f4")),
        (lb.DeviceError, (ADDRESS, 3, "float32", None, "tpu")),
    ],
)
def test_impossible_descriptors_are_refused(error, arguments):
    with pytest.raises(error):
        lb.from_pointer(*arguments)


@pytest.mark.parametrize(
    "change",
    [
        {"mask": BLOCK},
        {"typestr": ">f4"},
        {"typestr": "|V2"},
        {"strides": (6,)},
        {"strides": (4, 4)},
        {"shape": (-1,)},
        {"shape": None},
        {"data": (0, False)},
    ],
    ids=str,
)
def test_an_interface_that_dlpack_would_misstate_is_refused(change):
    interface = {"version": 3, "shape": (3,), "typestr": "<f4", "data": (1 << 20, False)}
    with pytest.raises(lb.ExchangeError, match="Cannot inspect x"):
        lb.inspect(SimpleNamespace(__cuda_array_interface__=interface | change))


@pytest.mark.gpu
def test_a_device_pointer_finds_its_device():
    x = TORCH_GPU.put(BLOCK)
    raw = lb.from_pointer(x.data_ptr(), (2, 3), "float32", (1, 2), "cuda", x)
    assert raw.device == "cuda:0"
    assert lb.convert(raw, "cupy").get().tolist() == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(lb.ExchangeError, match="does not know"):
        lb.from_pointer(1 << 20, 6, "float32", device="cuda")


@pytest.mark.gpu
def test_numba_arrays_work_in_every_call():
    from numba import cuda

    values = BLOCK.reshape(2, 3)
    a, out = cuda.to_device(np.asfortranarray(values)), cuda.device_array((2, 2), "f4")
    b, address = TORCH_GPU.put(values.T), a.__cuda_array_interface__["data"][0]
    info = lb.inspect(a)
    assert (info.order, info.device, info.address) == ("column-major", "cuda:0", address)
    assert lb.matmul(a, b, out=out) is out
    np.testing.assert_array_equal(out.copy_to_host(), values @ values.T)
    result = cuda.as_cuda_array(lb.einsum("ik,jk->ij", a, a))
    np.testing.assert_array_equal(result.copy_to_host(), values @ values.T)
    shared = lb.convert(a, "torch")
    assert shared.data_ptr() == address
    np.testing.assert_array_equal(fetch(shared), values)
