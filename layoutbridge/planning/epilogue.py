"""Bias, activation and scales that live on the device: fused into a GEMM, or a pass after it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Protocol, runtime_checkable

from layoutbridge.planning.draft import Draft, Job, Route
from layoutbridge.planning.steps import ONE

# Appends the steps of a job that has no epilogue.
Multiply = Callable[[Draft, Job], None]


@runtime_checkable
class Fusing(Protocol):
    """A model whose GEMM can take an epilogue."""

    def blas_routes(self, draft: Draft, job: Job) -> Iterable[Route]: ...


def epilogue_routes(job: Job, multiply: Multiply) -> Iterator[Route]:
    """The ways to do a job's epilogue with any engine."""
    bias, activation, scales = job.epilogue or (None, None, ())
    plain = job._replace(epilogue=None)
    if job.c is None and activation is None and not any(scales):
        yield lambda draft: multiply(draft, plain._replace(c=bias, beta=ONE))
    yield partial(_in_a_second_pass, job=job, multiply=multiply)


def _in_a_second_pass(draft: Draft, job: Job, multiply: Multiply) -> None:
    bias, activation, scales = job.epilogue or (None, None, ())
    factors = [(scale, ONE) for scale in scales if scale is not None]
    out, wide = job.out, job.work.accumulator
    # Scales apply before c is added, and c may be the memory of out.
    in_place = out.buffer.dtype == wide and not (factors and job.c is not None)
    total = out if in_place else draft.temporary("out'", wide, out.ordered(out.strides))
    addends = [] if bias is None else [(bias, ONE)]
    plain = job._replace(out=total, work=wide, epilogue=None)
    if factors:
        multiply(draft, plain._replace(c=None))
        draft.combine([(total, ONE), *factors], total, wide, "multiply")
        addends += [] if job.c is None else [(job.c, job.beta)]
    else:
        multiply(draft, plain)
    if addends or activation or not in_place:
        reason = "" if in_place else f"the epilogue is applied in {wide}, and rounded once"
        draft.combine([(total, ONE), *addends], out, wide, reason=reason, activation=activation)
