"""The property that every route must have: a random call gives the right answer and no more."""

from functools import partial

import numpy as np

import layoutbridge as lb
from layoutbridge import dtypes
from tests.cases import assert_right, einsum_case, matmul_shapes, pick, sample


def check_product(rng, places, type_names, subscripts, shapes, run=None, **options):
    """Draw operands, ``out``, ``c`` and scalars for one product, run it, and judge it."""
    common = pick(rng, type_names)
    mixed = rng.random() < 0.15
    operands = [
        sample(rng, pick(rng, places), shape, pick(rng, type_names) if mixed else common)
        for shape in shapes
    ]
    values = [operand.values for operand in operands]
    dtype = dtypes.promote(*(dtypes.named(x.dtype.name) for x in values))
    if rng.random() < 0.1:
        dtype = options["dtype"] = dtypes.promote(dtype, dtypes.named(pick(rng, type_names)))
    compute = np.matmul if subscripts is None else partial(np.einsum, subscripts)
    shape = np.shape(compute(*(np.zeros(s, bool) for s in shapes)))
    scalars = {"b": [0, 1], "u": [0, 1, 3], "i": [0, 1, -3], "f": [0, 1, -0.75, 2]}.get(
        dtype.kind, [0, 1, 0.5 - 2j]
    )
    alpha = pick(rng, scalars) if rng.random() < 0.3 else 1
    beta, c, out = 0, None, None
    writable = [place for place in places if place.framework != "jax"]
    if writable and rng.random() < 0.5:
        out = sample(rng, pick(rng, writable), shape, dtype, writable=True)
        options |= {"out": out.tensor, "allow_transposed_out": True}
        beta, c = pick(rng, scalars) if rng.random() < 0.5 else 0, out.values
    if rng.random() < 0.2:
        c_shape = shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.5 else shape
        addend = sample(rng, pick(rng, places), c_shape, dtype)
        beta, c, options["c"] = pick(rng, scalars), addend.values, addend.tensor
    tensors = [operand.tensor for operand in operands]
    arguments = tensors if subscripts is None else [subscripts, *tensors]
    run = run or (lb.matmul if subscripts is None else lb.einsum)
    options |= {"alpha": alpha, "beta": beta}
    try:
        result = run(*arguments, **options)
        assert_right(result, compute, values, dtype, alpha, beta, c)
        if out is not None:
            assert result is out.tensor
            out.assert_surroundings_intact()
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
