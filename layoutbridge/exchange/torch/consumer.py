"""torch aborts the process on a negative stride, and cannot mark memory read-only."""

from __future__ import annotations

import torch

from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.errors import DeviceError, DTypeError
from layoutbridge.exchange import dlpack
from layoutbridge.exchange.consumer import Consumer, Importer, misalignment, with_tame_strides


class TorchConsumer(Consumer):
    title = "torch"
    address_of = staticmethod(torch.Tensor.data_ptr)

    def require(self, spec: TensorSpec) -> None:
        if spec.device != CPU and not torch.version.cuda:
            raise DeviceError(
                f"This build of torch cannot hold a tensor on {spec.device}. "
                "Pass device='cpu', or install a CUDA build."
            )
        if not hasattr(torch, spec.dtype):
            raise DTypeError(f"torch has no {spec.dtype} type. Cast x to a type that it has.")

    def obstacle(self, spec: TensorSpec) -> str | None:
        if min(spec.canonical().strides, default=0) < 0:
            return "torch has no negative strides"
        # Its kernels load whole elements, complex ones too, with aligned instructions.
        return super().obstacle(spec) or misalignment(spec, spec.dtype.itemsize, self.title)

    def importer(self, spec: TensorSpec) -> Importer:
        return dlpack.exporter(with_tame_strides(spec), torch.from_dlpack)


CONSUMER = TorchConsumer
