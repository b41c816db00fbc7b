"""Turn an order of contraction into products of two tensors, and lay out what passes between."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.modes import Contraction, Term, group
from layoutbridge.planning.order import Order

# A product with no longer side than this waits for memory, so it may as well write any layout.
_THIN = 64


def modes_of(terms: Iterable[Term]) -> set[int]:
    return {mode for term in terms for mode in term.strides}


def in_pairs(
    builder: PlanBuilder,
    factors: Iterable[Term],
    order: Order,
    whole: Contraction,
    for_readers: bool = False,
) -> Iterator[Contraction]:
    """The last pair takes the place of the factors of ``whole``.

    With ``for_readers``, a thin product writes the matrix that the next one can read in place.
    """
    work, wide, waiting = whole.work, whole.work.accumulator, dict(enumerate(factors))
    partners = {i: j for pair in order for i, j in (pair, pair[::-1])} if for_readers else {}
    for number, pair in enumerate(order, count := len(waiting)):
        a, b = map(waiting.pop, sorted(pair))
        if not waiting:
            yield whole._replace(a=a, b=b, work=work)
            return
        needed = modes_of([*waiting.values(), whole.out])
        batch, m, n, k = group(a, b, [mode for mode in a.strides | b.strides if mode in needed])
        modes = a.ordered(batch), a.ordered(m), b.ordered(n)
        # The larger factor's own modes stay fast or slow, which spares a transpose.
        larger = max(a, b, key=lambda term: builder.volume(term.strides))
        if (larger.fastest in (*m, *n)) == (larger is a):
            modes = a.ordered(batch), b.ordered(n), a.ordered(m)
        partner = waiting.get(partners.get(number, -1))
        if partner and sorted(map(builder.volume, (m, n, k)))[1] <= _THIN:
            later = modes_of([*(x for x in waiting.values() if x is not partner), whole.out])
            modes = _as_matrix([mode for part in modes for mode in part], partner, whole.out, later)
        result = builder.temporary(f"intermediate {number - count + 1}", wide, *modes)
        result = result._replace(buffer=result.buffer._replace(intermediate=True))
        waiting[number], work = result, wide
        yield Contraction(a, b, result, wide)


def _as_matrix(
    modes: list[int], partner: Term, out: Term, later: set[int]
) -> tuple[list[int], list[int], list[int]]:
    """These modes as a product with ``partner`` groups them. The fastest stays near the end."""
    shared = partner.ordered(mode for mode in modes if mode in partner.strides)
    batch, k = ([mode for mode in shared if (mode in later) == kept] for kept in (True, False))
    free = out.ordered(mode for mode in modes if mode not in shared)
    return (batch, k, free) if {*modes[-1:]} <= {*free} else (batch, free, k)
