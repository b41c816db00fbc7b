"""How a compiled JAX program calls a product: on XLA's own buffers, and on its stream."""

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

from layoutbridge.core.layout import CPU
from layoutbridge.engines.models import model_of
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange import dlpack
from layoutbridge.exchange.adapter import Adapter, Probe
from layoutbridge.exchange.registry import register_adapter
from layoutbridge.integrations.product import Product, outline_of, problem_of, request_of, run
from layoutbridge.planning.schedule import schedule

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


def lower(context: Any, *values: Any, product: Product) -> Any:
    _require_one_shard(context.module_context.axis_context)
    inputs, types, operands = list(product.inputs), list(context.avals_in), list(values)
    # XLA would copy a transposed operand for us, so its transpose moves into the subscripts.
    for slot, labels in enumerate(inputs):
        while getattr(maker := operands[slot].owner, "name", None) == "stablehlo.transpose":
            permutation = list(maker.attributes["permutation"])
            back = [permutation.index(axis) for axis in range(len(labels))]
            inputs[slot] = labels = "".join(labels[axis] for axis in back)
            types[slot] = types[slot].update(tuple(types[slot].shape[axis] for axis in back))
            operands[slot] = maker.operands[0]
    product = product._replace(inputs=tuple(inputs))
    platform = context.module_context.platforms[0]
    _require_plannable(product, types, platform)
    if platform == CPU:
        _finish_before_exit()
    (result,) = context.avals_out
    shape = jax.ShapeDtypeStruct(result.shape, result.dtype)
    callback = buffer_callback(borrowing(partial(run, product, detached=True)), shape)
    rule = mlir.lower_fun(callback, multiple_results=False)
    return rule(context.replace(avals_in=types), *operands)


@cache
def _finish_before_exit() -> None:
    """A callback that XLA's threads start while Python shuts down would abort the process."""

    @atexit.register
    def finish() -> None:
        # A device runs its programs in order, except those so small that they run at once.
        for device in jax.local_devices(backend=CPU):
            jax.numpy.sin(jax.device_put(np.zeros(1 << 16, "float32"), device)).block_until_ready()


def _require_one_shard(axes: Any) -> None:
    """XLA cannot partition a callback, and would gather every operand on to every device."""
    if hasattr(axes, "mesh"):
        sharded = any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        sharded = getattr(axes, "num_devices", 1) > 1
    if sharded:
        raise ExchangeError(
            "This program runs on several devices, and the operands would have to be gathered. "
            "Call layoutbridge inside jax.shard_map, over every axis of the mesh."
        )


def _require_plannable(product: Product, types: Sequence[Any], platform: str) -> None:
    """Raise a refusal of the planner now: from the callback it would arrive as XLA's error."""
    form, request = request_of(product, types, has_out=True)
    types = [*types[: len(product.inputs)], *request.extras]
    settings = request.choices.settings
    if not settings.copy or settings.backend is not None:
        device = CPU if platform == CPU else "cuda:0"
        schedule(
            problem_of(form, [*map(outline_of, types)], request.choices, device), model_of(device)
        )
