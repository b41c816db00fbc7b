"""Lists, buffers and ``__array__`` objects are shared where they can be, and else copied openly."""

import array
import ctypes
import io
from types import SimpleNamespace

import dask.array
import h5py
import jax
import numpy as np
import pandas
import PIL.Image
import pytest
import torch
import xarray

import layoutbridge as lb

VALUES = np.arange(6, dtype="u1").reshape(2, 3)


class OldStyle:
    """Its ``__array__`` dates from before the ``copy`` keyword."""

    def __init__(self, make):
        self.make = make

    def __array__(self, dtype=None):
        return self.make()


def dataset():
    return h5py.File(io.BytesIO(), "w").create_dataset("x", data=VALUES)


SHARED = {
    "memoryview": lambda: memoryview(VALUES.copy()),
    "strided memoryview": lambda: memoryview(VALUES.T.copy().T),
    "array": lambda: array.array("d", [1, 2, 3]),
    "bytearray": lambda: bytearray([1, 2, 3]),
    "ctypes": lambda: (ctypes.c_float * 3)(1, 2, 3),
    "frame": lambda: pandas.DataFrame(VALUES),
    "series": lambda: pandas.Series([1.0, 2, 3]),
    "xarray": lambda: xarray.DataArray(VALUES.copy()),
    "old style": lambda: OldStyle(VALUES.view),
}
COPIED = {
    "list": VALUES.tolist,
    "tuple of arrays": lambda: tuple(VALUES),
    "range": lambda: range(3),
    "mixed frame": lambda: pandas.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": [3, 4]}),
    "h5py": dataset,
    "image": lambda: PIL.Image.fromarray(VALUES),
    "old style copy": lambda: OldStyle(VALUES.copy),
}


def each_of(makers):
    return pytest.mark.parametrize("make", makers.values(), ids=makers)


@each_of(SHARED | COPIED)
def test_it_is_an_operand_and_leaves_the_framework_to_the_others(make):
    x, w = make(), np.arange(6.0).reshape(3, 2)
    for _ in range(2):
        np.testing.assert_array_equal(lb.matmul(x, w), np.asarray(x) @ w, strict=True)
        np.testing.assert_array_equal(lb.einsum("...i->...", x), np.einsum("...i->...", x))
        result = lb.tensordot(x, torch.from_numpy(w), 1)
        assert result.tolist() == (np.asarray(x) @ w).tolist()
        assert isinstance(result, torch.Tensor)


@each_of(SHARED)
def test_memory_is_shared_where_there_is_some(make):
    x = make()
    values = np.asarray(x)
    assert lb.plan("...->...", x, copy=False).copied_bytes == 0
    assert lb.inspect(x).address == values.ctypes.data
    shared = lb.convert(x, "numpy")
    assert (shared.ctypes.data, shared.strides) == (values.ctypes.data, values.strides)
    assert shared.flags.writeable == values.flags.writeable
    assert lb.convert(x, "torch", allow_writable=True).data_ptr() == values.ctypes.data


@each_of(COPIED)
def test_a_copy_is_reported_and_can_be_forbidden(make):
    x = make()
    values, plan = np.asarray(x), lb.plan("...->...", x)
    assert plan.copied_bytes == values.nbytes
    assert "no strided memory to share" in str(plan)
    with pytest.raises(lb.CopyRequiredError):
        lb.einsum("...->...", x, copy=False)
    with pytest.raises(lb.CopyRequiredError):
        lb.plan("...->...", np.asarray(x), copy=False)(x)
    with pytest.raises(lb.CopyRequiredError, match="no strided memory"):
        lb.convert(x, "torch")
    for to in ("numpy", "torch", "jax"):
        np.testing.assert_array_equal(lb.convert(x, to, copy=None), values)


@each_of(COPIED)
def test_a_copy_cannot_be_written_bound_or_inspected(make):
    x = make()
    with pytest.raises(lb.ReadOnlyError, match="would be lost"):
        lb.einsum("...->...", np.asarray(x).copy(), out=x)
    with pytest.raises(lb.ExchangeError, match="Cannot bind"):
        lb.plan("...->...", x).bind(x)
    with pytest.raises(lb.ExchangeError):
        lb.inspect(x)


def test_a_writable_buffer_can_be_out():
    out = array.array("d", [0, 0])
    assert lb.matmul(np.eye(2), [3.0, 4.0], out=out) is out
    assert out.tolist() == [3, 4]
    with pytest.raises(lb.OverlapError):
        lb.matmul(np.eye(2), np.asarray(out), out=out)
    with pytest.raises(lb.ReadOnlyError):
        lb.einsum("i->i", bytearray(2), out=b"ab")


def test_an_interface_on_the_instance_alone_serves():
    x = SimpleNamespace(__array_interface__=VALUES.__array_interface__)
    np.testing.assert_array_equal(lb.matmul(VALUES.T, x), VALUES.T @ VALUES)


def test_lists_serve_as_options_and_in_plans():
    assert lb.matmul([[1, 2]], [[3], [4]], bias=[5], c=[[1]], beta=2).tolist() == [[18]]
    assert lb.plan([[1, 2]], [[3], [4]])([[1, 1]], [[3], [4]]).tolist() == [[7]]


@pytest.mark.parametrize(
    ("error", "x"),
    [
        (lb.ExchangeError, [[1, 2], [3]]),
        (lb.ExchangeError, [torch.ones(2, requires_grad=True)] * 2),
        (lb.ExchangeError, OldStyle(lambda: np.ma.masked_equal(np.eye(2), 0))),
        (lb.ExchangeError, OldStyle(lambda: 1 / 0)),
        (lb.DTypeError, [["a", "b"], ["c", "d"]]),
        (lb.DTypeError, [[None, 1], [2, 3]]),
        (TypeError, {1: 2}),
    ],
)
def test_what_is_no_array_of_numbers_is_refused(error, x):
    with pytest.raises(error, match=r"\bb\b"):
        lb.matmul(np.eye(2), x)


def test_it_names_no_framework():
    with pytest.raises(lb.ExchangeError, match="like must be"):
        lb.matmul(np.eye(2), np.eye(2), like=[1])
    with pytest.raises(lb.OptionError):
        lb.convert(np.eye(2), pandas.Series([1]))


def test_a_dask_array_is_never_gathered():
    with pytest.raises(lb.ExchangeError):
        lb.convert(dask.array.ones(3), "numpy", copy=None)


@pytest.mark.parametrize("side", [23, 24, 100, 333])
def test_numpy_results_are_aligned_so_that_jax_and_tvm_can_share_them(side):
    x = np.ones((side, side))
    results = [lb.matmul(x, x) for _ in range(8)] + [lb.elementwise("ij,ij->ij", x, x)]
    for result in results:
        assert result.flags.c_contiguous and result.flags.writeable
        assert lb.inspect(result).alignment >= 64
        assert (lb.inspect(result).transposed, lb.inspect(result.T).transposed) == (False, True)
    assert isinstance(lb.convert(results[0], "jax"), jax.Array)


@pytest.mark.parametrize("shape", [(), (1,), (3, 5)])
def test_every_numpy_copy_of_convert_is_an_aligned_array(shape):
    for copy in [lb.convert(torch.ones(shape), "numpy", copy=True) for _ in range(8)]:
        assert (type(copy), copy.ctypes.data % 64) == (np.ndarray, 0)
