"""What plans promise: a bound one notices any change, and a printed one is what runs."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

import layoutbridge as lb
from stress.case import Case, refused
from stress.kinds.rules import small_integers
from tests.cases import matmul_shapes, sample
from tests.changes import CHANGES
from tests.places import FLOATS, Foreign, fetch


def changed(case: Case) -> None:
    place = case.pick([x for x in case.machine.places if x.framework in CHANGES])
    tensors = [place.put(small_integers(case, (4, 4))) for _ in range(3)]
    # Only an array that owns its memory can be resized.
    a, b, out = tensors = [x.copy() for x in tensors] if place.framework == "numpy" else tensors
    run = lb.plan(a, b, out=out).bind(a, b, out=out)
    run()
    case.pick(list(CHANGES[place.framework].values()))(case.pick(tensors))
    with suppress(lb.ExchangeError):
        run()
        np.testing.assert_array_equal(fetch(out), fetch(a) @ fetch(b))


def reported(case: Case) -> None:
    places, dtype = case.places(), case.pick(FLOATS)
    a, b = (sample(case.rng, case.pick(places), x, dtype).tensor for x in matmul_shapes(case.rng))
    plan = lb.plan(a, b)
    with lb.trace(quiet=True) as calls:
        lb.matmul(a, b)
    (call,) = calls
    assert str(call.plan) == str(plan), f"{plan}\nwas planned, but this ran:\n{call.plan}"


class _Unflagged(Foreign):
    def __dlpack__(self, stream: int | None = None) -> object:
        return self.inner.__dlpack__(stream=stream)


def foreigner(case: Case) -> None:
    """Objects of no framework: a copy of one is reported, and none is written on trust."""
    place = case.pick([x for x in case.machine.places if x.framework in ("numpy", "cupy")])
    values = small_integers(case, tuple(case.rng.integers(2, 6, 2)))
    x, eye = place.put(values), place.put(np.eye(len(values)))
    with refused(lb.ReadOnlyError):
        lb.matmul(eye, x * 2, out=_Unflagged(x))
    np.testing.assert_array_equal(fetch(lb.matmul(eye, _Unflagged(x))), values)
    if case.machine.is_gpu:
        return
    other, copied = case.pick(
        [
            (values.tolist(), values.nbytes),
            (memoryview(values), 0),
            (lb.convert(values, "dlpack"), 0),
            (type("View", (), {"__array__": lambda self, dtype=None, copy=None: x})(), 0),
            (
                type("Copy", (), {"__array__": lambda self, dtype=None, copy=None: x + 0})(),
                x.nbytes,
            ),
        ]
    )
    with lb.trace(quiet=True) as calls:
        result = lb.matmul(Foreign(eye), other)
    np.testing.assert_array_equal(np.asarray(result), values)
    assert calls.copied_bytes == copied
