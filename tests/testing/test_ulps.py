"""Distances in the last place, against reported results and against counting."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.testing import NAN_DISTANCE, assert_max_ulp, ulp_distance
from tests.cases import sample
from tests.places import FLOATS, GPU, HOST, each

REPORTED = json.loads((Path(__file__).parents[1] / "data" / "rounding.json").read_text())


def test_reported_distances():
    dot = REPORTED["dot"]
    for name, host, cuda, ulps in [
        *REPORTED["functions"],
        ("dot", dot["host"], dot["cuda"], dot["ulps"]),
    ]:
        assert ulp_distance(np.float32(host), np.float32(cuda)) == ulps, name


@pytest.mark.parametrize(
    "name",
    ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"],
)
def test_every_value_of_a_narrow_type_is_one_step_from_the_next(name):
    size = np.dtype(name).itemsize
    patterns = np.arange(256**size).astype(f"u{size}").view(name)
    with np.errstate(invalid="ignore"):
        wide = patterns.astype(np.float64)
    ordered = np.unique(wide[~np.isnan(wide)]).astype(name)
    np.testing.assert_array_equal(ulp_distance(ordered[0], ordered), np.arange(ordered.size))
    np.testing.assert_array_equal(ulp_distance(patterns, patterns), 0)
    np.testing.assert_array_equal(ulp_distance(patterns[np.isnan(wide)], ordered[3]), NAN_DISTANCE)


@pytest.mark.parametrize("name", FLOATS[:4])
def test_zero_subnormals_infinities_and_nan(name):
    info = ml_dtypes.finfo(name)
    tiny, top = float(info.smallest_subnormal), float(info.max)
    for x, y, ulps in [
        (0.0, -0.0, 0),
        (tiny, -tiny, 2),
        (0.0, float(info.smallest_normal), 2**info.nmant),
        (1.0, 2.0, 2**info.nmant),
        (top, np.inf, 1),
        (-np.inf, np.inf, 2 * (2**info.nexp - 1) * 2**info.nmant),
        (np.nan, -np.nan, 0),
        (np.nan, np.inf, NAN_DISTANCE),
    ]:
        first, second = np.array([x, y], name)
        assert int(ulp_distance(first, second)) == int(ulp_distance(second, first)) == ulps


def test_complex_numbers_integers_and_python_numbers():
    step = 2.0**-23
    assert ulp_distance(np.complex64(1 + 1j), complex(1 + step, 1 + 3 * step)) == 3
    assert ulp_distance([1 + step, 1], torch.ones(2)).tolist() == [1, 0]
    assert ulp_distance(1, 1 + 2.0**-52) == 1
    assert int(ulp_distance(np.int64(-(2**63)), np.int64(2**63 - 2))) == 2**64 - 2
    assert ulp_distance(np.ones(2, ">f4"), np.ones((3, 1), "f4")).shape == (3, 2)
    assert ulp_distance(torch.ones(2, requires_grad=True), 1).tolist() == [0, 0]


@each(HOST + GPU)
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_framework_layout_and_device(place, dtype):
    rng = np.random.default_rng(0)
    for shape in [(), (0, 3), *[(3, 4, 5)] * 12]:
        x = sample(rng, place, shape, dtype)
        assert_max_ulp(x.tensor, x.values, 0)
        assert ulp_distance(x.tensor, -x.values).all()


def test_the_worst_element_is_reported():
    x = np.ones((2, 3), "f4")
    y = x + np.float32([[0, 1, 2], [0, 5, 3]]) * 2**-23
    assert_max_ulp(x, y, 5)
    with pytest.raises(AssertionError, match=r"2 of 6 float32 .* at \(1, 1\).* 5 ulp apart"):
        assert_max_ulp(x, y, 2)
    with pytest.raises(AssertionError, match="only one of them NaN"):
        assert_max_ulp(x, np.nan, 10**12)


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(lb.DTypeError, match="float32 but y is float64"):
        ulp_distance(np.ones(2, "f4"), np.ones(2))
    with pytest.raises(lb.DTypeError, match="not supported"):
        ulp_distance(np.array(["a"]), np.array(["a"]))
    with pytest.raises(lb.ShapeError):
        ulp_distance(np.ones(2), np.ones(3))
    with pytest.raises(lb.ExchangeError, match="Cannot use y"):
        ulp_distance(np.ones(2), np.ma.masked_equal([0.0, 1.0], 0))
    with pytest.raises(lb.OptionError):
        assert_max_ulp(1.0, 1.0, np.nan)
