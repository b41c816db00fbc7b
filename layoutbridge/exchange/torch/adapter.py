"""PyTorch: lazy conjugation and negation, derivatives, version counters and its allocator."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from layoutbridge.core.dtypes import DType, named
from layoutbridge.core.layout import CPU, Layout, TensorSpec, cuda_index
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.adapter import Adapter, Allocator, Probe, transposes
from layoutbridge.exchange.torch import private
from layoutbridge.exchange.torch.private import dual_level, jit_tracing, modes_active
from layoutbridge.exchange.torch.state import defines_operations, has_derivative, is_recording
from layoutbridge.exchange.torch.streams import TorchStreams

_Tensor = torch.Tensor
_INSPECTED = "_layoutbridge_inspected"


@cache
def dtype_of(dtype: Any) -> DType:
    return named(str(dtype).removeprefix("torch."))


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
            type(x) is not _Tensor
            or x.requires_grad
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

    def for_inspection(self, x: Any) -> Any:
        alias = x.detach()
        setattr(alias, _INSPECTED, True)
        return alias

    def describe(self, key: Any) -> TensorSpec:
        shape, strides, dtype, place, conjugated, negated = key
        if any(type(extent) is not int for extent in shape):
            raise ExchangeError("torch is tracing this tensor, and would not see the call.")
        device = CPU if place is True else device_name(place)
        return TensorSpec(tuple(shape), strides, dtype_of(dtype), device, conjugated, negated)

    def why_unwritable(self, x: Any, held: Any) -> str | None:
        return None

    def mark_written(self, x: Any, stream: int | None) -> None:
        # Backward compares this counter to notice that a saved tensor has changed.
        private.increment_versions((x,))

    def watch(self, x: Any, written: bool) -> Callable[[], bool]:
        in_full, same_metadata = super().watch(x, written), private.metadata_test(x)
        address_now, size_now = x.data_ptr, x.untyped_storage().nbytes
        address, size, requires_grad = address_now(), size_now(), x.requires_grad

        def is_unchanged() -> bool:
            # A smaller block may come to lie at the old address.
            if size_now() < size:
                return False
            return (
                same_metadata(x)
                and address_now() == address
                and not (requires_grad and has_derivative(x))
                and not (modes_active() or has_torch_function_unary(x) or jit_tracing())
                and dual_level() < 0
            ) or in_full()

        return is_unchanged

    def is_transposed(self, x: Any, layout: Layout) -> bool:
        base = private.base_of(x)
        return base is not None and transposes(layout, Layout(tuple(base.shape), base.stride()))

    def allocator(self, spec: TensorSpec) -> Allocator:
        shape, strides = spec.layout
        dtype, index = getattr(torch, spec.dtype), cuda_index(spec.device)
        if index is not None:
            torch.cuda.init()
        anywhere = index is None or torch.cuda.device_count() == 1
        empty = private.empty_on_host if index is None else private.empty_on_cuda

        def allocate(stream: int) -> tuple[Any, int]:
            if anywhere or private.current_device() == index:
                result = empty(shape, strides, dtype)
            else:
                result = torch.empty_strided(shape, strides, dtype=dtype, device=index)
            return result, result.data_ptr()

        return allocate

    def publish(self, result: Any, stream: int | None) -> Any:
        return result


ADAPTER = TorchAdapter()
