"""``lb.Tensor`` is usable as it is, and a producer that may be immutable is never written."""

import gc

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.places import BFLOAT16, FOREIGN, FOREIGN_GPU, Foreign


@pytest.mark.parametrize("dtype", ["f8", "c8", "bool", BFLOAT16])
def test_numpy_shares_its_memory(dtype):
    values = np.arange(12).reshape(3, 4).astype(dtype)[::-1, ::2]
    tensor = lb.convert(values, "dlpack")
    shared = np.asarray(tensor)
    assert shared.ctypes.data == values.ctypes.data
    np.testing.assert_array_equal(shared, values, strict=True)
    assert not np.shares_memory(np.array(tensor), values)
    assert np.asarray(tensor, "c16").dtype == "c16"
    assert (tensor.ndim, tensor.size, tensor.nbytes, len(tensor)) == (2, 6, values.nbytes, 3)
    assert tensor.tolist() == values.tolist()


def test_the_array_keeps_the_memory_alive_and_read_only():
    result = np.asarray(lb.matmul(FOREIGN.put(np.eye(200)), np.eye(200)))
    gc.collect()
    np.testing.assert_array_equal(result, np.eye(200))
    assert not np.asarray(lb.convert(np.broadcast_to(1, (2, 2)), "dlpack")).flags.writeable
    assert np.asarray(lb.from_pointer(0, (0, 3), "f4")).shape == (0, 3)


def test_one_element_is_a_number():
    dot = lb.matmul(Foreign(np.ones(3)), np.ones(3))
    assert (dot.item(), int(dot), float(dot), complex(dot), bool(dot)) == (3, 3, 3, 3, True)
    with pytest.raises(TypeError):
        len(dot)


def test_a_consumer_may_ask_for_a_copy():
    values = np.broadcast_to(np.arange(3.0), (2, 3))
    copy = np.from_dlpack(lb.convert(values, "dlpack"), copy=True)
    np.testing.assert_array_equal(copy, values)
    assert not np.shares_memory(copy, values)


@pytest.mark.gpu
def test_a_gpu_tensor_says_how_to_read_it():
    with pytest.raises(lb.DeviceError, match="device='cpu'"):
        np.asarray(FOREIGN_GPU.put(np.eye(2)).inner)


class Unversioned(Foreign):
    """Like TensorFlow, it gives only capsules that have no flags."""

    def __dlpack__(self, stream=None):
        return self.inner.__dlpack__()


def test_a_producer_that_cannot_say_read_only_is_no_out():
    values = np.ones((2, 2))
    constant = Unversioned(values)
    with pytest.raises(lb.ReadOnlyError, match="no read-only flag"):
        lb.matmul(np.eye(2), np.eye(2), out=constant)
    assert (values == 1).all()
    assert lb.inspect(constant).readonly
    assert (lb.matmul(np.eye(2), constant) == 1).all()
    assert torch.equal(lb.convert(constant, "torch"), torch.from_numpy(values))


def test_an_adapter_vouches_for_its_producer():
    class Mutable(Unversioned):
        pass

    lb.register_adapter(Mutable, lb.Adapter())
    values = np.ones((2, 2))
    lb.matmul(np.eye(2), np.eye(2), out=Mutable(values))
    np.testing.assert_array_equal(values, np.eye(2))
