"""Search once for a whole family of contractions, whose members differ only a little in size.

The search runs on a representative that follows from the contraction alone. So a route depends on
no earlier call, and a new member only repeats the arithmetic of the route that was chosen.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from layoutbridge.core.integers import power_of_two, round_up, size_class
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.errors import CopyRequiredError
from layoutbridge.planning.builder import Choice, PlanBuilder
from layoutbridge.planning.contraction import Add
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.routes import Model, NotApplicable
from layoutbridge.planning.sizes import SMALL_BYTES, SMALL_FLOPS
from layoutbridge.problem.settings import Settings

# Kernels treat small extents specially, so each of these is a class of its own for large work.
_EXACT_EXTENTS = 32
_SIGNIFICANT_BITS = 3


def add_by_family(builder: PlanBuilder, add: Add, work: Contraction) -> None:
    """Append what ``add`` would, taking the routes that it chose for the representative."""
    nbytes = sum(
        builder.volume(x.strides) * x.buffer.dtype.itemsize
        for x in {id(x): x for x in work.matrices}.values()
    )
    flops = 2 * builder.volume(work.a.strides | work.b.strides)
    builder.weigh(nbytes, flops)
    finely = nbytes >= SMALL_BYTES or flops >= SMALL_FLOPS or builder.settings.backend == "kernel"
    if (
        not builder.settings.reused
        and (found := _family_of(builder, add, work, finely)) is not None
    ):
        choices, notes = found
        trial = builder.branch()
        trial.script = list(reversed(choices))
        try:
            add(trial, work)
        except NotApplicable:
            pass
        else:
            if builder.settings.copy or not trial.copied_bytes:
                builder.adopt(trial)
                builder.notes += notes
                return
    add(builder, work)


def _coarse(number: int, finely: bool) -> int:
    """A number of about the same size, with the same factors of two up to a vector's worth."""
    if number <= (_EXACT_EXTENTS if finely else 2):
        return number
    rounded = size_class(number, _SIGNIFICANT_BITS) if finely else power_of_two(number)
    lowest = number & -number
    if lowest >= PLAN_ALIGNMENT or rounded == number:
        return rounded
    return round_up(rounded, 2 * lowest) - lowest


def _family_of(
    builder: PlanBuilder, add: Add, work: Contraction, finely: bool
) -> tuple[list[Choice], list[str]] | None:
    actual, extents = builder.extents, dict[int, int]()

    def representative(term: Term) -> Any:
        """The term with coarse extents. Axes that continued one another still do."""
        strides, filled, coarsely_filled = dict.fromkeys(term.strides, 0), 1, 1
        for mode in reversed(term.modes):
            extents[mode], step = _coarse(actual[mode], finely), abs(term.strides[mode])
            if step == filled:
                coarse = coarsely_filled
            elif filled == 1:
                coarse = _coarse(step, True)
            elif step > filled:
                coarse = round_up(coarsely_filled + 1, PLAN_ALIGNMENT)
                coarse += (step & -step) % PLAN_ALIGNMENT
            elif step:
                raise NotApplicable("its axes interleave")
            if step:
                strides[mode] = coarse if term.strides[mode] > 0 else -coarse
                filled, coarsely_filled = step * actual[mode], coarse * extents[mode]
        return term._replace(strides=tuple(strides.items()))  # type: ignore[arg-type]

    try:
        frozen = work.map(representative)
    except NotApplicable:
        return None
    slots = builder.first_scratch_slot + len(builder.scratch)
    key: Any = (
        builder.model,
        builder.settings,
        builder.may_compile,
        slots,
        (*extents.items(),),
        add,
        frozen,
    )
    return _search(*key)


@lru_cache(maxsize=1024)
def _search(
    model: Model,
    settings: Settings,
    may_compile: bool,
    slots: int,
    extents: tuple[tuple[int, int], ...],
    add: Add,
    frozen: Contraction,
) -> tuple[list[Choice], list[str]] | None:
    builder = PlanBuilder(model, settings, dict(extents), slots, may_compile)
    try:
        add(builder, frozen.map(lambda term: term._replace(strides=dict(term.strides))))
    except (NotApplicable, CopyRequiredError):
        # The member's own search words the refusal with the right numbers.
        return None
    return builder.choices, builder.notes


forget = _search.cache_clear
