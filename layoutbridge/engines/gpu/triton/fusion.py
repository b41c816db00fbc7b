"""Choose which pairs of a contraction run together in one kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton.fused.plan import Joined, add_fused
from layoutbridge.engines.gpu.triton.unrolled.plan import add_unrolled
from layoutbridge.errors import CopyRequiredError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.chains import Chain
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


def add_pairs(builder: PlanBuilder, pairs: Sequence[Contraction], device: CudaDevice) -> None:
    """Find the quickest way to each result in turn, from those to the results before it."""
    makers = {pair.out.buffer.slot: pair for pair in pairs}
    seconds, best = dict[int, float](), dict[int, _Way]()
    for slot, pair in makers.items():
        # A pair that has no way at all says why when it is added.
        seconds[slot], best[slot] = float("inf"), _Way((pair,), partial(add_apart, pairs=[pair]))
        for way in (best[slot], *fused_ways(builder, pair, makers, device)) * (len(pairs) > 1):
            with suppress(NotApplicable, CopyRequiredError):
                way.add(trial := builder.branch())
                if (total := trial.seconds + sum(seconds.get(x, 0) for x in way.inputs)) < seconds[
                    slot
                ]:
                    seconds[slot], best[slot] = total, way
    needed = {pairs[-1].out.buffer.slot}
    for slot in reversed(makers):
        needed.update(best[slot].inputs if slot in needed else ())
    for slot in filter(needed.__contains__, makers):
        best[slot].add(builder)


def fused_ways(
    builder: PlanBuilder, last: Contraction, makers: _Makers, device: CudaDevice
) -> Iterator[_Way]:
    for work, pairs in _products(last, makers):
        if len(pairs) > 1:
            yield _Way(pairs, partial(add_fused, work=work, device=device))
    chain = Chain((last,), {})
    while len(chain.pairs) < _LONGEST and (
        made := [term for term in chain.outside if term.buffer.slot in makers]
    ):
        largest = max(made, key=lambda term: builder.volume(term.strides))
        chain = Chain((makers[largest.buffer.slot], *chain.pairs), {})
        yield _Way(chain.pairs, partial(add_unrolled, pairs=chain.pairs, device=device))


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
