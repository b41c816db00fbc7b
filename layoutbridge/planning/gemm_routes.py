"""Routes through BLAS: in place where it can read the layouts, else with the fewest repacks."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product as combinations
from math import inf
from typing import NamedTuple, Protocol

from layoutbridge.core.dtypes import DType
from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.core.integers import round_up
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.gemm import arrangements
from layoutbridge.planning.loops import Axes, Axis
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.routes import NotApplicable, Route, refusal
from layoutbridge.planning.staging import input_obstacle, output_obstacle, staged_out, staging_type
from layoutbridge.planning.step import Gemm

# No further copy is tried for a GEMM that comes this close to the roofline.
_GOOD_ENOUGH = 1.25
_NEGLIGIBLE_SECONDS = 1e-5


class GemmTypes(NamedTuple):
    """What one kind of GEMM reads and can write, widest last.

    It is fast only if contiguous extents and leading dimensions are multiples of ``vector``.
    With ``along_k``, it needs k contiguous in both operands. ``b_reads`` is b's type if
    that differs.
    """

    reads: DType
    writes: tuple[DType, ...]
    vector: int = 1
    along_k: bool = False
    b_reads: DType | None = None


class Blas(Protocol):
    @property
    def name(self) -> str: ...

    def gemm(self, product: Product, arguments: GemmArgs) -> Gemm:
        """The step for this call, with its engine and cost."""

    def roofline(self, product: Product) -> float:
        """Seconds that no GEMM of this size can beat."""


# For each of a, b and out: None to use it in place, or the group that runs fastest in its copy.
_Packing = tuple[str | None, ...]
_MATRIX_GROUPS = (("m", "k"), ("k", "n"), ("m", "n"))


def gemm_routes(
    builder: PlanBuilder, work: Contraction, blas: Blas, types: GemmTypes
) -> Iterator[Route]:
    groups = work.groups
    options: list[list[str | None]] = []
    obstacles = _obstacles(work, types)
    for term, names, obstacle in zip(work.matrices, _MATRIX_GROUPS, obstacles, strict=True):
        # A copy is cheapest if it keeps the tensor's own fastest axis.
        natural, other = names if term.fastest in getattr(groups, names[0]) else names[::-1]
        if types.along_k and "k" in names:
            natural = other = "k"
        options.append([natural] if obstacle else [None, natural])
        if builder.volume(getattr(groups, natural)) % types.vector and other != natural:
            options[-1].append(other)
    best, reason = inf, ""
    # Packings that leave no room for a further copy to pay for itself.
    exhausted: list[_Packing] = []
    for packing in sorted(combinations(*options), key=lambda p: -p.count(None)):
        if any(all(x in (None, y) for x, y in zip(p, packing, strict=True)) for p in exhausted):
            continue
        add = partial(_add, blas=blas, types=types, packing=packing, needless=best < inf)
        try:
            trial = builder.attempt(route := Route(blas.name, add), work)
        except NotApplicable as error:
            reason = str(error)
            continue
        yield route._replace(trial=trial)
        step = next(step for step in trial.steps if isinstance(step, Gemm))
        best = min(best, trial.seconds)
        floor = trial.seconds - step.seconds + _GOOD_ENOUGH * blas.roofline(step.product)
        if best < floor + _NEGLIGIBLE_SECONDS:
            exhausted.append(packing)
    if best == inf:
        yield refusal(blas.name, reason)


def _obstacles(work: Contraction, types: GemmTypes) -> tuple[str | None, ...]:
    return (
        input_obstacle(work.a, types.reads),
        input_obstacle(work.b, types.b_reads or types.reads),
        output_obstacle(work, types.writes),
    )


def _add(
    builder: PlanBuilder,
    work: Contraction,
    blas: Blas,
    types: GemmTypes,
    packing: _Packing,
    needless: bool,
) -> None:
    terms, groups = work.matrices, work.groups
    # A group folds only if all its tensors order it alike, so copies follow those left in place.
    order, multiple = {}, {}
    for name in "mnk":
        holders = [i for i, names in enumerate(_MATRIX_GROUPS) if name in names]
        kept = [i for i in holders if packing[i] is None]
        leader = max(kept or holders, key=lambda i: builder.volume(terms[i].strides))
        order[name] = terms[leader].ordered(getattr(groups, name))
        # Spare rows and columns of a result are dropped. Spare terms of a sum would count, and
        # an epilogue's tensors have no spare elements.
        roomy = not kept and name != "k" and any(packing[i] == name for i in holders)
        multiple[name] = types.vector if roomy and order[name] and not work.epilogue.tensors else 1
    batch = work.out.ordered(groups.batch)
    reasons = [
        None if inner is None else obstacle or _layout_reason(term, needless)
        for term, obstacle, inner in zip(terms, _obstacles(work, types), packing, strict=True)
    ]

    def packed_layout(position: int) -> tuple[list[list[int]], tuple[int, int]]:
        inner = packing[position] or _MATRIX_GROUPS[position][-1]
        outer = next(name for name in _MATRIX_GROUPS[position] if name != inner)
        own = [mode for mode in batch if terms[position].strides.get(mode)]
        return [own, order[outer], order[inner]], (multiple[outer], types.vector)

    factors = list(work.factors)
    for position, dtype in ((A, types.reads), (B, types.b_reads or types.reads)):
        if reason := reasons[position]:
            modes, padded = packed_layout(position)
            factors[position] = builder.pack(terms[position], dtype, reason, *modes, padded=padded)
    work, (modes, padded) = work._replace(a=factors[A], b=factors[B]), packed_layout(OUT)
    dtype = staging_type(work, types.writes)
    with staged_out(builder, work, reasons[OUT], dtype, *modes, padded=padded) as staged:
        product = builder.product(staged, groups)
        m, n = _padded(product.m, multiple["m"]), _padded(product.n, multiple["n"])
        builder.steps.append(fastest_gemm(product._replace(m=m, n=n), blas))


def fastest_gemm(product: Product, blas: Blas) -> Gemm:
    """The best way for BLAS to do a product as it lies."""
    steps, obstacle = [], "BLAS cannot read these layouts in place"
    for found in arrangements(product):
        try:
            steps.append(blas.gemm(*found))
        except NotApplicable as error:
            obstacle = str(error)
    if not steps:
        raise NotApplicable(obstacle)
    return min(steps, key=lambda step: step.seconds)


def _padded(axes: Axes, multiple: int) -> Axes:
    return tuple(Axis(round_up(extent, multiple), strides) for extent, strides in axes)


def _layout_reason(term: Term, needless: bool) -> str:
    strides = list(term.strides.values())
    if any(stride < 0 for stride in strides):
        return "BLAS cannot step backwards"
    if 0 in strides:
        return "BLAS cannot use a zero stride inside a matrix"
    if strides and 1 not in strides:
        return "none of its axes has stride 1"
    if term.buffer.conjugated:
        return "BLAS conjugates only a transposed matrix"
    if needless:
        return "BLAS is faster on aligned, folded matrices by more than the copy costs"
    return "its axes do not fold into a matrix that BLAS can use"
