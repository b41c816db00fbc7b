"""A complex product as one real product, which every engine for real numbers can then take.

The parts of the larger operand and of the result become one more axis each, with no copy.
"""

from __future__ import annotations

from itertools import product as combinations

from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import add_product
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.staging import staged_out

_TINY = 16
_REASON = "each of its numbers becomes a real 2x2 matrix"


def suits_real_parts(builder: PlanBuilder, work: Contraction) -> bool:
    """Doubling an operand that is not small would take much memory for a slight gain."""
    a, b, out = (builder.volume(x.strides) * _is_complex(x) for x in work.matrices)
    small = 5 * min(a, b) <= a + b + out or builder.settings.precision == "split"
    # The kernels multiply by a tiny operand at the speed of memory as it is.
    return work.work.kind == "c" and small and not 0 < min(a, b) <= _TINY


def add_as_real(builder: PlanBuilder, work: Contraction) -> None:
    if any(term.buffer.irregularity for term in work.matrices):
        raise NotApplicable("it takes only aligned tensors")
    plain = work.c is None and work.alpha.position == 0 and not work.epilogue
    whole = plain and work.out.buffer.dtype.kind == "c" and not work.out.buffer.conjugated
    reason = None if whole else "a product of real parts is scaled afterwards"
    with staged_out(builder, work, reason, work.work, unfinished=True) as bare:
        b, a = sorted(bare.factors, key=lambda x: (not _is_complex(x), builder.volume(x.strides)))
        if not _is_complex(b) or (b.buffer.conjugated and not _is_complex(a)):
            raise NotApplicable("it needs a complex operand, and a lone one not conjugated")
        of_out = builder.new_mode(2)
        if _is_complex(a):
            of_a = builder.new_mode(2)
            a, b = _parts(a, of_a), _as_matrices(builder, bare._replace(a=a, b=b), of_a, of_out)
        else:
            b = _parts(b, of_out)
        out = _parts(bare.out, of_out)
        add_product(builder, Contraction(a, b, out, bare.work.component, bare.alpha))


def _is_complex(term: Term) -> bool:
    return term.buffer.dtype.kind == "c"


def _parts(term: Term, *part_modes: int) -> Term:
    """A complex tensor as a real one, with a mode that tells the parts apart."""
    buffer = term.buffer.part(0)
    strides = {mode: step * term.buffer.unit // buffer.unit for mode, step in term.strides.items()}
    return term._replace(buffer=buffer, strides=strides | dict.fromkeys(part_modes, 1))


def _as_matrices(builder: PlanBuilder, work: Contraction, of_a: int, of_out: int) -> Term:
    """(x + iy)(u + iv) has the real part xu - yv and the imaginary part xv + yu."""
    (a, b, out), groups = work.matrices, work.groups
    lines = [x for x in (*out.ordered(groups.batch), *out.ordered(groups.n)) if x in b.strides]
    terms = a.ordered(mode for mode in groups.k if mode in b.strides)
    grid = builder.temporary(
        f"{b.buffer.name}'", work.work.component, lines, [of_out], terms, [of_a]
    )
    strides = {mode: grid.strides[mode] for mode in (*lines, *terms)}
    for i, j in combinations((0, 1), repeat=2):
        negate = (i > j) ^ (i & a.buffer.conjugated) ^ ((i ^ j) & b.buffer.conjugated)
        offset = grid.buffer.unit * (i * grid.strides[of_a] + j * grid.strides[of_out])
        source = _parts(b)._replace(buffer=b.buffer.part(i ^ j))
        cell = Term(grid.buffer.shifted(offset), strides)
        builder.combine(
            [(source, ONE.negated(bool(negate)))], cell, reason="" if b.own else _REASON
        )
    return grid
