"""PyTorch: lazy conjugation and negation, derivatives, version counters and its allocator."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad

from layoutbridge.core.dtypes import DType, named
from layoutbridge.core.layout import CPU, Layout, TensorSpec, cuda_index
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.adapter import Adapter, Allocator, Probe, transposes
from layoutbridge.exchange.torch.streams import TorchStreams

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_Tensor = torch.Tensor
# Dispatch modes are how torch's compilers, exporters and profilers watch each operation.
modes_active = torch._C._len_torch_dispatch_stack
# Its allocators, which torch.compile's code calls too, skip the dispatcher and take half the time.
_guards = torch._C._dynamo.guards
_LOST_GRADIENT = (
    "it requires grad, and the gradient would be lost. "
    "Pass x.detach(), or call under torch.no_grad()."
)


@cache
def dtype_of(dtype: Any) -> DType:
    return named(str(dtype).removeprefix("torch."))


class TorchAdapter(TorchStreams, Adapter):
    name = rules = "torch"

    def probe(self, x: Any) -> Probe:
        if type(x) is not _Tensor and type(x).__torch_dispatch__ is not _PLAIN_DISPATCH:
            raise ExchangeError(
                f"a {type(x).__name__} defines its own operations, so its memory does not give "
                "its values. Pass the plain tensor that it stands for."
            )
        if x.requires_grad and torch.is_grad_enabled():
            raise ExchangeError(_LOST_GRADIENT)
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise ExchangeError(
                "it is a forward-mode dual, and its tangent would be lost. Pass its primal."
            )
        try:
            storage = x.untyped_storage()
            if not storage.data_ptr() and x.numel():
                raise RuntimeError("it is a meta or zero tensor, or its storage was freed")
            key = x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg()
            return key, x.data_ptr(), storage
        except RuntimeError as error:
            raise ExchangeError(
                f"this torch tensor has no strided memory to read ({error}). Pass a dense tensor."
            ) from error

    def for_inspection(self, x: Any) -> Any:
        return x.detach()

    def describe(self, key: Any) -> TensorSpec:
        shape, strides, dtype, device, conjugated, negated = key
        if any(type(extent) is not int for extent in shape):
            raise ExchangeError("torch is tracing this tensor, and would not see the call.")
        # ROCm builds call their devices "cuda" too.
        place = "rocm" if device.type == "cuda" and torch.version.hip else str(device)
        place = CPU if device.type == CPU else place
        return TensorSpec(tuple(shape), strides, dtype_of(dtype), place, conjugated, negated)

    def why_unwritable(self, x: Any, held: Any) -> str | None:
        return None

    def mark_written(self, x: Any, stream: int | None) -> None:
        # Backward compares this counter to notice that a saved tensor has changed.
        torch._C._increment_version((x,))

    def is_transposed(self, x: Any, layout: Layout) -> bool:
        base = x._base
        return base is not None and transposes(layout, Layout(tuple(base.shape), base.stride()))

    def allocator(self, spec: TensorSpec) -> Allocator:
        shape, strides = spec.layout
        dtype, index = getattr(torch, spec.dtype), cuda_index(spec.device)
        if index is not None:
            torch.cuda.init()
        anywhere = index is None or torch.cuda.device_count() == 1
        empty = _guards._empty_strided_cpu if index is None else _guards._empty_strided_cuda

        def allocate(stream: int) -> tuple[Any, int]:
            if anywhere or torch._C._cuda_getDevice() == index:
                result = empty(shape, strides, dtype)
            else:
                result = torch.empty_strided(shape, strides, dtype=dtype, device=index)
            return result, result.data_ptr()

        return allocate

    def publish(self, result: Any, stream: int | None) -> Any:
        return result


ADAPTER = TorchAdapter()
