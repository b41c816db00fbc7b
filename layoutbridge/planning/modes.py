"""Tensors as strides by mode: group modes into batch, m, n and k, and fold each group."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from layoutbridge.core.dtypes import DType
from layoutbridge.planning.loops import ONE, Axes, Axis, Buffer, Scale, fold
from layoutbridge.problem.epilogue import NO_EPILOGUE, Epilogue
from layoutbridge.problem.operands import Role
from layoutbridge.problem.problem import Problem


class Term(NamedTuple):
    """A tensor in a plan. ``strides`` has the modes along which its extent exceeds 1.

    An ``own`` term was made by the plan, so repacking it stages nothing of the caller's.
    """

    buffer: Buffer
    strides: dict[int, int]
    negated: bool = False
    own: bool = False

    def ordered(self, modes: Iterable[int]) -> list[int]:
        """The modes from slowest to fastest in this tensor. Those it lacks come first."""
        return sorted(modes, key=lambda mode: -abs(self.strides.get(mode) or 2**63))

    @property
    def modes(self) -> list[int]:
        """Its own modes, from slowest to fastest."""
        return self.ordered(self.strides)

    @property
    def fastest(self) -> int | None:
        return self.modes[-1] if self.strides else None


def terms_of(problem: Problem) -> dict[str, Term]:
    """Every tensor of a problem by name, in the order of their slots."""
    terms, writes_over_inputs = {}, problem.settings.op is not None and not problem.out_is_new
    for slot, (name, role, spec, modes, _) in enumerate(problem.operands):
        strides: dict[int, int] = {}
        for mode, extent, stride in zip(modes, spec.shape, spec.strides, strict=True):
            if extent > 1:
                # A repeated mode is a diagonal, which steps along all its axes at once.
                strides[mode] = strides.get(mode, 0) + stride
        buffer = Buffer(
            *(name, slot, spec.dtype, spec.unit, spec.alignment),
            conjugated=spec.conjugated and spec.dtype.kind == "c",
            byte_swapped=spec.byte_swapped,
            may_be_out=role is Role.C or (role is Role.FACTOR and writes_over_inputs),
        )
        terms[name] = Term(buffer, strides, spec.negated)
    return terms


class Groups(NamedTuple):
    batch: list[int]
    m: list[int]
    n: list[int]
    k: list[int]

    def free(self, position: int) -> list[int]:
        """The modes of the result that one factor alone has."""
        return self.n if position else self.m


def group(a: Term, b: Term, out: Iterable[int]) -> Groups:
    """Sort modes by which operand moves along them, so a zero stride counts as a broadcast."""
    groups = Groups([], [], [], [])
    kept = list(out)
    for mode in kept:
        in_a, in_b = bool(a.strides.get(mode)), bool(b.strides.get(mode))
        if not in_a and not in_b:
            in_a, in_b = mode in a.strides, mode in b.strides
        (groups.batch if in_a == in_b else groups.m if in_a else groups.n).append(mode)
    groups.k.extend(mode for mode in a.strides | b.strides if mode not in kept)
    return groups


def axes_of(
    modes: Iterable[int], terms: Sequence[Term], extents: Mapping[int, int], leader: int = -1
) -> Axes:
    """The fewest loops that visit these modes in all the terms, in the order of one of them."""
    strides = [term.strides for term in terms]
    axes = [Axis(extents[mode], tuple([x.get(mode, 0) for x in strides])) for mode in modes]
    return fold(axes, leader) if len(axes) > 1 else tuple(axes)


class Contraction(NamedTuple):
    """What ``Product`` computes, on terms. It sums over the modes that ``out`` lacks."""

    a: Term
    b: Term
    out: Term
    work: DType
    alpha: Scale = ONE
    c: Term | None = None
    beta: Scale = ONE
    epilogue: Epilogue[Term] = NO_EPILOGUE

    @property
    def factors(self) -> tuple[Term, Term]:
        return self.a, self.b

    @property
    def matrices(self) -> tuple[Term, Term, Term]:
        return self.a, self.b, self.out

    @property
    def groups(self) -> Groups:
        return group(self.a, self.b, self.out.strides)

    def map(self, function: Callable[[Term], Term]) -> Contraction:
        a, b, out = map(function, self.matrices)
        c = None if self.c is None else function(self.c)
        return self._replace(a=a, b=b, out=out, c=c, epilogue=self.epilogue.map(function))
