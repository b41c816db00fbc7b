"""A scalar among einsum's operands is an operand, though it travels with alpha."""

import numpy as np
import pytest

import layoutbridge as lb
from tests.places import NUMPY, TORCH_GPU, each, fetch


@pytest.mark.parametrize("zero", [0, 0.0, np.float32(0), 0j])
def test_a_zero_operand_does_not_hide_nan(zero):
    x = np.float32([np.nan, np.inf, 2])
    np.testing.assert_array_equal(np.isnan(lb.einsum(",i->i", zero, x)), [True, True, False])
    assert np.isnan(lb.einsum("i,,i", x, zero, x))


@each([NUMPY, TORCH_GPU])
def test_a_plan_tells_a_zero_operand_from_the_one_that_it_was_made_with(place):
    x = place.put(np.float32([[np.nan, 1], [1, 1]]))
    result = lb.plan("ij,,jk", x, 1, x)(x, 0, x)
    np.testing.assert_array_equal(fetch(result), [[np.nan, np.nan], [np.nan, 0]])


def test_alpha_of_zero_hides_a_nan_operand():
    np.testing.assert_array_equal(lb.einsum(",i->i", np.nan, np.ones(2), alpha=0), [0, 0])


def test_zero_operands_keep_exact_types():
    for zero, x in ((np.int8(0), np.int8([1, 2])), (False, np.ones(2, bool))):
        np.testing.assert_array_equal(lb.einsum(",i->i", zero, x), zero * x, strict=True)


@pytest.mark.parametrize("scalar", [2**63, 2**70, -(2**70)])
def test_an_integer_too_large_for_int64_does_not_wrap(scalar):
    assert lb.einsum(",i->i", scalar, np.ones(1, "i1")).tolist() == [scalar]


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_numbers_whose_product_no_float_holds_are_refused(scale):
    x = np.full((1, 1), scale**-0.75)
    with pytest.raises(lb.DTypeError, match="outside the range of float64"):
        lb.matmul(x, x, scale_a=scale, scale_b=scale)
    as_tensors = lb.matmul(x, x, scale_a=np.array(scale), scale_b=np.array(scale))
    np.testing.assert_allclose(as_tensors, scale**0.5)
