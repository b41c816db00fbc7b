"""Elementwise passes and sums by NumPy, or by torch where that has threads to offer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from layoutbridge.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blas import NUMPY, TORCH
from layoutbridge.engines.cpu.blas.steps import has_blas, torch_copies
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.contraction import reduction
from layoutbridge.planning.loops import ONE, Axes, Axis, Buffer, volume
from layoutbridge.planning.modes import Contraction, axes_of
from layoutbridge.planning.step import Combine, Reduce


def is_plain(step: Combine) -> bool:
    """Whether one call of a library does it, with no temporary."""
    conjugated = any(buffer.conjugated for buffer in step.buffers)
    scaled = any(scale != ONE for scale in step.scales)
    return len(step.inputs) <= 2 and not (scaled or conjugated or step.activation)


def _seconds(axes: Axes, buffers: Sequence[Buffer], machine: Machine, on_torch: bool) -> float:
    """One pass, whose inner loop is the last axis."""
    count, inner = volume(axes), axes[-1] if axes else Axis(1, (1,))
    nbytes: float = count * sum([buffer.dtype.itemsize for buffer in buffers])
    looping = count * costs.UFUNC_LOOP_SECONDS / inner.extent
    if any(abs(stride) > 1 for stride in inner.strides):
        nbytes *= costs.UFUNC_STRIDED_SLOWDOWN
        looping += count * costs.UFUNC_STRIDED_SECONDS
    if on_torch:
        threads = min(machine.cores, max(count // costs.TORCH_GRAIN, 1))
        return costs.TORCH_CALL_SECONDS + machine.streaming(nbytes, threads) + looping / threads
    types = {buffer.dtype for buffer in buffers}
    casting = count * costs.FLOAT16_CAST_SECONDS * (FLOAT16 in types and len(types) > 1)
    if len(buffers) > 2 and any(x.kind == "f" and x.itemsize == 2 for x in types):
        casting += count * costs.UFUNC_HALF_SECONDS
    return costs.STEP_SECONDS + machine.streaming(nbytes) + looping + casting


def _suits_torch(builder: PlanBuilder, axes: Axes, buffers: Sequence[Buffer]) -> bool:
    halves = any(x.dtype.kind == "f" and x.dtype.itemsize == 2 for x in buffers)
    return (
        builder.settings.rules == "torch"
        and volume(axes) >= (costs.TORCH_HALF_ELEMENTS if halves else costs.TORCH_GRAIN)
        and all(stride >= 0 for axis in axes for stride in axis.strides)
        and not any(buffer.irregularity or buffer.conjugated for buffer in buffers)
    )


def library_pass(builder: PlanBuilder, step: Combine, machine: Machine) -> Combine:
    buffers, plain, out = step.buffers, is_plain(step), step.out.dtype
    on_torch = plain and _suits_torch(builder, step.axes, buffers)
    if len(step.inputs) == 1:
        on_torch = on_torch and torch_copies(step.inputs[0].dtype, out)
    else:
        alike = all(x.dtype == out for x in buffers) and step.work == out.accumulator
        on_torch = on_torch and alike and out.kind in "fc"
    seconds = _seconds(step.axes, buffers, machine, on_torch)
    if not plain:
        seconds *= costs.UFUNC_PASS_SLOWDOWN * len(buffers)
        seconds += volume(step.axes) * costs.UFUNC_LOGISTIC_SECONDS * bool(step.activation)
    return replace(step, engine=TORCH if on_torch else NUMPY, seconds=seconds)


def add_combine(builder: PlanBuilder, step: Combine, machine: Machine) -> None:
    builder.steps.append(library_pass(builder, step, machine))


def _torch_sums(builder: PlanBuilder, step: Reduce) -> bool:
    dtype = step.source.dtype
    if dtype in (FLOAT16, BFLOAT16):
        # It rounds the partial sums of several axes, or of several threads.
        is_accurate = len(step.summed) == 1 and bool(step.kept) and step.work == FLOAT32
        suits = is_accurate and not builder.weighs_kernels
    else:
        suits = dtype == step.work and has_blas(dtype)
    plain = suits and dtype == step.out.dtype and step.scale == ONE and bool(step.summed)
    return plain and _suits_torch(builder, (*step.kept, *step.summed), step.buffers)


def suits_ones(builder: PlanBuilder, step: Reduce) -> bool:
    """Whether a product with ones may beat the library's sum. Elsewhere it can be far slower."""
    dtype = step.source.dtype
    if dtype.is_exact or (_torch_sums(builder, step) and not builder.weighs_kernels):
        return False
    # NumPy widens half types one by one.
    return len(step.summed) == 1 or not has_blas(dtype)


def add_reduce(builder: PlanBuilder, work: Contraction, machine: Machine) -> None:
    step, a = reduction(builder, work), work.a
    on_torch = _torch_sums(builder, step)
    # No loop joins a summed axis to a kept one, but torch takes a short kept axis at no cost.
    loops = axes_of(a.strides, [a, work.out], builder.extents, leader=0)
    ends_summed = bool(loops) and not loops[-1].strides[1]
    axes = loops if on_torch and ends_summed else axes_of(a.strides, [a], builder.extents)
    seconds = _seconds(axes, [a.buffer, a.buffer._replace(dtype=step.work)], machine, on_torch)
    if not on_torch:
        count, inner = volume(loops), loops[-1].extent if loops else 1
        widens = step.source.dtype != step.work
        seconds += count * (widens * costs.SUM_WIDENING_SECONDS + costs.SUM_LOOP_SECONDS / inner)
    engine = TORCH if on_torch else NUMPY
    builder.steps.append(replace(step, engine=engine, seconds=2 * costs.STEP_SECONDS + seconds))
