"""Append the step of an engine that takes any strides."""

from __future__ import annotations

from collections.abc import Callable

from layoutbridge.core.dtypes import DType
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.product import Product
from layoutbridge.planning.staging import output_obstacle, staged_out


def add_strided(
    builder: PlanBuilder, work: Contraction, writable: DType, add: Callable[[Product], None]
) -> None:
    """Stage an ``out`` that the engine cannot write."""
    reason = output_obstacle(work, [writable])
    with staged_out(builder, work, reason, work.work.accumulator) as staged:
        add(builder.product(staged))
