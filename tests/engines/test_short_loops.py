"""Rearranged loops write the same elements as NumPy's own, and no others."""

from unittest.mock import patch

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.engines import short_loops
from tests.cases import pick, sample
from tests.places import NUMPY

TYPES = ["u1", "f2", "f4", ">f4", "f8", "c8", "c16"]


def short_shape(rng):
    return [pick(rng, [1, 2, 5]), pick(rng, [2100, 9001]), *rng.choice([1, 2, 3, 7], 2)]


def draw(rng, shape, dtype, writable=False):
    def fill(size, dtype):
        return rng.integers(9, size=size).astype(dtype)

    return sample(rng, NUMPY, shape, dtype, writable=writable, fill=fill)


@pytest.fixture
def rearranged():
    with patch.object(short_loops, "view", wraps=short_loops.view) as view:
        yield
    assert view.call_count > 20


def test_copies(rearranged):
    for seed in range(80):
        rng = np.random.default_rng(seed)
        shape, dtype = short_shape(rng), pick(rng, TYPES)
        source = draw(rng, shape, dtype if seed % 3 else "i2").tensor
        target = draw(rng, shape, dtype, writable=True)
        short_loops.cast(target.tensor, source)
        np.testing.assert_array_equal(target.assert_surroundings_intact(), source)
        copy = short_loops.compacted(source)
        assert copy.flags.c_contiguous
        np.testing.assert_array_equal(copy, source, strict=True)


def test_ufuncs(rearranged):
    for seed in range(80):
        rng = np.random.default_rng(seed)
        shape, dtype = short_shape(rng), pick(rng, TYPES)
        x, y = (draw(rng, [pick(rng, [n, n, 1]) for n in shape], dtype).tensor for _ in "xy")
        out = draw(rng, shape, dtype, writable=True)
        x = x if seed % 4 else out.tensor
        expected = np.broadcast_to(x * y, shape)
        short_loops.apply(np.multiply, x, y, out.tensor)
        np.testing.assert_array_equal(out.assert_surroundings_intact(), expected)


@pytest.mark.parametrize("dtype", ["f4", "c8", "f8"])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("abcd,bd->ac", [(63, 2, 160, 2), (2, 2)]),
        ("abc,bd->adc", [(2003, 5, 2), (5, 10)]),
        ("ac,ade->eacd", [(8, 4), (8, 2, 465)]),
        ("bi,bj->bij", [(10, 476), (10, 3)]),
    ],
)
def test_small_products_with_a_short_last_axis(subscripts, shapes, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(9, size=shape).astype(dtype) for shape in shapes)
    expected = np.einsum(subscripts, a, b)
    for result in (lb.einsum(subscripts, a, b), lb.plan(subscripts, a, b)(a, b)):
        np.testing.assert_array_equal(result, expected)
