"""What the routes of both host engines need to know and to do about their tensors."""

from __future__ import annotations

from collections.abc import Callable

from layoutbridge.core.dtypes import DType
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.product import Product
from layoutbridge.planning.staging import output_obstacle, staged_out


def is_ones(term: Term) -> bool:
    """Whether this is the planner's own constant, which makes a product of a sum."""
    return term.own and bool(term.strides) and not any(term.strides.values())


def add_strided(
    builder: PlanBuilder, work: Contraction, writable: DType, add: Callable[[Product], None]
) -> None:
    """Append the steps of an engine that takes any strides, staging an ``out`` it cannot write."""
    reason = output_obstacle(work, [writable])
    with staged_out(builder, work, reason, work.work.accumulator) as staged:
        add(builder.product(staged))
