"""What cuTENSOR can do in place, what must be repacked for it, and what that costs."""

from __future__ import annotations

from dataclasses import replace

from layoutbridge.core.dtypes import BFLOAT16
from layoutbridge.core.layout import PLAN_ALIGNMENT, compact_strides
from layoutbridge.engines.gpu.cublas.transform import forwards
from layoutbridge.engines.gpu.device import INT32_MAX, LAUNCH_SECONDS, CudaDevice
from layoutbridge.engines.gpu.triton.direct.plan import ordered_for
from layoutbridge.engines.gpu.triton.tiled.plan import along_k
from layoutbridge.errors import BackendError
from layoutbridge.planning.builder import (
    Contraction,
    PlanBuilder,
    input_obstacle,
    output_obstacle,
    staging_type,
)
from layoutbridge.planning.modes import Term, axes_of, group
from layoutbridge.planning.step import (
    ONE,
    Axes,
    Axis,
    Buffer,
    Combine,
    Product,
    ProductStep,
    Reduce,
    volume,
)

# A call takes three times the host time of one to cuBLAS, and its plan a hundred times.
_CALL_SECONDS = 8 * LAUNCH_SECONDS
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
        raise BackendError(f"{_TOO_FAR}, as those of {term.buffer.name} do. Omit backend=.")
    return _stride_obstacle(steps, term.buffer)


def add_contraction(builder: PlanBuilder, contraction: Contraction, device: CudaDevice) -> None:
    if contraction.work.is_exact:
        raise BackendError(f"cuTENSOR has no {contraction.work} product.")
    # All four tensors share one type.
    dtype, groups = contraction.work, group(contraction.a, contraction.b, contraction.out.strides)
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
    modes = contraction.out.ordered(contraction.out.strides)
    reason = output_obstacle(contraction, [dtype]) or _obstacle(builder, contraction.out, modes)
    out = (
        builder.temporary("out'", staging_type(contraction, [dtype]), modes)
        if reason
        else contraction.out
    )
    a, b = terms
    product = builder.product(
        contraction._replace(a=a, b=b, out=out, work=dtype), group(a, b, modes)
    )
    builder.steps.append(ProductStep(product, engine="cutensor", seconds=_seconds(product, device)))
    if reason:
        builder.unstage(out, contraction.out, reason)


def _seconds(product: Product, device: CudaDevice) -> float:
    count, m, n, k = product.sizes
    tiled = (m + -m % 32) * (n + -n % 32) * (k + -k % 8) / (m * n * k)
    slowdown = {2: 2.2, 4: 1.7}.get(product.a.dtype.component.itemsize, 1.35)
    if along_k(product, 0) and along_k(product, 1):
        # It cannot read both operands well if they run along different axes of k.
        slowdown *= 1 if ordered_for(product.k, 0)[-1:] == ordered_for(product.k, 1)[-1:] else 2.3
    computing = (
        slowdown * tiled * product.flops / device.flop_rate(product.a.dtype, product.precision)
    )
    return _CALL_SECONDS + max(computing, 4 * product.nbytes / device.bandwidth, count * 2e-9)


def _require_readable(buffers: tuple[Buffer, ...], axes: Axes, required: int) -> None:
    """The buffer at position ``required`` must have every axis; the others may broadcast."""
    for i, buffer in enumerate(buffers):
        steps = [(a.strides[i], a.extent) for a in axes if a.strides[i] or i == required]
        obstacle = buffer.irregularity or _stride_obstacle(steps, buffer)
        if obstacle or buffer.dtype.is_exact or buffer.dtype.itemsize == 1:
            raise BackendError(f"cuTENSOR cannot use {buffer.name}: {obstacle or buffer.dtype}.")
    if buffers[-1].conjugated:
        raise BackendError("cuTENSOR cannot write a conjugated view.")


def add_reduction(builder: PlanBuilder, contraction: Contraction, device: CudaDevice) -> None:
    source, out = contraction.a.buffer, contraction.out.buffer
    summed = [mode for mode in contraction.a.strides if mode not in contraction.out.strides]
    kept_axes, summed_axes = (
        axes_of(modes, contraction[:3:2], builder.extents)
        for modes in (contraction.out.strides, summed)
    )
    _require_readable((source, out), (*kept_axes, *summed_axes), 0)
    if (
        source.dtype != out.dtype
        or source.dtype != contraction.work.accumulator
        or source.conjugated
    ):
        raise BackendError("cuTENSOR sums only within one wide type, and conjugates nothing.")
    if min(source.alignment, out.alignment) < PLAN_ALIGNMENT:
        raise BackendError("cuTENSOR's sums ignore the alignment that they are told of, and crash.")
    moving = volume(kept_axes) * volume(summed_axes) * source.unit / device.bandwidth
    scale = contraction.alpha.negated(contraction.a.negated ^ contraction.out.negated)
    builder.steps.append(
        Reduce(
            *(source, out, kept_axes, summed_axes, scale),
            contraction.work.accumulator,
            engine="cutensor",
            seconds=_CALL_SECONDS + 2 * moving,
        )
    )


def add_elementwise(builder: PlanBuilder, step: Combine, device: CudaDevice) -> None:
    """A permutation, or a binary or trinary operation, whose last input is laid out as ``out``."""
    buffers, axes = forwards(step.buffers, step.axes)
    *inputs, out = buffers
    _require_readable(buffers, axes, len(inputs))
    if len(inputs) == 1 and step.may_be_in_place():
        raise BackendError("cuTENSOR permutes only out of place.")
    casts = {(x.dtype, out.dtype) for x in inputs} - {(out.dtype, out.dtype)}
    if casts - (_CASTS if len(inputs) == 1 else set()):
        raise BackendError(f"cuTENSOR cannot cast {inputs[0].dtype} to {out.dtype}.")
    if step.activation:
        raise BackendError(f"cuTENSOR is not used for {step.activation}.")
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
    builder.steps.append(
        replace(
            step,
            inputs=tuple(inputs[i] for i in order),
            out=out,
            axes=tuple(a._replace(strides=tuple(a.strides[i] for i in (*order, -1))) for a in axes),
            scales=tuple(step.scales[i] for i in order),
            engine="cutensor",
            seconds=_CALL_SECONDS + 1.4 * nbytes / device.bandwidth,
        )
    )


def _read_first(builder: PlanBuilder, step: Combine, position: int, device: CudaDevice) -> None:
    """Move an input to workspace, because only the last one may share memory with ``out``."""
    source = step.inputs[position]
    spare = builder.reserve("workspace", source.dtype, volume(step.axes))
    pairs = list(zip(step.axes, compact_strides([a.extent for a in step.axes]), strict=True))
    there = tuple(Axis(extent, (strides[position], stride)) for (extent, strides), stride in pairs)
    moved = source._replace(may_be_out=False)
    add_elementwise(builder, Combine((moved,), spare, there, (ONE,), step.work), device)
    axes = tuple(
        Axis(extent, (*strides[:position], stride, *strides[position + 1 :]))
        for (extent, strides), stride in pairs
    )
    inputs = (*step.inputs[:position], spare, *step.inputs[position + 1 :])
    add_elementwise(builder, replace(step, inputs=inputs, axes=axes), device)


def _start_in_output(builder: PlanBuilder, step: Combine, device: CudaDevice) -> None:
    """Permute the last input into ``out``. No input is ``out``, as none has its strides."""
    moves = tuple(Axis(extent, strides[-2:]) for extent, strides in step.axes)
    add_elementwise(builder, Combine(step.inputs[-1:], step.out, moves, (ONE,), step.work), device)
    axes = tuple(
        Axis(extent, (*strides[:-2], strides[-1], strides[-1])) for extent, strides in step.axes
    )
    add_elementwise(builder, replace(step, inputs=(*step.inputs[:-1], step.out), axes=axes), device)
