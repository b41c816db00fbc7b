"""Routes through BLAS: in place where it can read the layouts, else with the fewest repacks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product as combinations
from math import inf
from typing import NamedTuple, Protocol

from layoutbridge.core.dtypes import DType
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import (
    Contraction,
    PlanBuilder,
    Route,
    input_obstacle,
    output_obstacle,
    staging_type,
)
from layoutbridge.planning.gemm import arrangements
from layoutbridge.planning.modes import Groups, Term, group
from layoutbridge.planning.step import Axes, Axis, Gemm, GemmArgs, Product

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
    def gemm(self, product: Product, arguments: GemmArgs) -> Gemm:
        """The step for this call, with its engine and cost."""

    def roofline(self, product: Product) -> float:
        """Seconds that no GEMM of this size can beat."""


# For each of a, b and out: None to use it in place, or the group that runs fastest in its copy.
_Packing = tuple[str | None, ...]
_MATRIX_GROUPS = (("m", "k"), ("k", "n"), ("m", "n"))


def gemm_routes(
    builder: PlanBuilder, contraction: Contraction, blas: Blas, types: GemmTypes
) -> Iterator[Route]:
    groups = group(contraction.a, contraction.b, contraction.out.strides)
    obstacles = (
        input_obstacle(contraction.a, types.reads),
        input_obstacle(contraction.b, types.b_reads or types.reads),
        output_obstacle(contraction, types.writes),
    )
    options: list[list[str | None]] = []
    for term, names, obstacle in zip(contraction[:3], _MATRIX_GROUPS, obstacles, strict=True):
        # A copy is cheapest if it keeps the tensor's own fastest axis.
        natural, other = names if term.fastest in getattr(groups, names[0]) else names[::-1]
        if types.along_k and "k" in names:
            natural = other = "k"
        options.append([natural] if obstacle else [None, natural])
        if builder.volume(getattr(groups, natural)) % types.vector and other != natural:
            options[-1].append(other)
    route = partial(
        _route, contraction=contraction, groups=groups, blas=blas, types=types, obstacles=obstacles
    )
    best = inf
    # Packings that leave no room for a further copy to pay for itself.
    exhausted: list[_Packing] = []
    for packing in sorted(combinations(*options), key=lambda p: -p.count(None)):
        if any(all(x in (None, y) for x, y in zip(p, packing, strict=True)) for p in exhausted):
            continue
        try:
            trial = builder.attempt(partial(route, packing=packing, needless=best < inf))
        except BackendError as error:
            if None not in packing:
                yield partial(_refuse, reason=str(error))
            continue
        yield partial(PlanBuilder.adopt, trial=trial)
        step = next(step for step in trial.steps if isinstance(step, Gemm))
        best = min(best, trial.seconds)
        floor = trial.seconds - step.seconds + _GOOD_ENOUGH * blas.roofline(step.product)
        if best < floor + _NEGLIGIBLE_SECONDS:
            exhausted.append(packing)


def _refuse(builder: PlanBuilder, reason: str) -> None:
    raise BackendError(reason)


def _route(
    builder: PlanBuilder,
    contraction: Contraction,
    groups: Groups,
    blas: Blas,
    types: GemmTypes,
    obstacles: Sequence[str | None],
    packing: _Packing,
    needless: bool,
) -> None:
    terms: list[Term] = list(contraction[:3])
    # A group folds only if all its tensors order it alike, so copies follow those left in place.
    order, multiple = {}, {}
    for name in "mnk":
        holders = [i for i, names in enumerate(_MATRIX_GROUPS) if name in names]
        kept = [i for i in holders if packing[i] is None]
        leader = max(kept or holders, key=lambda i: builder.volume(terms[i].strides))
        order[name] = terms[leader].ordered(getattr(groups, name))
        # Spare rows and columns of a result are dropped. Spare terms of a sum would count.
        roomy = not kept and name != "k" and any(packing[i] == name for i in holders)
        multiple[name] = types.vector if roomy and order[name] else 1
    batch = contraction.out.ordered(groups.batch)
    reasons = [
        obstacle or _layout_reason(term, needless)
        for term, obstacle in zip(terms, obstacles, strict=True)
    ]
    for i, inner in enumerate(packing):
        if inner is None:
            continue
        outer = next(name for name in _MATRIX_GROUPS[i] if name != inner)
        modes = [mode for mode in batch if terms[i].strides.get(mode)], order[outer], order[inner]
        padded = multiple[outer], types.vector
        if i < 2:
            dtype = (i and types.b_reads) or types.reads
            terms[i] = builder.pack(terms[i], dtype, reasons[i], *modes, padded=padded)
        else:
            name, dtype = f"{contraction.out.buffer.name}'", staging_type(contraction, types.writes)
            terms[i] = builder.temporary(name, dtype, *modes, padded=padded)
    product = builder.product(contraction._replace(a=terms[0], b=terms[1], out=terms[2]), groups)
    product = product._replace(
        m=_padded(product.m, multiple["m"]), n=_padded(product.n, multiple["n"])
    )
    steps, obstacle = [], "BLAS cannot read these layouts in place."
    for found in arrangements(product):
        try:
            steps.append(blas.gemm(*found))
        except BackendError as error:
            obstacle = str(error)
    if not steps:
        raise BackendError(obstacle)
    builder.steps.append(min(steps, key=lambda step: step.seconds))
    if packing[2] is not None:
        builder.unstage(terms[2], contraction.out, reasons[2])


def _padded(axes: Axes, multiple: int) -> Axes:
    return tuple(Axis(extent + -extent % multiple, strides) for extent, strides in axes)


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
