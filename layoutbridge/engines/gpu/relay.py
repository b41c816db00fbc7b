"""Casts that no library does in one step, made in two, so that they need no compiler."""

from __future__ import annotations

from dataclasses import replace

from layoutbridge.core.dtypes import FLOAT32, DType
from layoutbridge.core.layout import Layout, compact_strides
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.step import ONE, Axis, Buffer, Combine, volume

_NAME = "workspace"


def through_workspace(step: Combine, spare: Buffer) -> tuple[Combine, Combine]:
    """A copy as two: to a compact buffer, and from there, with the scale, to its place."""
    compact = compact_strides([axis.extent for axis in step.axes])
    pairs = list(zip(step.axes, compact, strict=True))
    there = tuple(Axis(extent, (strides[0], stride)) for (extent, strides), stride in pairs)
    back = tuple(Axis(extent, (stride, strides[1])) for (extent, strides), stride in pairs)
    first = Combine(step.inputs, spare, there, (ONE,), spare.dtype.accumulator)
    return first, replace(step, inputs=(spare,), axes=back)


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
        raise BackendError("This is no cast that the libraries can make in two steps.")
    spare = builder.reserve(_NAME, dtype, volume(step.axes))
    for half in through_workspace(step, spare):
        builder.model.add_combine(builder, half)
