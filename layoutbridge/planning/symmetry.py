"""Tell from layouts alone that a product is ``x @ x.T`` or ``x @ x.mH``, however it is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from layoutbridge.planning.modes import Term, terms_of
from layoutbridge.problem.problem import Problem
from layoutbridge.problem.settings import Factor


class Symmetry(NamedTuple):
    """Exchanging each mode of ``m`` with its twin in ``n`` keeps the result, or conjugates it."""

    batch: list[int]
    m: list[int]
    n: list[int]
    k: list[int]
    hermitian: bool


def own_modes(term: Term, other: Term, extents: Mapping[int, int] | Sequence[int]) -> list[int]:
    """Those that the other operand lacks, slowest first, in an order that their twins share."""
    own = {mode: step for mode, step in term.strides.items() if mode not in other.strides}
    return sorted(own, key=lambda mode: (abs(own[mode]), own[mode], extents[mode], mode))[::-1]


def symmetry_of(problem: Problem) -> Symmetry | None:
    settings, extents = problem.settings, problem.equation.extents
    if len(problem.factors) != 2 or not problem.factors[1].same_as or problem.keywords:
        return None
    if settings.op or settings.zero_operand or settings.casting == "unsafe" or 0 in extents:
        return None
    a, b, out = terms_of(problem).values()
    x, y = a.buffer, b.buffer
    if (x.dtype, x.unit, x.byte_swapped) != (y.dtype, y.unit, y.byte_swapped):
        return None
    hermitian = x.conjugated != y.conjugated
    widest = Factor.REAL if hermitian else Factor.COMPLEX
    if settings.beta != Factor.ZERO or not Factor.ZERO < settings.alpha <= widest:
        return None
    shared = [mode for mode in a.modes if mode in b.strides]
    m, n = own_modes(a, b, extents), own_modes(b, a, extents)
    if not m or [(a.strides[i], extents[i]) for i in m] != [(b.strides[j], extents[j]) for j in n]:
        return None
    if any(a.strides[mode] != b.strides[mode] for mode in shared):
        return None
    if any(mode not in out.strides for mode in m + n):
        return None
    batch, k = (
        [mode for mode in shared if (mode in out.strides) == kept] for kept in (True, False)
    )
    return Symmetry(batch, m, n, k, hermitian)
