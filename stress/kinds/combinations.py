"""Elementwise combinations of tensors whose axes are in different orders."""

from __future__ import annotations

from functools import reduce

import numpy as np

import layoutbridge as lb
from layoutbridge.core import dtypes
from layoutbridge.testing.model import format_of
from stress.case import Case
from stress.kinds.products import draw_placement, relenting
from tests.places import fetch
from tests.products import draw_operands, draw_out, drawer, random_scalar, written

_OPERATIONS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}


def elementwise(case: Case) -> None:
    rng, types, places = case.rng, case.types(), case.places()
    extents = {x: case.pick([1, 2, 3, 4, 5, 8, 17]) for x in "abcd"[: rng.integers(5)]}
    terms = ["".join(rng.permutation(list(extents))) for _ in range(case.pick([3, 3, 4]))]
    output = terms.pop()
    terms[1:] = [term[case.chance(0.2) :] for term in terms[1:]]
    shape, *shapes = (tuple(extents[x] for x in term) for term in (output, *terms))
    options = draw_placement(case, types)
    draw = drawer(rng, places, types, case.values)
    operands, dtype = draw_operands(rng, draw, types, shapes, options)
    op = case.pick(list(_OPERATIONS)[: 2 if dtype.kind == "c" else 4])
    scales = [random_scalar(rng, dtype) if case.chance(0.3) else 1 for _ in terms]
    out = draw_out(rng, places, shape, dtype, options)
    subscripts = f"{','.join(terms)}->{output}"
    call = case.ordered(relenting(case, lb.elementwise))
    result = call(subscripts, *(x.tensor for x in operands), op=op, scales=scales, **options)
    got = fetch(written(result, out))
    assert (got.shape, got.dtype) == (shape, dtypes.to_numpy(dtype))

    wide = dtype if dtype.is_exact else dtypes.promote(dtype, dtypes.FLOAT64)
    parts = []
    with np.errstate(all="ignore"):
        for term, operand, scale in zip(terms, operands, scales, strict=True):
            values = np.einsum(f"{term}->{''.join(x for x in output if x in term)}", operand.values)
            values = values.reshape([extents[x] if x in term else 1 for x in output]).astype(wide)
            values = values if scale == 1 else values * dtypes.scalar(scale, wide)
            parts.append(values if scale else np.zeros_like(values))
        expected = reduce(_OPERATIONS[op], parts)
        right = got == expected
        if not dtype.is_exact:
            magnitudes = (np.abs(np.where(np.isfinite(x), x, 0)) for x in parts)
            size = reduce(np.multiply if op == "multiply" else np.add, magnitudes)
            final, summed = format_of(dtype), format_of(dtype.accumulator)
            bound = 12 * summed.epsilon * size + final.epsilon / 2 * np.abs(expected)
            right |= np.abs(got.astype(wide) - expected) <= bound + final.subnormal
            right |= ~np.isfinite(got) & ~(np.abs(expected) < final.largest)
    assert np.all(right), f"{op} '{subscripts}' of {shapes} times {scales}: {got} for {expected}"
