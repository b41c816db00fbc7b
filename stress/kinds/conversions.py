"""Conversions, which share memory or copy as asked and never change a value."""

from __future__ import annotations

import layoutbridge as lb
from layoutbridge.testing.values import values_of
from stress.case import Case
from tests.cases import random_extent, sample
from tests.places import EXACT, FLOATS, fetch


def conversion(case: Case) -> None:
    rng, machine = case.rng, case.machine
    shape = tuple(random_extent(rng, 6) % 9 for _ in range(rng.integers(5)))
    place, dtype = case.pick(case.places()), case.pick(FLOATS + EXACT)
    x, values, *_ = sample(rng, place, shape, dtype, fill=case.values)
    to = "tvm" if case.chance(0.15) else case.pick(case.places()).framework
    options = {"copy": case.pick([False, False, None, True]), "allow_writable": case.chance(0.5)}
    if machine.is_gpu and case.chance(0.1):
        to, options["device"] = case.pick(["numpy", "torch"]), "cpu"
    before = lb.inspect(x)
    try:
        result = lb.convert(x, to, **options)
    except lb.CopyRequiredError:
        assert options["copy"] is False and "device" not in options, "a permitted copy was refused"
        options["copy"] = True
        result = lb.convert(x, to, copy=None)
    after = lb.inspect(result)
    story = f"{before}\nbecame, with {options},\n{after}"
    assert (after.framework, after.shape, after.dtype) == (to, shape, dtype), story
    if values.size and (options["copy"] or "device" in options):
        assert after.address != before.address, story
    elif values.size and options["copy"] is False:
        strides = zip(shape, before.strides, after.strides, strict=True)
        assert after.address == before.address, story
        assert all(old == new for extent, old, new in strides if extent > 1), story
        assert after.readonly or not before.readonly or options["allow_writable"], story

    # The result must keep its memory from the next tensor of that size.
    del x, _
    sample(rng, place, shape, dtype)
    # CuPy would compile a kernel to read a strided array.
    got = values_of("the result", result) if to in ("tvm", "cupy") else fetch(result)
    lb.testing.assert_max_ulp(got, values, 0)
