"""What cuTENSOR can do in place, what must be repacked for it, and what that costs."""

from __future__ import annotations

from dataclasses import replace

from layoutbridge.core.dtypes import BFLOAT16
from layoutbridge.core.integers import round_up
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.engines.gpu import costs
from layoutbridge.engines.gpu.cutensor import CUTENSOR
from layoutbridge.engines.gpu.device import INT32_MAX, CudaDevice
from layoutbridge.engines.gpu.relay import through_workspace
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import reduction
from layoutbridge.planning.loops import (
    ONE,
    Axes,
    Axis,
    Buffer,
    fastest_stride,
    forwards,
    ordered_for,
    volume,
)
from layoutbridge.planning.modes import Contraction, Term
from layoutbridge.planning.product import OUT, A, B, Product
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.staging import input_obstacle, output_obstacle, staged_out, staging_type
from layoutbridge.planning.step import Combine, ProductStep

_TOO_FAR = "cuTENSOR can crash on elements that lie 2**31 bytes apart"
_WIDENINGS = {("float16", "float32"), ("float32", "float64"), ("complex64", "complex128")}
_CASTS = _WIDENINGS | {(wide, narrow) for narrow, wide in _WIDENINGS}


def _stride_obstacle(steps: list[tuple[int, int]], buffer: Buffer) -> str | None:
    """``steps`` holds the stride and extent of each mode that the tensor must have."""
    filled = 1
    for stride, extent in sorted(steps):
        if stride <= 0:
            return "cuTENSOR takes only positive strides"
        if stride < filled:
            return "cuTENSOR takes no strides that interleave"
        filled = stride * extent
    if sum(stride * (extent - 1) for stride, extent in steps) * buffer.unit > INT32_MAX:
        return _TOO_FAR
    return None


def _obstacle(builder: PlanBuilder, term: Term, modes: list[int]) -> str | None:
    steps = [(term.strides.get(mode, 0), builder.extents[mode]) for mode in modes]
    if builder.volume(modes) * term.buffer.unit > INT32_MAX:
        raise NotApplicable(f"{_TOO_FAR}, as those of {term.buffer.name} do")
    return _stride_obstacle(steps, term.buffer)


def add_contraction(builder: PlanBuilder, contraction: Contraction, device: CudaDevice) -> None:
    if contraction.work.is_exact:
        raise NotApplicable(f"it has no {contraction.work} product")
    # All four tensors share one type.
    dtype, groups = contraction.work, contraction.groups
    if contraction.c is not None or dtype == BFLOAT16:
        # It rounds to a half type before adding c. In bfloat16 it also rounds the parts of a long
        # sum, and refuses layouts that it takes in other types.
        dtype = dtype.accumulator
    terms = []
    for term, other, own in (
        (contraction.a, contraction.b, groups.m),
        (contraction.b, contraction.a, groups.n),
    ):
        # A zero stride becomes a mode left out, which works only if the other operand has it.
        shared = [
            mode
            for mode in groups.batch
            if term.strides.get(mode) or (term is contraction.a and not other.strides.get(mode))
        ]
        modes = [*shared, *own, *groups.k]
        reason = input_obstacle(term, dtype) or _obstacle(builder, term, modes)
        terms.append(builder.pack(term, dtype, reason, term.ordered(modes)) if reason else term)
    work, modes = contraction._replace(a=terms[0], b=terms[1], work=dtype), contraction.out.modes
    reason = output_obstacle(work, [dtype]) or _obstacle(builder, work.out, modes)
    with staged_out(builder, work, reason, staging_type(work, [dtype])) as staged:
        product = builder.product(staged)
        step = ProductStep(product, engine=CUTENSOR, seconds=_seconds(product, device))
        builder.steps.append(step)


def _seconds(product: Product, device: CudaDevice) -> float:
    count, m, n, k = product.sizes
    tiled = round_up(m, 32) * round_up(n, 32) * round_up(k, 8) / (m * n * k)
    slowdown = costs.CUTENSOR_COMPUTING[product.a.dtype.component.itemsize]
    if product.along_k(A) and product.along_k(B):
        # It cannot read both operands well if they run along different axes of k.
        slowdown *= (
            1
            if ordered_for(product.k, 0)[-1:] == ordered_for(product.k, 1)[-1:]
            else costs.CUTENSOR_CROSSED_SUMS
        )
    if len(product.axes) > costs.CUTENSOR_MOST_AXES:
        slowdown *= costs.CUTENSOR_MANY_AXES
    computing = (
        slowdown * tiled * product.flops / device.flop_rate(product.a.dtype, product.precision)
    )
    of_type = costs.CUTENSOR_COMPLEX if product.work.kind == "c" else 1
    alternating = fastest_stride(product.batch, OUT) == 1 and min(m, n) > 1
    moving = costs.CUTENSOR_ALTERNATING_MOVING if alternating else costs.CUTENSOR_MOVING
    return costs.CUTENSOR_CALL_SECONDS + of_type * max(
        computing,
        moving * product.nbytes / device.bandwidth,
        count * costs.CUTENSOR_MATRIX_SECONDS,
    )


def _require_readable(buffers: tuple[Buffer, ...], axes: Axes, required: int) -> None:
    """The buffer at position ``required`` must have every axis; the others may broadcast."""
    for i, buffer in enumerate(buffers):
        steps = [(a.strides[i], a.extent) for a in axes if a.strides[i] or i == required]
        obstacle = buffer.irregularity or _stride_obstacle(steps, buffer)
        if obstacle or buffer.dtype.is_exact or buffer.dtype.itemsize == 1:
            raise NotApplicable(f"it cannot use {buffer.name}: {obstacle or buffer.dtype}")
    if buffers[-1].conjugated:
        raise NotApplicable("it cannot write a conjugated view")


def add_reduction(builder: PlanBuilder, work: Contraction, device: CudaDevice) -> None:
    step = reduction(builder, work)
    source, out = step.buffers
    _require_readable((source, out), (*step.kept, *step.summed), 0)
    if source.dtype != out.dtype or source.dtype != step.work or source.conjugated:
        raise NotApplicable("it sums only within one wide type, and conjugates nothing")
    if min(source.alignment, out.alignment) < PLAN_ALIGNMENT:
        raise NotApplicable("its sums ignore the alignment that they are told of, and crash")
    moving = volume(step.kept) * volume(step.summed) * source.unit / device.bandwidth
    builder.steps.append(
        replace(
            step,
            engine=CUTENSOR,
            seconds=costs.CUTENSOR_CALL_SECONDS + costs.CUTENSOR_SUM_MOVING * moving,
        )
    )


def add_elementwise(builder: PlanBuilder, step: Combine, device: CudaDevice) -> None:
    """A permutation, or a binary or trinary operation, whose last input is laid out as ``out``."""
    buffers, axes = forwards(step.buffers, step.axes)
    *inputs, out = buffers
    _require_readable(buffers, axes, len(inputs))
    if len(inputs) == 1 and step.may_be_in_place():
        raise NotApplicable("it permutes only out of place")
    casts = {(x.dtype, out.dtype) for x in inputs} - {(out.dtype, out.dtype)}
    if casts - (_CASTS if len(inputs) == 1 else set()):
        raise NotApplicable(f"it cannot cast {inputs[0].dtype} to {out.dtype}")
    if len(inputs) > 3:
        raise NotApplicable("it combines at most three tensors")
    if step.activation:
        raise NotApplicable(f"it is not used for {step.activation}")
    order = sorted(
        range(len(inputs)),
        key=lambda i: (all(a.strides[i] == a.strides[-1] for a in axes), step.may_be_in_place(i)),
    )
    if (rival := next((i for i in order[:-1] if step.may_be_in_place(i)), None)) is not None:
        _read_first(builder, step, rival, device)
        return
    if len(inputs) > 1 and any(axis.strides[order[-1]] != axis.strides[-1] for axis in axes):
        _start_in_output(builder, step, device)
        return
    nbytes = volume(axes) * sum(buffer.dtype.itemsize for buffer in buffers)
    narrow = costs.LIBRARY_NARROW_MOVING if out.dtype.itemsize < 4 else 1
    builder.steps.append(
        replace(
            step,
            inputs=tuple(inputs[i] for i in order),
            out=out,
            axes=tuple(a._replace(strides=tuple(a.strides[i] for i in (*order, -1))) for a in axes),
            scales=tuple(step.scales[i] for i in order),
            engine=CUTENSOR,
            seconds=costs.CUTENSOR_CALL_SECONDS
            + costs.CUTENSOR_ELEMENTWISE_MOVING * narrow * nbytes / device.bandwidth,
        )
    )


def _read_first(builder: PlanBuilder, step: Combine, position: int, device: CudaDevice) -> None:
    """Move an input to workspace, because only the last one may share memory with ``out``."""
    spare = builder.reserve("workspace", step.inputs[position].dtype, volume(step.axes))
    for half in through_workspace(step, spare, position):
        add_elementwise(builder, half, device)


def _start_in_output(builder: PlanBuilder, step: Combine, device: CudaDevice) -> None:
    """Permute the last input into ``out``. No input is ``out``, as none has its strides."""
    moves = tuple(Axis(extent, strides[-2:]) for extent, strides in step.axes)
    add_elementwise(builder, Combine(step.inputs[-1:], step.out, moves, (ONE,), step.work), device)
    axes = tuple(
        Axis(extent, (*strides[:-2], strides[-1], strides[-1])) for extent, strides in step.axes
    )
    add_elementwise(builder, replace(step, inputs=(*step.inputs[:-1], step.out), axes=axes), device)
