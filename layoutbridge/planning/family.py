"""Search once for a whole family of contractions, whose members differ only a little in size.

The search runs on a representative that follows from the contraction alone. So a route depends on
no earlier call, and a new member only repeats the arithmetic of the route that was chosen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import log2
from typing import Any, NamedTuple, TypeVar

from layoutbridge.core.integers import power_of_two, round_up, size_class
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.errors import CopyRequiredError
from layoutbridge.planning.builder import Choice, PlanBuilder
from layoutbridge.planning.contraction import Add
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.routes import Model, NotApplicable
from layoutbridge.planning.sizes import EVEN_EXTENT, SMALL_BYTES, SMALL_FLOPS, is_uneven
from layoutbridge.problem.settings import Settings

Decision = TypeVar("Decision")


class _Grain(NamedTuple):
    """How finely sizes are told apart: by so many leading bits, and exactly up to ``exact``.

    Numbers keep their factors of two if ``twos``, and else only whether they fill whole vectors.
    """

    bits: int
    exact: int
    twos: bool


# A search takes milliseconds, so the less work there is, the more sizes must share one.
_COARSE, _MIDDLING, _FINE = _Grain(0, 2, False), _Grain(0, 16, False), _Grain(3, 32, True)
_MIDDLING_ROOM = 8


def _grain_for(builder: PlanBuilder, work: Contraction, nbytes: int, flops: int) -> _Grain:
    size = max(nbytes / SMALL_BYTES, flops / SMALL_FLOPS)
    fine = size >= _MIDDLING_ROOM or builder.settings.backend == "kernel"
    grain = _FINE if fine else _MIDDLING if size >= 1 else _COARSE
    long = sum(builder.extents[mode] > grain.exact for mode in work.a.strides | work.b.strides)
    if grain is _MIDDLING and (long > 2 or flops >= SMALL_FLOPS):
        # Many extents, all rounded up, would make the representative far larger than the work.
        grain = grain._replace(bits=_FINE.bits)
    return grain


def size_of_pair(builder: PlanBuilder, work: Contraction) -> tuple[int, int]:
    """Its bytes and its flops."""
    nbytes = sum(
        builder.volume(x.strides) * x.buffer.dtype.itemsize
        for x in {id(x): x for x in work.matrices}.values()
    )
    return nbytes, 2 * builder.volume(work.a.strides | work.b.strides)


def decide_by_family(
    builder: PlanBuilder, decide: Callable[..., Decision], pairs: Sequence[Contraction]
) -> Decision:
    """What ``decide(builder, *pairs)`` gives for the representative of these pairs."""
    grain = max(_grain_for(builder, pair, *size_of_pair(builder, pair)) for pair in pairs)
    key = None if builder.settings.reused else _family_of(builder, pairs, grain)
    return decide(builder.branch(), *pairs) if key is None else _search(decide, *key)


def add_by_family(builder: PlanBuilder, add: Add, work: Contraction) -> None:
    """Append what ``add`` would, taking the routes that it chose for the representative."""
    nbytes, flops = size = size_of_pair(builder, work)
    builder.weigh(nbytes * max(builder.model.least_itemsize // _narrowest(work), 1), flops)
    key = None
    if not builder.settings.reused:
        key = _family_of(builder, [work], _grain_for(builder, work, *size))
    if key is not None and (found := _search(_Chooser(add), *key)) is not None:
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


def _narrowest(work: Contraction) -> int:
    return min([term.buffer.dtype.itemsize for term in work.factors])


def _coarse(number: int, grain: _Grain, vector: int) -> int:
    """A number of about the same size, which divides into vectors as well or as badly."""
    if number <= grain.exact:
        return number
    rounded = size_class(number, grain.bits) if grain.bits else power_of_two(number)
    lowest = _twos(number, grain, vector) or is_uneven(number) * EVEN_EXTENT // 8
    return round_up(rounded, 2 * lowest) - lowest if lowest and rounded != number else rounded


def _twos(number: int, grain: _Grain, vector: int) -> int:
    """The power of two by which a number's representative falls short of whole vectors."""
    return (number & -number) % PLAN_ALIGNMENT if grain.twos else int(number % vector > 0)


def _in_proportion(extents: dict[int, int], work: Contraction) -> dict[int, int]:
    """The long extents, as their rounded mean times powers of two.

    Bonds that grow side by side then stay in one family, where each would leave it on its own.
    """
    modes = work.a.strides | work.b.strides
    logs = {mode: log2(extents[mode]) for mode in modes if extents[mode] > _FINE.exact}
    if not logs:
        return {}
    mean = sum(logs.values()) / len(logs)
    rounded = size_class(round(2**mean), 2)
    return {mode: round(rounded * 2.0 ** round(x - mean)) for mode, x in logs.items()}


def _family_of(
    builder: PlanBuilder, pairs: Sequence[Contraction], grain: _Grain
) -> tuple[Any, ...] | None:
    """What ``_search`` takes after its function."""
    actual, extents, work = builder.extents, dict[int, int](), pairs[0]

    alike = _in_proportion(actual, work) if builder.model.forgives_sizes and not grain.twos else {}
    vector = PLAN_ALIGNMENT // _narrowest(work)

    def representative(term: Term) -> Any:
        """The term with coarse extents. Axes that continued one another still do."""
        strides, filled, coarsely_filled = dict.fromkeys(term.strides, 0), 1, 1
        for mode in reversed(term.modes):
            extents[mode] = alike.get(mode) or _coarse(actual[mode], grain, vector)
            step = abs(term.strides[mode])
            if step == filled:
                coarse = coarsely_filled
            elif filled == 1:
                coarse = _coarse(step, _FINE, vector)
            elif step > filled:
                coarse = round_up(coarsely_filled + 1, PLAN_ALIGNMENT)
                coarse += _twos(step, grain, vector)
            elif step:
                raise NotApplicable("its axes interleave")
            if step:
                strides[mode] = coarse if term.strides[mode] > 0 else -coarse
                filled, coarsely_filled = step * actual[mode], coarse * extents[mode]
        return term._replace(strides=tuple(strides.items()))  # type: ignore[arg-type]

    try:
        frozen = tuple([pair.map(representative) for pair in pairs])
    except NotApplicable:
        return None
    slots = builder.first_scratch_slot + len(builder.scratch)
    return builder.model, builder.settings, builder.may_compile, slots, (*extents.items(),), frozen


class _Chooser(NamedTuple):
    add: Add

    def __call__(
        self, builder: PlanBuilder, work: Contraction
    ) -> tuple[list[Choice], list[str]] | None:
        try:
            self.add(builder, work)
        except (NotApplicable, CopyRequiredError):
            # The member's own search words the refusal with the right numbers.
            return None
        return builder.choices, builder.notes


@lru_cache(maxsize=1024)
def _search(
    decide: Callable[..., Any],
    model: Model,
    settings: Settings,
    may_compile: bool,
    slots: int,
    extents: tuple[tuple[int, int], ...],
    frozen: tuple[Contraction, ...],
) -> Any:
    pairs = (x.map(lambda term: term._replace(strides=dict(term.strides))) for x in frozen)
    return decide(PlanBuilder(model, settings, dict(extents), slots, may_compile), *pairs)


forget = _search.cache_clear
