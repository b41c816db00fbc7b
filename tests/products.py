"""The property that every route must have: a random call gives the right answer and no more."""

from functools import partial

import numpy as np

import layoutbridge as lb
from layoutbridge.core import dtypes
from layoutbridge.testing.values import type_of
from tests.cases import assert_right, einsum_case, matmul_shapes, pick, sample

_SCALARS = {
    "b": [0, 1],
    "u": [0, 1, 3],
    "i": [0, 1, -3],
    # No narrow type holds the last ones, so it shows if they are rounded to one.
    "f": [0, 1, 2, -0.7],
    "c": [0, 1, 0.3 - 2j],
}


def random_scalar(rng, dtype):
    return pick(rng, _SCALARS[dtype.kind])


def draw_operands(rng, draw, type_names, shapes, options):
    """The operands and the result's type, which is sometimes widened through ``options``."""
    common = pick(rng, type_names)
    mixed = rng.random() < 0.15
    operands = [draw(shape, None if mixed else common) for shape in shapes]
    dtype = dtypes.promote(*(type_of(x.values.dtype) for x in operands))
    if rng.random() < 0.1:
        dtype = options["dtype"] = dtypes.promote(dtype, dtypes.named(pick(rng, type_names)))
    return operands, dtype


def drawer(rng, places, type_names, fill=None):
    """A function that draws a tensor of a shape, and of a given or a random type."""

    def draw(shape, dtype):
        return sample(rng, pick(rng, places), shape, dtype or pick(rng, type_names), fill=fill)

    return draw


def draw_out(rng, places, shape, dtype, options, fill=None):
    """Half the time, an output that is added to ``options``."""
    writable = [place for place in places if place.framework != "jax"]
    if not writable or rng.random() >= 0.5:
        return None
    out = sample(rng, pick(rng, writable), shape, dtype, writable=True, fill=fill)
    options |= {"out": out.tensor, "allow_transposed_out": True}
    return out


def written(result, out):
    """The result, having checked that a call with an output wrote there and nowhere else."""
    if out is None:
        return result
    assert result is out.tensor
    return out.assert_surroundings_intact()


def check_product(
    rng, places, type_names, subscripts, shapes, run=None, *, fill=None, epilogue=False, **options
):
    """Draw operands, ``out``, ``c`` and scalars for one product, run it, and judge it.

    With ``epilogue``, scales, a bias and an activation are drawn too.
    """
    draw = drawer(rng, places, type_names, fill)
    operands, dtype = draw_operands(rng, draw, type_names, shapes, options)
    own_rules = subscripts is not None or any(place.framework == "jax" for place in places)
    if own_rules and any(type_of(x.values.dtype).is_exact for x in operands):
        # The expected values follow NumPy, and torch and JAX promote integers in their own ways.
        options["dtype"] = dtype
    compute = np.matmul if subscripts is None else partial(np.einsum, subscripts)
    shape = np.shape(compute(*(np.zeros(s, bool) for s in shapes)))
    alpha = random_scalar(rng, dtype) if rng.random() < 0.3 else 1
    beta, c, bias = 0, None, None
    if out := draw_out(rng, places, shape, dtype, options, fill):
        beta, c = random_scalar(rng, dtype) if rng.random() < 0.5 else 0, out.values
    if rng.random() < 0.2:
        c_shape = shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.5 else shape
        addend = draw(c_shape, dtype)
        beta, c, options["c"] = random_scalar(rng, dtype), addend.values, addend.tensor
    if epilogue and rng.random() < 0.7:
        options["bias"], bias, *_ = draw(shape[-1:], dtype)
    scales = []
    for name, axis in (("scale_a", -1), ("scale_b", -2)):
        if epilogue and len(shape) > 1 and rng.random() < 0.4:
            lines = [*shape[rng.integers(len(shape) - 1) :]] if rng.random() < 0.8 else [1, 1]
            lines[axis] = 1
            options[name], values, *_ = draw(tuple(lines), dtype)
            scales.append(values)
    if epilogue and dtype.kind == "f":
        options["activation"] = pick(rng, [None, "relu", "gelu"])
    tensors = [operand.tensor for operand in operands]
    arguments = tensors if subscripts is None else [subscripts, *tensors]
    run = run or (lb.matmul if subscripts is None else lb.einsum)
    options |= {"alpha": alpha, "beta": beta}
    model = {name: options[name] for name in ("activation", "precision") if name in options}
    try:
        result = written(run(*arguments, **options), out)
        values = [operand.values for operand in operands]
        assert_right(
            result, compute, values, dtype, alpha, beta, c, bias=bias, scales=scales, **model
        )
    except Exception as error:
        error.add_note(f"{subscripts} {shapes} alpha={alpha} beta={beta}")
        if not isinstance(error, lb.LayoutBridgeError):
            error.add_note(str(lb.plan(*arguments, **options)))
        raise


def check_matmuls(seed, count, places, type_names, largest=40, **options):
    for case in range(count):
        rng = np.random.default_rng([seed, case])
        check_product(rng, places, type_names, None, matmul_shapes(rng, largest), **options)


def check_einsums(seed, count, places, type_names, **options):
    for case in range(count):
        rng = np.random.default_rng([seed, case])
        check_product(rng, places, type_names, *einsum_case(rng), **options)
