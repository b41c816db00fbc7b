"""What a framework does behind a call: its copies, its matrix products and its plain loops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from layoutbridge.core import dtypes
from layoutbridge.core.layout import Layout, compact_strides, leading_dimension
from layoutbridge.integrations.accelerate.calls import Call
from layoutbridge.problem.settings import Path

Modes = Sequence[int]


class Term(NamedTuple):
    """The stride of each mode of extent above 1. ``number`` is ``None`` for an intermediate."""

    number: int | None
    strides: dict[int, int]


class Copy(NamedTuple):
    """``order`` lists the copy's modes, slowest first. It moves ``run`` elements at a stretch."""

    term: Term
    order: tuple[int, ...]
    nbytes: int
    run: int
    is_cast: bool = False

    @property
    def repeats(self) -> bool:
        """Whether it writes out what was only broadcast."""
        return not all(map(self.term.strides.get, self.order))


class Loop(NamedTuple):
    """So many products of one element from each factor, ``run`` of them in the innermost loop."""

    terms: int
    factors: int
    run: int
    is_strided: bool


class Work:
    """``gemms`` has the sizes of batch, m, n and k for each batch of matrix products."""

    def __init__(self, call: Call) -> None:
        inputs, self.output, self.extents = call.equation
        self.dtype = dtypes.promote(*[spec.dtype for spec in call.factors])
        self.copies: list[Copy] = []
        self.gemms: list[tuple[int, int, int, int]] = []
        self.loops: list[Loop] = []
        self.terms = [Term(number, {}) for number in range(len(inputs))]
        for term, modes, spec in zip(self.terms, inputs, call.factors, strict=True):
            for mode, extent, stride in zip(modes, *spec.layout, strict=True):
                if extent > 1:
                    term.strides[mode] = term.strides.get(mode, 0) + stride
        self._shares_blas, self._on_host = call.function.framework.shares_blas, call.on_host
        self._cast = {i for i, spec in enumerate(call.factors) if spec.dtype != self.dtype}
        call.function.trace(call, self)

    @property
    def copied_bytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    @property
    def has_blas(self) -> bool:
        return self.dtype.kind in "fc" and (self.dtype.itemsize > 2 or not self._on_host)

    @property
    def is_plain(self) -> bool:
        """Whether it is one call of BLAS on the operands as they lie."""
        is_one = len(self.gemms) == 1 and not (self.copies or self.loops)
        return is_one and self.has_blas and self._shares_blas

    @property
    def may_be_long(self) -> bool:
        """Whether it is worth loading what can price it: ten milliseconds or so, at least."""
        looped = sum(loop.terms for loop in self.loops) + self.copied_bytes // 4
        multiplied = sum(
            x[0] * (prod(x[1:]) // (32 if self.has_blas else 1) + 64) for x in self.gemms
        )
        return looped + multiplied >= 1 << 24

    def volume(self, modes: Iterable[int]) -> int:
        return prod([self.extents[mode] for mode in modes])

    def stepped(self, modes: Iterable[int]) -> list[int]:
        return [mode for mode in modes if self.extents[mode] > 1]

    def compact(self, modes: Modes) -> Term:
        strides = compact_strides([self.extents[mode] for mode in modes])
        return Term(None, dict(zip(modes, strides, strict=True)))

    def folded(self, term: Term, modes: Modes) -> int | None:
        """The stride of these modes as one axis, if ``reshape`` can make that without a copy."""
        strides = [term.strides.get(mode, 0) for mode in modes]
        for (_, slow), (mode, fast) in pairwise(zip(modes, strides, strict=True)):
            if slow != fast * self.extents[mode]:
                return None
        return strides[-1] if strides else 1

    def read(self, term: Term, batch: Modes, rows: Modes, columns: Modes, gapless: bool) -> None:
        """Copy a term, unless it is a stack of matrices for BLAS, or with ``gapless`` a block."""
        down, across = self.folded(term, rows), self.folded(term, columns)
        fits = self.folded(term, batch) is not None and term.number not in self._cast
        if fits and down is not None and across is not None:
            matrix = Layout((self.volume(rows), self.volume(columns)), (down, across))
            if min(matrix.shape) == 1 and min(down, across) > 0:
                return
            for side in (matrix, matrix.T):
                if (ld := leading_dimension(side)) and (ld == side.shape[0] or not gapless):
                    return
        self.copy(term, (*batch, *rows, *columns))

    def copy(self, term: Term, order: Modes) -> None:
        run = 1
        for mode in reversed(order):
            if term.strides.get(mode) != run:
                break
            run *= self.extents[mode]
        nbytes = self.volume(order) * self.dtype.itemsize
        self.copies.append(Copy(term, tuple(order), nbytes, run, term.number in self._cast))

    def gemm(
        self, a: Term, b: Term, batch: Modes, m: Modes, n: Modes, k: Modes, gapless: bool = False
    ) -> Term:
        """Reshape two terms into stacks of matrices, and multiply those."""
        self.read(a, batch, m, k, gapless)
        self.read(b, batch, k, n, gapless)
        self.gemms.append((self.volume(batch), self.volume(m), self.volume(n), self.volume(k)))
        return self.compact([*batch, *m, *n])

    def loop(self, terms: Sequence[Term], kept: Collection[int]) -> Term:
        """Go through every combination of the terms' modes, in the order of their memory."""
        steps: dict[int, int] = {}
        for term in terms:
            for mode, stride in term.strides.items():
                steps[mode] = min(steps.get(mode, 1 << 62), abs(stride) or 1 << 62)
        order = sorted(steps, key=lambda mode: -steps[mode])
        inner = order[-1:]
        for mode in reversed(order[:-1]):
            if (mode in kept) != (inner[0] in kept) or any(
                self.folded(term, [mode, *inner]) is None for term in terms
            ):
                break
            inner.insert(0, mode)
        is_strided = any(self.folded(term, inner) not in (0, 1) for term in terms)
        self.loops.append(Loop(self.volume(order), len(terms), self.volume(inner), is_strided))
        return self.compact([mode for mode in order if mode in kept])

    def groups(self, a: Term, b: Term, kept: Collection[int], order: Modes) -> list[list[int]]:
        """The modes of batch, m, n and k, each in this order."""
        both = [mode for mode in order if mode in a.strides and mode in b.strides]
        return [
            [mode for mode in both if mode in kept],
            [mode for mode in order if mode in a.strides and mode not in b.strides],
            [mode for mode in order if mode in b.strides and mode not in a.strides],
            [mode for mode in both if mode not in kept],
        ]

    def tensordot(self, summed: Modes, gapless: bool) -> None:
        a, b = self.terms
        _, m, n, _ = self.groups(a, b, self.output, self.output)
        k = [mode for mode in summed if mode in a.strides and mode in b.strides]
        self.gemm(a, b, [], m, n, k, gapless)

    def einsum(self, path: Path, order: Modes | None) -> None:
        """Contract in pairs. Modes fold in this ``order``, or else in that of the terms' axes."""
        waiting = list(self.terms)
        for positions in path:
            terms = [waiting.pop(i) for i in sorted(positions, reverse=True)]
            kept = {*self.output, *[mode for term in waiting for mode in term.strides]}
            if len(terms) != 2:
                waiting.append(self.loop(terms, kept))
                continue
            a, b = terms if order is None else terms[::-1]
            a, b = self._summed(a, {*kept, *b.strides}), self._summed(b, {*kept, *a.strides})
            batch, m, n, k = self.groups(a, b, kept, order or [*(a.strides | b.strides)])
            waiting.append(self.gemm(a, b, batch, m, n, k) if k else self.loop([a, b], kept))

    def _summed(self, term: Term, kept: set[int]) -> Term:
        return term if kept.issuperset(term.strides) else self.loop([term], kept)


def matrix_modes(call: Call, work: Work) -> list[list[int]]:
    """The modes of batch, m, n and k in a call of ``matmul``."""
    a, b = call.equation.inputs
    m, n = a[-2:-1], b[-1:] if len(b) > 1 else ()
    batch = [mode for mode in work.output if mode not in (*m, *n)]
    return [work.stepped(modes) for modes in (batch, m, n, a[-1:])]


def left_to_right(count: int) -> Path:
    return ((0,),) if count == 1 else ((0, 1), *((0, left - 1) for left in range(count - 1, 1, -1)))
