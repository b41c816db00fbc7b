"""Tensors that an engine cannot use where they lie, and results that go through scratch memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.modes import Contraction, Term

# Estimates are rough and copies take memory, so a route with copies must be clearly faster:
# by a few microseconds, and by this fraction or else by the time of its copies.
_COPY_HANDICAP = 0.15
_COPY_SECONDS = 5e-6


def with_copy_handicap(trial: PlanBuilder) -> float:
    seconds = trial.seconds
    if copying := [step.seconds for step in trial.steps if step.copied_bytes]:
        seconds += _COPY_SECONDS + min(_COPY_HANDICAP * seconds, sum(copying))
    return seconds


def input_obstacle(term: Term, dtype: DType) -> str | None:
    """Why an engine that reads ``dtype`` cannot read this tensor whatever its strides."""
    if term.buffer.dtype != dtype:
        return f"it is {term.buffer.dtype} and the product needs {dtype}"
    return term.buffer.irregularity


def rounding_obstacle(work: Contraction) -> str | None:
    """Why ``c`` cannot be added within ``out``, which is where engines read it."""
    dtype = work.out.buffer.dtype
    if work.c is not None and dtypes.promote(work.c.buffer.dtype, dtype) != dtype:
        return f"c is {work.c.buffer.dtype}, and the sum is rounded to {dtype} only once"
    return None


def output_obstacle(work: Contraction, writable: Sequence[DType]) -> str | None:
    """Why an engine that writes these types cannot write ``out`` whatever its strides."""
    out = work.out.buffer
    if out.dtype not in writable:
        return f"the product is {writable[-1]} and the result is {out.dtype}"
    conjugated = "it is a conjugated view" if out.conjugated else None
    return rounding_obstacle(work) or conjugated or out.irregularity


def staging_type(work: Contraction, writable: Sequence[DType]) -> DType:
    """The type of a staged result: ``out``'s own, unless that would round twice."""
    dtype = work.out.buffer.dtype
    return dtype if dtype in writable and not rounding_obstacle(work) else writable[-1]


@contextmanager
def staged_out(
    builder: PlanBuilder,
    work: Contraction,
    reason: str | None,
    dtype: DType,
    *groups: Sequence[int],
    padded: Sequence[int] = (),
    unfinished: bool = False,
) -> Iterator[Contraction]:
    """Give a contraction to append. With a ``reason``, it writes scratch memory, copied afterwards.

    That has these ``groups`` of modes, or else the order of ``out``. With ``unfinished``, the
    contraction is the bare sum, and alpha, ``c`` and the epilogue apply on the way to ``out``.
    """
    if reason is None:
        yield work
        return
    out = work.out
    total = builder.temporary(f"{out.buffer.name}'", dtype, *groups or [out.modes], padded=padded)
    reason = "" if out.own else reason
    if unfinished:
        yield Contraction(work.a, work.b, total, work.work)
        finish(builder, work, total, reason)
    else:
        yield work._replace(out=total)
        builder.combine([(total, ONE)], out, dtype.accumulator, reason=reason)


def finish(builder: PlanBuilder, work: Contraction, total: Term, reason: str = "") -> None:
    """Turn the bare sum in ``total``, which may be ``out`` itself, into the result."""
    wide, alpha = total.buffer.dtype, work.alpha
    scales, bias, activation = work.epilogue
    if scales:
        builder.combine([(total, alpha), *((x, ONE) for x in scales)], total, wide, "multiply")
        alpha = ONE
    addends = [(x, scale) for x, scale in ((work.c, work.beta), (bias, ONE)) if x is not None]
    if addends or activation or alpha != ONE or total is not work.out:
        inputs = [(total, alpha), *addends]
        builder.combine(inputs, work.out, wide, reason=reason, activation=activation)
