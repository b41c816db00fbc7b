"""Copy the narrow operands of large groups into rows of whole vectors, which tensor cores need."""

from __future__ import annotations

from layoutbridge.core.integers import round_up
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.groups import Grouping, on_average, product_of
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.product import A, B, Product

# Each element must be used so many times to repay its copy.
_REUSE = 192
_REASON = "tensor cores read it faster in aligned rows"


def is_worth_packing(builder: PlanBuilder, p: Product, grouping: Grouping) -> bool:
    narrow = p.a.dtype == p.b.dtype and p.a.dtype.itemsize == 2 and p.a.dtype.kind == "f"
    free = builder.settings.copy and builder.settings.memory_limit is None
    return narrow and free and min(on_average(p, grouping)) >= _REUSE


def packed(builder: PlanBuilder, p: Product, grouping: Grouping, aligned: list[bool]) -> Product:
    """The same product on copies of the operands that are not ``aligned``."""
    g, m, n, k = modes = [builder.new_mode(extent) for extent in p.sizes]
    a, b, out = (
        Term(buffer, {x: s[i] for x, (_, s) in zip(modes, p.axes, strict=True) if s[i]})
        for i, buffer in enumerate(p.matrices)
    )
    width, by_terms = PLAN_ALIGNMENT // p.a.dtype.itemsize, grouping is Grouping.TERMS
    # Rows run along k in a, so both operands gain zero terms up to a whole vector.
    spare = 0 if by_terms else -p.sizes.k % width
    longer, extra = builder.new_mode(round_up(p.sizes.k, width)), builder.new_mode(spare)
    terms = [a, b]
    for i, lines in ((A, (k, m) if by_terms else (m, k)), (B, (k, n))):
        if aligned[i] and not spare:
            continue
        source = terms[i]._replace(strides=dict.fromkeys(lines, 0) | terms[i].strides)
        groups = [[x] for x in (g, *lines) if x in source.strides]
        name, padded = f"{source.buffer.name}'", [width if spare and i == B else 1, width]
        terms[i] = copy = builder.temporary(name, source.buffer.dtype, *groups, padded=padded)
        builder.combine([(source, ONE)], copy, reason=_REASON)
        if spare:
            step, others = copy.strides[k], {x: s for x, s in copy.strides.items() if x != k}
            beyond = copy.buffer.shifted(p.sizes.k * step * copy.buffer.unit)
            builder.fill(Term(beyond, others | {extra: step}), 0)
            terms[i] = Term(copy.buffer, others | {longer: step})
    work = Contraction(terms[A], terms[B], out, p.work)
    bare = product_of(builder, work, (g,), m, n, longer if spare else k)
    return p._replace(a=bare.a, b=bare.b, batch=bare.batch, m=bare.m, n=bare.n, k=bare.k)
