"""Casts that no library does in one step, made in two, so that they need no compiler."""

from __future__ import annotations

from dataclasses import replace

from layoutbridge.core.dtypes import FLOAT32, DType
from layoutbridge.core.layout import Layout, compact_strides
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE, Axis, Buffer, volume
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.step import Combine

_NAME = "workspace"


def through_workspace(step: Combine, spare: Buffer, position: int = 0) -> tuple[Combine, Combine]:
    """A step as two: the copy of one input to a compact buffer, and the step on that copy."""
    pairs = list(zip(step.axes, compact_strides([a.extent for a in step.axes]), strict=True))
    there = tuple(Axis(extent, (strides[position], stride)) for (extent, strides), stride in pairs)
    back = tuple(
        Axis(extent, (*strides[:position], stride, *strides[position + 1 :]))
        for (extent, strides), stride in pairs
    )
    source = step.inputs[position]._replace(may_be_out=False)
    inputs = (*step.inputs[:position], spare, *step.inputs[position + 1 :])
    first = Combine((source,), spare, there, (ONE,), spare.dtype.accumulator)
    return first, replace(step, inputs=inputs, axes=back)


def _is_compact(step: Combine, position: int) -> bool:
    strides = tuple(axis.strides[position] for axis in step.axes)
    layout = Layout(tuple(axis.extent for axis in step.axes), strides)
    return layout.is_contiguous and min(strides, default=1) > 0


def _halfway(step: Combine) -> DType | None:
    source, out = step.inputs[0], step.out
    if source.dtype.component == out.dtype.component:
        return None
    # cuTENSOR, which alone casts between float32 and float64, takes only tidy strides.
    if source.name != _NAME and (source.irregularity or not _is_compact(step, 0)):
        return source.dtype
    if source.dtype.kind != out.dtype.kind:
        return out.dtype.component
    pair = source.dtype, out.dtype
    if FLOAT32 not in pair and min(dtype.itemsize for dtype in pair) == 2:
        return FLOAT32
    tidy = out.name == _NAME or (
        _is_compact(step, 1) and not out.conjugated and not out.irregularity
    )
    return None if tidy else out.dtype


def add_relay(builder: PlanBuilder, step: Combine) -> None:
    plain = len(step.inputs) == 1 and not step.activation
    floating = all(x.dtype.kind in "fc" and x.dtype.itemsize > 1 for x in step.buffers)
    dtype = _halfway(step) if plain and floating else None
    if dtype is None:
        raise NotApplicable("this is no cast that the libraries can make in two steps")
    spare = builder.reserve(_NAME, dtype, volume(step.axes))
    for half in through_workspace(step, spare):
        builder.add_combine(half)
