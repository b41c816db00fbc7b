"""A bound plan follows or refuses every in-place change of its tensors."""

import numpy as np
import pytest

import layoutbridge as lb
from tests.changes import CHANGES
from tests.places import CUPY, NUMPY, TORCH, TORCH_GPU, Foreign, fetch

CASES = [
    pytest.param(place, change, id=f"{place} {name}", marks=[pytest.mark.gpu] * place.is_gpu)
    for place in (NUMPY, TORCH, TORCH_GPU, CUPY)
    for name, change in CHANGES[place.framework].items()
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
