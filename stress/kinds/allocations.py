"""Calls whose result or scratch memory no machine has, made from tiny overlapping views."""

from __future__ import annotations

import numpy as np

import layoutbridge as lb
from stress.case import Case, refused
from tests.places import fetch


def allocation(case: Case) -> None:
    # JAX on a GPU waits ten seconds for memory before it gives up.
    place = case.pick(case.places(writable=True))
    # Four axes make terabytes. A host may promise that much, so there they pass its addresses.
    extent = 768 if case.machine.is_gpu else 4096
    flat = np.ones(4 * extent, case.pick(["float32", "float64"]))
    if case.chance(0.5):
        a, b = (place.view(flat, (extent, extent), (1, 1), 0)[0] for _ in "ab")
        like = None if case.machine.is_gpu else case.pick(case.machine.places).framework
        with refused(lb.OutOfMemoryError):
            lb.einsum("ab,cd->abcd", a, b, like=like)
    else:
        x, out = place.view(flat, (extent,) * 4, (1,) * 4, 0)[0], place.put(flat[0])
        # Under the default limit it would be sliced, and run for hours.
        with refused(lb.OutOfMemoryError):
            lb.einsum("abcd,cdef,efab->", x, x, x, out=out, memory_limit=1 << 62)
        assert fetch(out) == 1, "a call that ran out of memory wrote"
    ones = place.put(flat[:5])
    assert fetch(lb.matmul(ones, ones)) == 5, "the call after the failure is wrong"
