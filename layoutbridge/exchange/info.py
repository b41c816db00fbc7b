"""The report that ``inspect`` gives."""

from __future__ import annotations

from dataclasses import dataclass

from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import (
    Order,
    alignment_of,
    classify,
)
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.adapter import EXPORTS_A_COPY
from layoutbridge.exchange.registry import adapter_of, look_at


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's layout. Strides count elements; ``order`` is that of the last two axes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    device: str
    address: int
    order: Order
    leading_dimension: int | None
    transposed: bool | None
    contiguous: bool
    alignment: int
    readonly: bool
    conjugated: bool
    negated: bool
    framework: str

    def __str__(self) -> str:
        order = str(self.order)
        if self.leading_dimension is not None:
            order += f", ld {self.leading_dimension}"
        traits = {
            "transposed view": self.transposed,
            "contiguous" if self.contiguous else "not contiguous": True,
            "conjugated": self.conjugated,
            "negated": self.negated,
            "read-only": self.readonly,
        }
        return (
            f"{self.framework} {self.dtype} {self.shape} on {self.device}\n"
            f"  strides {self.strides}: {order}; {', '.join(t for t in traits if traits[t])}\n"
            f"  address {self.address:#x}, aligned to {self.alignment} bytes"
        )


def inspect(x: object) -> TensorInfo:
    """Report the layout of any tensor, without reading or copying its elements."""
    adapter = adapter_of(x)
    spec, address, held = look_at("x", x, "inspect")
    if spec.byte_strides or spec.dtype.kind == "?":
        raise ExchangeError(
            f"x ({spec.dtype}, byte strides {spec.byte_layout.strides}) has no DLPack layout: "
            "it needs a numeric type and strides of whole elements. Inspect a copy of it."
        )
    unwritable = adapter.why_unwritable(x, held)
    if unwritable is EXPORTS_A_COPY and not adapter.is_framework:
        raise ExchangeError(f"x is a {type(x).__name__} that has no strided memory to inspect.")
    order, leading_dimension = classify(spec)
    return TensorInfo(
        shape=spec.shape,
        strides=spec.strides,
        dtype=spec.dtype,
        device=spec.device,
        address=address,
        order=order,
        leading_dimension=leading_dimension,
        transposed=adapter.is_transposed(x, spec.layout),
        contiguous=spec.layout.is_contiguous,
        alignment=alignment_of(address, limit=256),
        readonly=unwritable is not None,
        conjugated=spec.conjugated,
        negated=spec.negated,
        framework=adapter.name,
    )
