"""The bound admits every honest way to round, and no bug."""

from fractions import Fraction

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.testing import assert_product_close, error_bound
from tests.cases import einsum_case, random_values, sample
from tests.places import EXACT, FLOATS, GPU, HOST, each
from tests.testing.test_ulps import REPORTED


def operands(dtype="float32", m=5, k=64, n=7):
    rng = np.random.default_rng(k)
    return random_values(rng, (m, k), dtype), random_values(rng, (k, n), dtype)


def assert_refused(*arguments, match="than rounding explains", **options):
    with pytest.raises(AssertionError, match=match):
        assert_product_close(*arguments, **options)


def to_tf32(x, carry=0x1000):
    return ((x.view("u4") + np.uint32(carry)) & np.uint32(0xFFFFE000)).view("f4")


def truncated(x):
    nearest = x.astype("f4")
    return np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, np.float32(0)), nearest)


def test_both_reported_dot_products_pass():
    dot = REPORTED["dot"]
    for result in (dot["host"], dot["cuda"]):
        assert_product_close(np.float32(result), np.float32(dot["a"]), np.float32(dot["b"]))


@pytest.mark.parametrize("carry", [0, 0x1000])
@pytest.mark.parametrize("shift", [0, 4])
def test_tf32_operands_pass_only_as_tf32(carry, shift):
    a, b = (x + np.float32(shift) for x in operands())
    result = to_tf32(a, carry) @ to_tf32(b, carry)
    assert_product_close(result, a, b, precision="TF32")
    assert_refused(result, a, b)
    assert_refused(result, a, b, precision="split")


@pytest.mark.parametrize("dtype", FLOATS + EXACT[1:])
def test_a_dropped_term_and_a_transposed_operand_fail(dtype):
    a, b = operands(dtype, 64, 64, 64)
    assert_product_close(lb.matmul(a, b), a, b)
    assert_refused(lb.matmul(a[:, 1:], b[1:]), a, b)
    assert_refused(lb.matmul(a.T, b), a, b)


def test_float32_sums_fail_as_float64_and_float16_sums_as_float16():
    a, b = operands("float64")
    assert_refused((a.astype("f4") @ b.astype("f4")).astype("f8"), a, b)
    a, b = operands("float16")
    assert_refused(sum(np.outer(a[:, i], b[i]) for i in range(64)), a, b)


@pytest.mark.parametrize("scale", [1, 2.0**-70, 2.0**-74, 2.0**55])
@pytest.mark.parametrize("k", [1, 2, 300])
def test_any_order_passes_even_if_each_step_truncates(scale, k):
    a, b = (np.abs(x) * np.float32(scale) for x in operands(k=k))
    terms = a.astype("f8").T[:, :, None] * b.astype("f8")[:, None, :]
    for order in (terms, np.sort(terms, axis=0)[::-1], truncated(terms).astype("f8")):
        total = np.zeros(terms.shape[1:], "f4")
        for term in order:
            total = truncated(total + term)
        assert_product_close(total, a, b)


def test_the_worst_case_nearly_reaches_the_bound():
    a = np.float32([1] + [2.0**-23 * (1 - 2.0**-20)] * 999)
    ones = np.ones_like(a)
    # Truncation drops every small term.
    assert_product_close(np.float32(1), a, ones)
    assert error_bound(a, ones) < 1.01 * 999 * 2.0**-23


def test_float64_is_judged_against_more_than_float64():
    a, b = (x.ravel() for x in operands("float64", 1, 8, 1))
    exact = sum(Fraction(x) * Fraction(y) for x, y in zip(a, b, strict=True))
    bound = Fraction(float(error_bound(a, b)))
    for sign in (1, -1):
        assert_product_close(float(exact + sign * bound * 9 / 10), a, b)
        if np.finfo(np.longdouble).nmant > 52:
            assert_refused(float(exact + sign * bound * 11 / 10), a, b)


def test_each_precision_adds_its_share():
    a, b = operands()
    size, full = np.abs(a).astype("f8") @ np.abs(b), error_bound(a, b)
    assert (full.shape, full.dtype) == ((5, 7), "f8")
    for precision, share in (("split", 2.0**-20), ("tf32", 2.0**-9)):
        extra = error_bound(a, b, precision=precision) - full
        np.testing.assert_allclose(extra, share * size, rtol=1e-3)
    a, b = operands("float64")
    np.testing.assert_array_equal(error_bound(a, b, precision="tf32"), error_bound(a, b))
    assert not error_bound(*operands("int8")).any()


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int16", "uint64", "bool"])
def test_subscripts_are_read_as_numpy_reads_them(dtype):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        subscripts, shapes = einsum_case(rng)
        values = [random_values(rng, shape, dtype) for shape in shapes]
        result = np.einsum(subscripts, *values)
        assert_product_close(result, subscripts, *values)
        if np.any(result):
            assert_refused(np.zeros_like(result), subscripts, *values)


def test_label_lists_scalars_and_large_contractions():
    a, b = operands(m=40, n=50)
    assert_product_close(a @ b, a, [0, 1], b, [1, 2])
    assert_product_close(0.1 * (a @ b), "ij,,jk", a, 0.1, b)
    assert_product_close(a @ b @ b.T, "ij,jk,lk->il", a, b, b)
    assert_refused(a @ b, "ij,jk->ki", a, b, match=r"shape \(40, 50\)")


@pytest.mark.parametrize("dtype", FLOATS[:4])
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_every_part_of_the_epilogue_counts(dtype, activation):
    a, b = operands(dtype)
    c, bias = a[:, :7], b[0]
    x = 0.3 * (a.astype("f8") @ b.astype("f8")) - 2 * c.astype("f8") + bias.astype("f8")
    gelu = x / (1 + np.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))
    result = {None: x, "relu": np.maximum(x, 0), "gelu": gelu}[activation].astype(dtype)
    options = {"alpha": 0.3, "beta": -2, "c": c, "bias": bias, "activation": activation}
    assert_product_close(result, a, b, **options)
    other = "relu" if activation != "relu" else "gelu"
    for change in ({"alpha": 1}, {"beta": 0}, {"bias": None}, {"activation": other}):
        assert_refused(result, a, b, **options | change)


def test_float8_with_scales():
    a, b = operands("float8_e4m3fn")
    result = a.astype("f4") @ b.astype("f4") * np.float32(1.5)
    assert_product_close(result, a, b, scale_a=0.5, scale_b=np.float32([3]))
    assert_refused(result, a, b, scale_a=0.5)
    np.testing.assert_array_equal(error_bound(a, b), error_bound(a, b, dtype="float32"))


def test_nan_and_infinity_must_be_where_ieee_puts_them():
    a, b = np.float32([[np.inf, 1], [np.nan, 1], [1, 2]]), np.ones(2, "f4")
    assert_product_close(np.float32([np.inf, np.nan, 3]), a, b)
    for wrong in ([-np.inf, np.nan, 3], [np.nan] * 2 + [3], [np.inf, 1, 3], [np.inf, np.nan] * 2):
        assert_refused(np.float32(wrong[:3]), a, b)
    assert_product_close(np.complex64([np.nan, np.inf, 3]), a.astype("c8"), b)
    assert_product_close(np.zeros(3, "f4"), a, b, alpha=0, beta=0, c=a[:, 0])


def test_overflow_passes_only_where_it_can_happen():
    a = np.float16([200, 200])
    assert_product_close(np.float16(np.inf), a, a)
    for wrong in (-np.inf, np.nan, 65504):
        assert_refused(np.float16(wrong), a, a)
    assert_refused(np.float16(np.nan), a, a * np.float16([1, -1]))
    big, signs = np.float32([3e38, 3e38, 3e38]), np.float32([1, 1, -1])
    assert error_bound(big, signs) == np.inf
    for possible in (3e38, np.inf):
        assert_product_close(np.float32(possible), big, signs)


@each(HOST + GPU)
def test_any_framework_layout_and_device(place):
    rng = np.random.default_rng(0)
    for dtype in FLOATS:
        a, b = (sample(rng, place, shape, dtype) for shape in ((2, 3, 4), (4, 5)))
        assert_product_close(lb.matmul(a.tensor, b.tensor), a.tensor, b.tensor)
        np.testing.assert_allclose(error_bound(a.tensor, b.tensor), error_bound(a.values, b.values))


def test_the_worst_element_is_reported_with_its_distance_and_bound():
    a, b = np.ones((2, 4), "f4"), np.ones((4, 3), "f4")
    result = a @ b + np.float32([[0, 20, 0], [0, 0, 64]]) * 2**-21
    report = r"2 of 6 .* at \(1, 2\).* is 4.0, 64 ulp apart.* error is 3.05e-05 .* bound is 2.6"
    assert_refused(result, a, b, match=report)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (lb.OptionError, {"beta": 1}),
        (lb.OptionError, {"c": np.ones(7)}),
        (lb.OptionError, {"precision": "half"}),
        (lb.OptionError, {"activaton": "relu"}),
        (lb.ShapeError, {"bias": np.ones(5)}),
        (lb.DTypeError, {"dtype": "int32"}),
    ],
)
def test_bad_options_are_refused(error, options):
    with pytest.raises(error):
        error_bound(*operands(), **options)
