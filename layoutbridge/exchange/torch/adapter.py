"""PyTorch: lazy conjugation and negation, derivatives, version counters and its allocator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from layoutbridge.core.dtypes import DType, named
from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU, Layout, TensorSpec
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.adapter import Adapter, Allocator, Probe, transposes
from layoutbridge.exchange.torch import private
from layoutbridge.exchange.torch.private import dual_level, jit_tracing, modes_active
from layoutbridge.exchange.torch.state import (
    PLAIN_TYPES,
    defines_operations,
    has_derivative,
    is_recording,
)
from layoutbridge.exchange.torch.streams import TorchStreams, empty_on

_grad_enabled = torch.is_grad_enabled
# The last fields of a spec, which are the same for every torch tensor.
_REGULAR = TensorSpec((), (), named("bool"), CPU)[6:]
_INSPECTED = "_layoutbridge_inspected"
# So few tensors are read sooner one by one than through a table.
_FEW_TENSORS = 16


@cache
def dtype_of(dtype: Any) -> DType:
    return named(str(dtype).removeprefix("torch."))


@cache
def device_name(device: Any) -> str:
    # ROCm builds call their devices "cuda" too.
    if device.type == "cuda" and torch.version.hip:
        return "rocm"
    return CPU if device.type == CPU else str(device)


def _require_only_memory(x: Any) -> None:
    if defines_operations(x):
        raise ExchangeError(
            f"a {type(x).__name__} defines its own operations, so its memory does not give "
            "its values. Pass the plain tensor that it stands for."
        )
    if has_derivative(x):
        raise ExchangeError(
            "it requires grad or is a forward-mode dual, and its derivative would be lost. "
            "Pass x.detach(), or for a gradient call under torch.no_grad()."
        )
    if is_recording() and not hasattr(x, _INSPECTED):
        raise ExchangeError(
            "torch is recording a graph, which would miss this call. "
            "Use matmul, einsum or tensordot there, with a torch result."
        )


class TorchAdapter(TorchStreams, Adapter):
    name = rules = "torch"

    def probe(self, x: Any) -> Probe:
        if (
            type(x) not in PLAIN_TYPES
            or (x.requires_grad and _grad_enabled())
            or modes_active()
            or has_torch_function_unary(x)
            or jit_tracing()
            or dual_level() >= 0
        ):
            _require_only_memory(x)
        try:
            storage = x.untyped_storage()
            if not storage.data_ptr() and x.numel():
                raise RuntimeError("it is a meta or zero tensor, or its storage was freed")
            dtype = x.dtype
            # A device is slow to make and to hash, and only a complex tensor can be conjugated.
            place, conjugated = x.is_cpu or x.device, dtype.is_complex and x.is_conj()
            key = x.shape, x.stride(), dtype, place, conjugated, x.is_neg()
            return key, x.data_ptr(), storage
        except RuntimeError as error:
            raise ExchangeError(
                f"this torch tensor has no strided memory to read ({error}). Pass a dense tensor."
            ) from error

    def table_of(self, tensors: Sequence[Any]) -> Any:
        if len(tensors) <= _FEW_TENSORS or not PLAIN_TYPES.issuperset(map(type, tensors)):
            return None
        return load(f"{__package__}.matrices").table_of(tensors)

    def for_inspection(self, x: Any) -> Any:
        alias = x.detach()
        setattr(alias, _INSPECTED, True)
        return alias

    def describe(self, key: Any) -> TensorSpec:
        shape, strides, dtype, place, conjugated, negated = key
        device = CPU if place is True else device_name(place)
        # This runs for each new shape, and the class's own constructor takes as long as the rest.
        fields = tuple(shape), strides, dtype_of(dtype), device, conjugated, negated, *_REGULAR
        return tuple.__new__(TensorSpec, fields)

    def why_unwritable(self, x: Any, held: Any) -> str | None:
        return None

    def mark_written(self, x: Any, stream: int | None) -> None:
        # Backward compares this counter to notice that a saved tensor has changed.
        private.increment_versions((x,))

    def watch(self, x: Any, written: bool) -> Callable[[], bool]:
        in_full, quickly = super().watch(x, written), self.watch_all([x])
        size_now = x.untyped_storage().nbytes
        size = size_now()
        return lambda: quickly() or (size_now() >= size and in_full())

    def watch_all(self, tensors: Sequence[Any]) -> Callable[[], bool]:
        distinct = tuple({id(x): x for x in tensors}.values())
        same_metadata, first = private.metadata_test(*distinct), distinct[0]
        # A smaller block may come to lie at the old address.
        places = [(x.data_ptr, x.untyped_storage().nbytes) for x in distinct]
        places_then = [(address, address(), size, size()) for address, size in places]
        requires_grad = any(x.requires_grad for x in distinct)
        is_plain = PLAIN_TYPES.issuperset(map(type, distinct))

        def are_unchanged() -> bool:
            if (
                not (is_plain and same_metadata(*distinct))
                or (requires_grad and _grad_enabled())
                or modes_active()
                or has_torch_function_unary(first)
                or jit_tracing()
                or dual_level() >= 0
            ):
                return False
            for address_now, address, size_now, size in places_then:
                if address_now() != address or size_now() < size:
                    return False
            return True

        return are_unchanged

    def is_transposed(self, x: Any, layout: Layout) -> bool:
        base = private.base_of(x)
        return base is not None and transposes(layout, Layout(tuple(base.shape), base.stride()))

    def allocator(self, spec: TensorSpec) -> Allocator:
        return partial(self.quick_allocator(spec.dtype, spec.device), spec.shape, spec.strides)

    def new_matrices(self, extents: Any, like: TensorSpec, stream: int) -> tuple[list[Any], Any]:
        shapes = zip(*extents.tolist(), strict=True)
        strides = zip(extents[1].clip(1).tolist(), repeat(1))
        made = [*map(empty_on(like.device), shapes, strides, repeat(getattr(torch, like.dtype)))]
        return made, [*map(torch.Tensor.data_ptr, made)]

    def publish_matrices(self, results: list[Any], stream: int | None) -> list[Any]:
        return results

    def publish(self, result: Any, stream: int | None) -> Any:
        return result


ADAPTER = TorchAdapter()
