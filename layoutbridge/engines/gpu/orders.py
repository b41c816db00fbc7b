"""Weigh other orders of a large contraction by their time, which counts fusion and repacking."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from layoutbridge.engines.gpu.triton.fusion import add_pairs
from layoutbridge.errors import CopyRequiredError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.chains import Chain
from layoutbridge.planning.family import decide_by_family, size_of_pair
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.order import EXHAUSTIVE, Order, bits_of, cheapest_order
from layoutbridge.planning.pairs import in_pairs
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.sizes import SMALL_BYTES, SMALL_FLOPS

# Work must be so many times larger than small work to repay several searches.
_ROOM = 8
# Estimates are rough, so another order must be clearly faster.
_HANDICAP = 1.02


def rearranged(builder: PlanBuilder, pairs: Sequence[Contraction]) -> Sequence[Contraction]:
    sizes = (size_of_pair(builder, pair) for pair in pairs)
    if not 1 < len(pairs) < EXHAUSTIVE or builder.settings.zero_operand:
        return pairs
    if all(x < _ROOM * SMALL_BYTES and y < _ROOM * SMALL_FLOPS for x, y in sizes):
        return pairs
    return _paired(builder, pairs, decide_by_family(builder, _quickest, pairs))


def _paired(
    builder: PlanBuilder, pairs: Sequence[Contraction], way: tuple[Order, bool] | None
) -> Sequence[Contraction]:
    if way is None:
        return pairs
    return [*in_pairs(builder, Chain(tuple(pairs), {}).outside, way[0], pairs[-1], way[1])]


def _quickest(builder: PlanBuilder, *pairs: Contraction) -> tuple[Order, bool] | None:
    """An order, and whether intermediates are laid out for their readers."""
    factors = Chain(pairs, {}).outside
    slots = [term.buffer.slot for term in (*factors, *(pair.out for pair in pairs))]
    given = [(slots.index(x.a.buffer.slot), slots.index(x.b.buffer.slot)) for x in pairs]
    ways: list[tuple[Order, bool] | None] = [None, (given, True)]
    if builder.settings.path is None:
        # A fused intermediate costs nothing, so the fewest products may be the quickest.
        extents = [builder.extents.get(x, 1) for x in range(max(builder.extents, default=0) + 1)]
        inputs = tuple(bits_of(term.strides) for term in factors)
        ways.append((cheapest_order(inputs, bits_of(pairs[-1].out.strides), extents, 0), False))
    times, seen = {0: float("inf")}, []
    for number, way in enumerate(ways):
        candidate = _paired(trial := builder.branch(), pairs, way)
        layouts = sorted(sorted(pair.out.strides.items()) for pair in candidate)
        if layouts not in seen:
            seen.append(layouts)
            with suppress(NotApplicable, CopyRequiredError):
                add_pairs(trial, candidate)
                times[number] = builder.model.handicapped(trial) * (_HANDICAP if way else 1)
    return ways[min(times, key=times.__getitem__)]
