"""Copies by cuBLASLt's matrix transform, which needs neither a compiler nor cuTENSOR."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import permutations

from layoutbridge.core.dtypes import FLOAT32, FLOAT64, INT8, UINT8
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.cublas import CUBLAS
from layoutbridge.engines.gpu.device import INT32_MAX, CudaDevice
from layoutbridge.engines.gpu.relay import through_workspace
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE, Axes, Axis, forwards, reach, volume
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.step import Combine, Fill

_TYPES = {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}
_UNIT = Axis(1, (1, 1))


@dataclass(frozen=True, slots=True)
class Transform(Combine):
    """A copy whose last three axes are a batch, columns and rows; a loop covers the others.

    Rows have stride 1 in ``out``. In the input they do too, or with ``transposed`` columns do.
    """

    transposed: bool = False


def add_transforms(builder: PlanBuilder, step: Combine, device: CudaDevice) -> None:
    source, out = step.inputs[0], step.out
    if source.dtype == out.dtype == UINT8 and step.scales == (ONE,) and not step.activation:
        # Bytes that are only moved can pass for int8, which the library holds exactly in float32.
        signed = source._replace(dtype=INT8), out._replace(dtype=INT8)
        _add(builder, replace(step, inputs=signed[:1], out=signed[1], work=FLOAT32), device)
        return
    if len(step.inputs) > 1 or step.activation or any(x.dtype not in _TYPES for x in step.buffers):
        raise NotApplicable("it only copies one floating-point tensor")
    pair = {source.dtype.component, out.dtype.component}
    if len(pair) > 1 and (FLOAT32 not in pair or FLOAT64 in pair):
        raise NotApplicable(f"it cannot cast {source.dtype} to {out.dtype}")
    # The library refuses to transform half types in place. It also rounds a wider number to the
    # half type, where it may not fit, before it scales.
    narrows_first = source.dtype.itemsize > 2 and step.scales[0].position
    if out.dtype.itemsize == 2 and (step.may_be_in_place() or narrows_first):
        _scale_into_workspace(builder, step, device)
        return
    whole = source.dtype == out.dtype and not (source.conjugated or out.conjugated)
    if out.dtype.kind != "c" or (whole and not source.irregularity and not out.irregularity):
        _add(builder, step, device)
        return
    # Conjugation, casts and half-aligned complex numbers are all copies of real parts.
    scale = step.scales[0]
    if scale.position and (out.conjugated or out.irregularity):
        raise NotApplicable("it cannot scale into a conjugated or misaligned tensor")
    axes = tuple(
        Axis(
            n,
            tuple(
                s * x.unit // x.dtype.component.itemsize
                for s, x in zip(strides, step.buffers, strict=True)
            ),
        )
        for n, strides in step.axes
    )
    real = replace(
        step,
        inputs=(source.part(0),),
        out=out.part(0),
        axes=axes,
        work=step.work.component,
        scales=(scale._replace(position=0),),
    )
    _add(builder, real, device)
    if source.dtype.kind == "c":
        sign = real.scales[0].negated(source.conjugated != out.conjugated)
        imaginary = replace(real, inputs=(source.part(1),), out=out.part(1), scales=(sign,))
        _add(builder, replace(imaginary, copied_bytes=0), device)
    else:
        builder.model.add_fill(builder, Fill(out.part(1), _of_output(axes, 1), 0))
    if scale.position:
        scales = (ONE._replace(position=scale.position),)
        _add(builder, Combine((out,), out, _of_output(step.axes, 2), scales, out.dtype), device)


def _scale_into_workspace(builder: PlanBuilder, step: Combine, device: CudaDevice) -> None:
    spare = builder.reserve("workspace", step.inputs[0].dtype, volume(step.axes))
    there, back = through_workspace(step, spare)
    _add(builder, replace(there, scales=step.scales), device)
    _add(builder, replace(back, scales=(ONE,)), device)


def _of_output(axes: Axes, copies: int) -> Axes:
    return tuple(Axis(extent, strides[-1:] * copies) for extent, strides in axes)


def _steps_alike(axis: Axis) -> bool:
    return axis.strides[0] == axis.strides[1]


def _add(builder: PlanBuilder, step: Combine, device: CudaDevice) -> None:
    (source, out), axes = forwards(step.buffers, step.axes)
    # Offsets within one call stay below 2**31, because the library does not promise more.
    near = [a for a in axes if max(reach((a,), 0), reach((a,), 1)) <= INT32_MAX // 4]
    best: Transform | None = None
    longest = sorted(near, key=lambda axis: (1 not in axis.strides, -axis.extent))[:4]
    for rows, columns in permutations([*longest, _UNIT, _UNIT], 2):
        transposed = rows.strides[0] != 1
        if rows.strides[1] != 1 or (columns is not _UNIT and columns.strides[1] < rows.extent):
            continue
        if transposed and (columns.strides[0] != 1 or rows.strides[0] < columns.extent):
            continue
        if not transposed and columns is not _UNIT and columns.strides[0] < rows.extent:
            continue
        spare = [axis for axis in near if axis is not rows and axis is not columns]
        if source.dtype == out.dtype and not transposed and _steps_alike(columns):
            # Between equal layouts, the library copies only the first matrix of a batch.
            spare = [axis for axis in spare if not _steps_alike(axis)]
        batch = max(spare, key=lambda axis: axis.extent, default=_UNIT)
        loops = tuple(a for a in axes if all(a is not used for used in (rows, columns, batch)))
        # Each matrix takes whole tiles, so a single row runs far below the bandwidth.
        cells = max(rows.extent, 24) * max(columns.extent, 16 if rows.extent < 512 else 1)
        moving = (
            batch.extent
            * cells
            * (source.unit + out.unit)
            / (costs.TRANSFORM_EFFICIENCY * device.bandwidth)
        )
        moving *= costs.LIBRARY_NARROW_MOVING if out.dtype.itemsize < 4 else 1
        seconds = volume(loops) * (costs.LAUNCH_SECONDS + moving)
        if best is None or seconds < best.seconds:
            best = Transform(
                *((source,), out, (*loops, batch, columns, rows), step.scales),
                step.work,
                transposed=transposed,
                engine=CUBLAS,
                seconds=seconds,
                copied_bytes=step.copied_bytes,
                reason=step.reason,
            )
    if best is None or volume(best.axes[:-3]) > 1 << 20:
        raise NotApplicable("it would need over a million calls for this copy")
    builder.steps.append(best)
