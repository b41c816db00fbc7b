"""Bias, activation and scales that live on the device: fused into a GEMM, or a pass after it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol, runtime_checkable

from layoutbridge.planning.builder import Contraction, PlanBuilder, Route
from layoutbridge.planning.step import ONE

# Appends the steps of a contraction that has no epilogue.
Multiply = Callable[[PlanBuilder, Contraction], None]


@runtime_checkable
class Fusing(Protocol):
    """A model whose GEMM can take an epilogue."""

    def blas_routes(self, builder: PlanBuilder, contraction: Contraction) -> Iterable[Route]: ...


def epilogue_routes(contraction: Contraction, multiply: Multiply) -> Iterator[Route]:
    """The ways to do a contraction's epilogue with any engine."""
    bias, activation, scales = contraction.epilogue or (None, None, ())
    plain = contraction._replace(epilogue=None)
    if contraction.c is None and activation is None and not any(scales):
        yield lambda builder: multiply(builder, plain._replace(c=bias, beta=ONE))
    yield partial(_in_a_second_pass, contraction=contraction, multiply=multiply)


def _in_a_second_pass(builder: PlanBuilder, contraction: Contraction, multiply: Multiply) -> None:
    bias, activation, scales = contraction.epilogue or (None, None, ())
    factors = [(scale, ONE) for scale in scales if scale is not None]
    out, wide = contraction.out, contraction.work.accumulator
    # Scales apply before c is added, and c may be the memory of out.
    in_place = out.buffer.dtype == wide and not (factors and contraction.c is not None)
    total = out if in_place else builder.temporary("out'", wide, out.ordered(out.strides))
    addends = [] if bias is None else [(bias, ONE)]
    plain = contraction._replace(out=total, work=wide, epilogue=None)
    if factors:
        multiply(builder, plain._replace(c=None))
        builder.combine([(total, ONE), *factors], total, wide, "multiply")
        addends += [] if contraction.c is None else [(contraction.c, contraction.beta)]
    else:
        multiply(builder, plain)
    if addends or activation or not in_place:
        reason = "" if in_place else f"the epilogue is applied in {wide}, and rounded once"
        builder.combine([(total, ONE), *addends], out, wide, reason=reason, activation=activation)
