"""What a product becomes in a compiled JAX program: XLA's own, our kernels, or a callback."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import mlir

from layoutbridge.calls.scopes import current_traces
from layoutbridge.core.layout import CPU
from layoutbridge.engines.limits import plan_within
from layoutbridge.engines.models import model_of
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange import dlpack
from layoutbridge.exchange.adapter import Adapter, Probe
from layoutbridge.exchange.registry import register_adapter
from layoutbridge.integrations.arguments import compact_spec, outline_of
from layoutbridge.integrations.execution import (
    gainful_kernels,
    is_worth_our_plan,
    launch_arguments,
    problem_for,
    run,
)
from layoutbridge.integrations.expression import Expression
from layoutbridge.integrations.jax import handler, native
from layoutbridge.problem.problem import Problem

# For each platform that we compute on, the device that stands for its kind.
_DEVICES = {CPU: CPU, "cuda": "cuda:0"}
_callback = threading.local()


class _Borrowed:
    """One of XLA's buffers, which is ours only until the callback returns."""

    __slots__ = ("address", "spec")

    def __init__(self, buffer: Any) -> None:
        self.spec, self.address, _ = dlpack.read_capsule(buffer.__dlpack__())


class _BorrowedAdapter(Adapter):
    """XLA orders and frees its buffers on the callback's stream, so nothing waits or is held."""

    def probe(self, x: _Borrowed) -> Probe:
        return x.spec, x.address, None

    def why_unwritable(self, x: Any, held: Any) -> None:
        return None

    def current_stream(self, index: int) -> int:
        return int(_callback.context.stream)


register_adapter(_Borrowed, _BorrowedAdapter())


def borrowing(compute: Callable[[tuple[Any, ...], Any], Any]) -> Callable[..., None]:
    """Turn a function of tensors and ``out`` into a callback. It must never call JAX."""

    def callback(context: Any, out: Any, *buffers: Any) -> None:
        _callback.context = context
        try:
            compute(tuple(map(_Borrowed, buffers)), _Borrowed(out))
        finally:
            del _callback.context

    return callback


def lower(context: Any, *values: Any, expression: Expression) -> Any:
    module = context.module_context
    own = mlir.lower_fun(partial(native.composed, expression), multiple_results=False)
    # XLA can neither partition nor save a callback.
    if _is_sharded(module.axis_context):
        if expression.needs_plan:
            raise ExchangeError(
                "This program runs on several devices, and our own plan would have to gather the "
                "operands. Omit backend=, copy=False, memory_limit= and progress=, or call inside "
                "jax.shard_map."
            )
        return own(context, *values)
    if not expression.needs_plan and (
        module.lowering_parameters.for_export or module.platforms[0] not in _DEVICES
    ):
        return own(context, *values)
    folded, types, operands = _without_transposes(expression, context.avals_in, values)
    device = _DEVICES.get(module.platforms[0], module.platforms[0])
    specs = [compact_spec(outline_of(x), device) for x in types]
    problem = problem_for(folded, specs)
    delegates = expression.may_delegate and _xla_serves(folded, types, problem)
    (result,) = context.avals_out
    shape, call = jax.ShapeDtypeStruct(result.shape, result.dtype), None
    # Traces and reports of progress need Python.
    if device == CPU and not (current_traces() or expression.progress):
        problem = problem_for(folded, specs, len(folded.inputs) == 2 and operands[0] == operands[1])
        steps = gainful_kernels(problem) if delegates else plan_within(problem, model_of(device))
        call = steps and handler.call_of(steps, *launch_arguments(folded), shape)
    elif expression.needs_plan:
        # From the callback, a refusal of the planner would arrive as XLA's error.
        plan_within(problem, model_of(device))
    if delegates and not call:
        return own(context, *values)
    if device == CPU:
        _finish_before_exit()
    call = call or buffer_callback(borrowing(partial(run, folded, detached=True)), shape)
    return mlir.lower_fun(call, multiple_results=False)(context.replace(avals_in=types), *operands)


def _xla_serves(expression: Expression, types: Sequence[Any], problem: Problem) -> bool:
    if problem.settings.extreme_factor:
        return False
    read = native.reading_type(expression, types)
    return not is_worth_our_plan(problem, any(x.spec.dtype != read for x in problem.factors))


def _without_transposes(
    expression: Expression, avals: Sequence[Any], values: Sequence[Any]
) -> tuple[Expression, list[Any], list[Any]]:
    """XLA would copy a transposed operand for us, so its transpose moves into the subscripts."""
    inputs, types, operands = list(expression.inputs), list(avals), list(values)
    for slot, labels in enumerate(inputs):
        while getattr(maker := operands[slot].owner, "name", None) == "stablehlo.transpose":
            permutation = list(maker.attributes["permutation"])
            back = [permutation.index(axis) for axis in range(len(labels))]
            inputs[slot] = labels = "".join(labels[axis] for axis in back)
            types[slot] = types[slot].update(tuple(types[slot].shape[axis] for axis in back))
            operands[slot] = maker.operands[0]
    return expression._replace(inputs=tuple(inputs)), types, operands


@cache
def _finish_before_exit() -> None:
    """A callback that XLA's threads start while Python shuts down would abort the process."""

    @atexit.register
    def finish() -> None:
        # A device runs its programs in order, except those so small that they run at once.
        for device in jax.local_devices(backend=CPU):
            jax.numpy.sin(jax.device_put(np.zeros(1 << 16, "float32"), device)).block_until_ready()


def _is_sharded(axes: Any) -> bool:
    if hasattr(axes, "mesh"):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return getattr(axes, "num_devices", 1) > 1
