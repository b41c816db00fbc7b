"""A bound plan follows or refuses every in-place change of its tensors."""

import warnings

import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.places import CUPY, NUMPY, TORCH, TORCH_GPU, Foreign, fetch


def assign(name, value):
    def change(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            setattr(x, name, value(x))

    return change


NUMPY_CHANGES = {
    "shrunk": lambda x: x.resize((2, 2), refcheck=False),
    "grown": lambda x: x.resize((400, 400), refcheck=False),
    "reshaped": assign("shape", lambda x: (2, 8)),
    "restrided": assign("strides", lambda x: x.strides[::-1]),
    "retyped": assign("dtype", lambda x: np.int64),
    "byte-swapped": assign("dtype", lambda x: x.dtype.newbyteorder()),
}
TORCH_CHANGES = {
    "transposed": lambda x: x.t_(),
    "shrunk": lambda x: x.resize_(2, 2),
    "unsqueezed": lambda x: x.unsqueeze_(0),
    "restrided": lambda x: x.as_strided_((4, 4), (0, 1)),
    "set": lambda x: x.set_(x.clone()),
    "data transposed": assign("data", lambda x: x.data.T),
    "data retyped": assign("data", lambda x: x.data.view(torch.int64)),
    "data negated": assign("data", lambda x: x.data._neg_view()),
    "storage freed": lambda x: x.untyped_storage().resize_(0),
    "requires grad": lambda x: x.requires_grad_(),
}
CASES = [
    pytest.param(place, change, id=f"{place} {name}", marks=[pytest.mark.gpu] * place.is_gpu)
    for place, changes in (
        (NUMPY, NUMPY_CHANGES),
        (TORCH, TORCH_CHANGES),
        (TORCH_GPU, TORCH_CHANGES),
        (CUPY, {"reshaped": NUMPY_CHANGES["reshaped"]}),
    )
    for name, change in changes.items()
]


def bound(tensors):
    a, b = tensors["a"], tensors["b"]
    keyed = {name: x for name, x in tensors.items() if name not in ("a", "b")}
    run = lb.plan(a, b, **keyed).bind(a, b, **keyed)
    run()
    return run


@pytest.mark.parametrize(("place", "change"), CASES)
@pytest.mark.parametrize("name", ["a", "b", "bias", "out"])
def test_a_change_of_layout_type_or_memory_is_refused(place, change, name):
    values = np.arange(16.0).reshape(4, 4)
    tensors = {x: place.put(values) for x in dict.fromkeys(("a", "b", name, "out"))}
    if place is NUMPY:
        tensors = {name: x.copy() for name, x in tensors.items()}
    run = bound(tensors)
    change(tensors[name])
    with pytest.raises(lb.ExchangeError, match=f"^{name} has moved"):
        run()


def test_only_out_must_stay_writable():
    tensors = {name: np.eye(2) for name in ("a", "b", "out")}
    run = bound(tensors)
    tensors["a"].setflags(write=False)
    run()
    tensors["out"].setflags(write=False)
    with pytest.raises(lb.ExchangeError, match=r"^out has"):
        run()


def test_a_new_mask_is_refused():
    a = np.ma.array(np.eye(2), mask=False)
    run = bound({"a": a, "b": np.eye(2)})
    a[0, 0] = np.ma.masked
    with pytest.raises(lb.ExchangeError, match="masked"):
        run()


def labelled(values):
    import xarray

    return xarray.DataArray(values)


@pytest.mark.parametrize(("wrap", "field"), [(Foreign, "inner"), (labelled, "data")])
def test_a_wrapper_that_is_given_other_memory_is_refused(wrap, field):
    values = np.eye(2)
    b = wrap(values)
    run = bound({"a": np.eye(2), "b": b, "bias": np.float64(1)})
    values *= 2
    np.testing.assert_array_equal(fetch(run()), values + 1)
    setattr(b, field, np.ones((2, 2)))
    with pytest.raises(lb.ExchangeError, match=r"^b has moved"):
        run()
