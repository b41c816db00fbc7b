"""elementwise combines tensors whose axes are in different orders."""

from functools import reduce

import numpy as np
import pytest

import layoutbridge as lb
from tests.cases import pick, random_values, sample
from tests.places import CUPY, EXACT, FLOATS, NUMPY, TORCH, TORCH_GPU, each, fetch

OPS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}
RNG = np.random.default_rng(0)


def check(rng, place, dtype, op, plain=False, **options):
    """``plain`` draws compact tensors; otherwise any strides."""
    extents = {label: int(rng.integers(1, 12)) for label in "abc"}
    terms = ["".join(rng.permutation(list("abc"))) for _ in range(pick(rng, [2, 3]))]
    terms[0] = terms[0][pick(rng, [0, 0, 1]) :]
    scales = [pick(rng, [1, 1, 0] if dtype == "bool" else [1, 1, 2, 3, 0]) for _ in terms]
    wide = dtype if dtype in EXACT else "c16" if "complex" in dtype else "f8"
    operands, scaled = [], []
    for term, scale in zip(terms, scales, strict=True):
        tensor, values = sample(rng, place, tuple(map(extents.get, term)), dtype)[:2]
        operands.append(place.put(values) if plain else tensor)
        ordered = np.einsum(f"{term}->{''.join(sorted(term))}", values.astype(wide))
        shape = [extents[label] if label in term else 1 for label in "abc"]
        scaled.append(ordered.reshape(shape) * np.array(scale, wide))
    result = fetch(
        lb.elementwise(",".join(terms) + "->abc", *operands, op=op, scales=scales, **options)
    )
    expected = reduce(OPS[op], scaled)
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    if dtype in EXACT:
        np.testing.assert_array_equal(result, expected)
    else:
        tolerance = {"float16": 1e-3, "bfloat16": 8e-3}.get(dtype, 1e-5)
        np.testing.assert_allclose(result.astype(wide), expected, rtol=tolerance, atol=1e-5)


def valid_ops(dtype):
    return list(OPS)[: 2 if "complex" in dtype else 4]


@each([NUMPY, TORCH, CUPY])
@pytest.mark.parametrize("dtype", [*FLOATS, "bool", "int8", "int64"])
def test_random_layouts(place, dtype):
    if place is CUPY and dtype == "bfloat16":
        place = TORCH_GPU
    for seed in range(2 if place.is_gpu else 10):
        for number, op in enumerate(valid_ops(dtype)):
            check(np.random.default_rng([seed, number]), place, dtype, op)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_cutensor_does_every_operation(dtype):
    for seed in range(10):
        for number, op in enumerate(valid_ops(dtype)):
            check(
                np.random.default_rng([seed, number]),
                TORCH_GPU,
                dtype,
                op,
                True,
                backend="cutensor",
            )


@each([NUMPY, TORCH_GPU])
@pytest.mark.parametrize("op", OPS)
def test_nan_propagates(place, op):
    x = place.put(np.array([[0, np.nan], [1, 2]], "f4"))
    result = fetch(lb.elementwise("ab,ba->ab", x, x, op=op.upper()))
    np.testing.assert_array_equal(np.isnan(result), [[False, True], [True, False]])


@each([NUMPY, TORCH_GPU, CUPY])
@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_out_may_be_an_operand_only_in_its_own_order(place, dtype):
    a, b = (random_values(RNG, (4, 4), dtype) for _ in "ab")
    x, y = place.put(a), place.put(b)
    for operands in ((y, x), (x, x)):
        with pytest.raises(lb.OverlapError):
            lb.elementwise("ab,ba->ab", *operands, out=x)
    with pytest.raises(lb.OverlapError):
        lb.elementwise("ab,ab->ab", x[:3], y[:3], out=x[1:])
    assert lb.elementwise("ab,ba->ab", x, y, scales=(2, -1), out=x) is x
    np.testing.assert_array_equal(fetch(x), 2 * a - b.T)


@each([NUMPY, TORCH_GPU])
@pytest.mark.parametrize("names", ["xy", "yx", "xx", "xyy", "yxy", "xxx"])
def test_out_may_be_any_of_the_operands(place, names):
    values = {name: random_values(RNG, (5, 7), "f8") for name in "xy"}
    tensors = {name: place.put(x.copy()) for name, x in values.items()}
    subscripts, scales = ",".join(["ab"] * len(names)) + "->ab", (2, -1, 4)[: len(names)]
    lb.elementwise(subscripts, *map(tensors.get, names), scales=scales, out=tensors["x"])
    expected = sum(scale * values[name] for scale, name in zip(scales, names, strict=True))
    np.testing.assert_allclose(fetch(tensors["x"]), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("error", "match", "subscripts", "options"),
    [
        (lb.ShapeError, "sums nothing", "ab,ba->a", {}),
        (lb.OptionError, "Choose from", "ab,ba->ab", {"op": "divide"}),
        (lb.OptionError, "one number for each", "ab,ba->ab", {"scales": [1]}),
        (lb.DTypeError, "ordered values", "ab,ba->ab", {"op": "max", "dtype": "c16"}),
    ],
)
def test_bad_calls(error, match, subscripts, options):
    with pytest.raises(error, match=match):
        lb.elementwise(subscripts, np.eye(2), np.eye(2), **options)
