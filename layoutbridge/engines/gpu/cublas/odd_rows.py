"""A half result whose rows are no whole vectors, written in place by cuBLAS's aligned kernels.

Every eighth row is misaligned alike. So each of eight classes of rows is an aligned matrix from
some column on, and together they are one strided batch. Thin products cover the edges.
"""

from __future__ import annotations

from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.gemm_routes import Blas, fastest_gemm
from layoutbridge.planning.loops import Axis
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.routes import NotApplicable

_CLASSES = PLAN_ALIGNMENT // 2
# Each class of fewer rows or columns would leave tiles empty.
_FEWEST = 1024


def has_odd_rows(builder: PlanBuilder, work: Contraction) -> bool:
    out = work.out
    plain = work.c is None and not work.epilogue and out.buffer.dtype.itemsize == 2
    alike = all(x.buffer.dtype == work.work and not x.buffer.irregularity for x in work.matrices)
    if not (plain and alike and any(step % _CLASSES for step in out.strides.values() if step > 1)):
        return False
    batch, m, n, k = map(builder.volume, work.groups)
    return batch == 1 and min(m, n) >= _FEWEST and k % _CLASSES == 0


def add_odd_rows(builder: PlanBuilder, work: Contraction, blas: Blas) -> None:
    if not has_odd_rows(builder, work) or work.out.buffer.alignment < PLAN_ALIGNMENT:
        raise NotApplicable("its result has no long, odd rows from an aligned start")
    groups, factors = work.groups, [*work.factors]
    k = max(factors, key=lambda term: term.fastest in groups.k).ordered(groups.k)
    for i, term in enumerate(factors):
        steps = [term.strides.get(mode, 1) for mode in groups.free(i)]
        aligned = term.buffer.alignment == PLAN_ALIGNMENT and not any(x % _CLASSES for x in steps)
        if not (k and aligned and term.strides.get(k[-1]) == 1):
            reason = "any of its lines must start on a vector"
            lines = work.out.ordered(groups.free(i))
            factors[i] = builder.pack(term, work.work, reason, lines, k, padded=[_CLASSES])
    p = builder.product(work._replace(a=factors[A], b=factors[B]))
    p = p.swapped() if p.out_along_m else p
    if (len(p.m), len(p.n), len(p.k)) != (1, 1, 1) or p.n[0].strides[OUT] != 1:
        raise NotApplicable("its axes do not fold into matrices")
    (m,), (n,) = p.m, p.n
    skip = -m.strides[OUT] % _CLASSES
    rows, lead = m.extent // _CLASSES, (_CLASSES - 1) * skip
    columns = (n.extent - lead) // _CLASSES * _CLASSES
    main = p._replace(
        batch=(Axis(_CLASSES, (m.strides[A], skip * n.strides[B], m.strides[OUT] + skip)),),
        m=(Axis(rows, tuple(_CLASSES * step for step in m.strides)),),
        n=(n._replace(extent=columns),),
    )
    edges = (
        (range(m.extent), range(lead)),
        (range(m.extent), range(columns, n.extent)),
        (range(_CLASSES * rows, m.extent), range(n.extent)),
    )
    blocks = [_block(p, *ranges) for ranges in edges if all(ranges)]
    builder.steps += [fastest_gemm(product, blas) for product in (main, *blocks)]


def _block(p: Product, rows: range, columns: range) -> Product:
    (m,), (n,) = p.m, p.n
    a, b, out = (
        x.shifted((rows.start * m.strides[i] + columns.start * n.strides[i]) * x.unit)
        for i, x in enumerate(p.matrices)
    )
    down, across = (
        (axis._replace(extent=len(x)),) * (len(x) > 1) for axis, x in ((m, rows), (n, columns))
    )
    return p._replace(a=a, b=b, out=out, m=down, n=across)
