"""Choose which pairs of a contraction run together in one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from math import inf, prod
from typing import NamedTuple

from layoutbridge.engines.gpu.triton.fused.plan import Joined, add_fused
from layoutbridge.engines.gpu.triton.unrolled.plan import add_unrolled
from layoutbridge.errors import CopyRequiredError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.chains import Chain
from layoutbridge.planning.family import decide_by_family, size_of_pair
from layoutbridge.planning.fusion import add_apart
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.routes import NotApplicable

_LONGEST = 6
# The pair that makes the intermediate in each slot.
_Makers = Mapping[int, Contraction]


class _Way(NamedTuple):
    """``add`` appends the work of these pairs, of which only the last one's result is kept."""

    pairs: tuple[Contraction, ...]
    add: Callable[[PlanBuilder], None]

    @property
    def inputs(self) -> list[int]:
        return [term.buffer.slot for term in Chain(self.pairs, {}).outside]


def add_pairs(builder: PlanBuilder, pairs: Sequence[Contraction]) -> None:
    builder.weigh(max(size_of_pair(builder, pair)[0] for pair in pairs), 0)
    if len(pairs) > 1 and builder.weighs_kernels:
        makers, trial = {pair.out.buffer.slot: pair for pair in pairs}, builder.branch()
        with suppress(NotApplicable, CopyRequiredError):
            for number, choice in decide_by_family(builder, _quickest, pairs):
                ways = _ways(pairs[number], makers, builder.extents)
                if (way := next(islice(ways, choice, None), None)) is None:
                    raise NotApplicable("this size has other ways than its family")
                way.add(trial)
            builder.adopt(trial)
            return
    add_apart(builder, pairs)


def _quickest(builder: PlanBuilder, *pairs: Contraction) -> list[tuple[int, int]]:
    """The pairs whose results are kept, each with the number of the way to it.

    The quickest way to each result follows from those to the results before it.
    """
    makers = {pair.out.buffer.slot: pair for pair in pairs}
    best = dict[int, tuple[float, int, list[int]]]()
    for slot, pair in makers.items():
        # A pair that has no way at all says why when it is added.
        found = [(inf, 0, [term.buffer.slot for term in pair.factors])]
        for choice, way in enumerate(_ways(pair, makers, builder.extents)):
            trial = builder.branch()
            # Fusing spares the traffic of intermediates, which must be large to repay a compiler.
            trial.weigh(max(size_of_pair(builder, x)[0] for x in way.pairs), 0)
            with suppress(NotApplicable, CopyRequiredError):
                if trial.may_compile or not choice:
                    way.add(trial)
                    earlier = sum(best[x][0] for x in way.inputs if x in best)
                    found.append((builder.model.handicapped(trial) + earlier, choice, way.inputs))
        best[slot] = min(found)
    needed = {pairs[-1].out.buffer.slot}
    for slot in reversed(makers):
        needed.update(best[slot][2] if slot in needed else ())
    return [(number, best[slot][1]) for number, slot in enumerate(makers) if slot in needed]


def _ways(last: Contraction, makers: _Makers, extents: Mapping[int, int]) -> Iterator[_Way]:
    yield _Way((last,), partial(add_apart, pairs=[last]))
    yield from fused_ways(last, makers, extents)


def fused_ways(last: Contraction, makers: _Makers, extents: Mapping[int, int]) -> Iterator[_Way]:
    for work, pairs in _products(last, makers):
        if len(pairs) > 1:
            yield _Way(pairs, partial(add_fused, work=work))
    chain = Chain((last,), {})
    while len(chain.pairs) < _LONGEST and (
        made := [term for term in chain.outside if term.buffer.slot in makers]
    ):
        largest = max(made, key=lambda term: prod([extents[mode] for mode in term.strides]))
        chain = Chain((makers[largest.buffer.slot], *chain.pairs), {})
        yield _Way(chain.pairs, partial(add_unrolled, pairs=chain.pairs))


def _products(
    last: Contraction, makers: _Makers
) -> Iterator[tuple[Joined, tuple[Contraction, ...]]]:
    """A pair as a product, or as the weighing of one, with and without the elementwise pairs."""
    cores: list[tuple[Contraction, Term | None]] = [(last, None)]
    for own, other in (last.factors, last.factors[::-1]):
        if own.buffer.slot in makers and other.strides.keys() <= own.strides.keys():
            cores.append((makers[own.buffer.slot], other))
    for core, weight in cores:
        for known in (makers, {}) * bool(core.groups.k):
            pairs = [last] if weight is None else [core, last]
            a, b, weights = (_parts(x, known, pairs) if x else () for x in (*core.factors, weight))
            summed = last.groups.k if weight else []
            yield Joined((a, b), weights, core.groups, summed, last), tuple(pairs)


def _parts(term: Term, makers: _Makers, pairs: list[Contraction]) -> tuple[Term, ...]:
    """The tensors whose elementwise product this is. Their pairs join ``pairs``."""
    maker = makers.get(term.buffer.slot)
    if maker is None or maker.groups.k or len(pairs) >= _LONGEST:
        return (term,)
    pairs.insert(0, maker)
    return *_parts(maker.a, makers, pairs), *_parts(maker.b, makers, pairs)
