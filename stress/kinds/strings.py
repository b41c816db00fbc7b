"""Damaged and random subscripts, which must mean what they mean to NumPy, or be refused."""

from __future__ import annotations

from functools import partial

import numpy as np

import layoutbridge as lb
from stress.case import Case, refused
from tests.cases import assert_right, einsum_case, random_values

_TOKENS = [*"aabbcXYZ,,.-> ", "...", "->", "->", *"é中0_()\t\n\0\\'{%\ud800²"]
# NumPy has only ASCII labels. These stand-ins keep the order that implicit outputs follow.
_FOR_NUMPY = str.maketrans({"é": "y", "中": "z", " ": None, "\t": None, "\n": None, "\0": "?"})


def subscripts(case: Case) -> None:
    rng = case.rng
    valid, shapes = einsum_case(rng)
    text = list(valid) if case.chance(0.9) else [case.pick(_TOKENS) for _ in range(12)]
    for _ in range(case.pick([1, 1, 2, 5])):
        at = rng.integers(len(text) + 1)
        text[at : at + case.chance(0.5)] = [case.pick(_TOKENS)] * case.pick([0, 1, 1, 1, 2, 100])
    if case.chance(0.1):
        old, new = case.pick("abcXYZ"), case.pick("é中")
        text = [new if x == old else x for x in text]
    values = [random_values(rng, shape, "float32") for shape in shapes]
    place = case.pick(case.places(writable=True))
    tensors, damaged = [place.put(x) for x in values], "".join(text)
    compute = partial(np.einsum, damaged.translate(_FOR_NUMPY))
    try:
        try:
            compute(*values)
        except ValueError as refusal:
            if "output has more dimensions" in str(refusal):
                # We sum an ellipsis that the output leaves out, as torch does.
                return
            with refused(lb.ShapeError):
                lb.einsum(damaged, *tensors)
        else:
            assert_right(lb.einsum(damaged, *tensors), compute, values, "float32")
    except Exception as error:
        error.add_note(f"{damaged!a} {shapes}")
        raise
