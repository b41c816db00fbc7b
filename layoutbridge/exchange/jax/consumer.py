"""JAX takes only aligned memory with no gaps, and narrows 64-bit types unless told not to."""

from __future__ import annotations

from typing import Any

import jax

from layoutbridge.core.layout import CPU, TensorSpec, compact_strides
from layoutbridge.errors import DeviceError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.consumer import Consumer, Importer, misalignment, with_tame_strides
from layoutbridge.exchange.jax.adapter import entry_stream, importer, require_representable
from layoutbridge.exchange.tensor import HOST_ALIGNMENT

# XLA imports any device address, but refuses to compute on one aligned less than this.
_DEVICE_ALIGNMENT = 16


class JaxConsumer(Consumer):
    title = "JAX"
    keeps_read_only = True

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(adapter)
        self.entry_stream = entry_stream

    def require(self, spec: TensorSpec) -> None:
        try:
            jax.local_devices(backend=CPU if spec.device == CPU else "cuda")
        except RuntimeError as error:
            raise DeviceError(f"JAX cannot hold a tensor on {spec.device}: {error}") from error
        require_representable(spec.dtype)

    def obstacle(self, spec: TensorSpec) -> str | None:
        if reason := super().obstacle(spec):
            return reason
        if not spec.layout.is_contiguous or min(spec.canonical().strides, default=0) < 0:
            return "JAX takes no gaps, repeats or negative strides"
        needed = HOST_ALIGNMENT if spec.device == CPU else _DEVICE_ALIGNMENT
        return misalignment(spec, needed, self.title)

    def importer(self, spec: TensorSpec) -> Importer:
        compact = spec._replace(strides=compact_strides(spec.shape))
        # JAX reads an axis order even from strides that mean nothing, and compiles anew for it.
        in_order = compact.canonical() == spec.canonical()
        hand_over = importer(compact if in_order else with_tame_strides(spec))
        wide = spec.dtype.component.itemsize == 8

        def take(address: int, owner: object, readonly: bool) -> Any:
            if wide:
                # 64-bit mode can change between two calls with the same layout.
                require_representable(spec.dtype)
            return hand_over(address, owner)

        return take

    def address_of(self, result: Any) -> int:
        return result.unsafe_buffer_pointer()


CONSUMER = JaxConsumer
