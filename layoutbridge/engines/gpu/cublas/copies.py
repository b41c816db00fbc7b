"""Strided copies and casts by the matrix transform."""

from __future__ import annotations

from typing import Any

from nvmath.bindings import cublasLt as lt
from nvmath.bindings.cublas import Operation

from layoutbridge.core.dtypes import FLOAT32
from layoutbridge.engines.gpu.cublas.descriptors import handle_of, set_attribute, set_batch
from layoutbridge.engines.gpu.cublas.transform import Transform
from layoutbridge.engines.gpu.vendor import (
    DATA_TYPES,
    Descriptors,
    HostScalars,
    looped,
)
from layoutbridge.engines.registry import Launch


def transform(step: Transform, index: int) -> Launch:
    owner, handle = Descriptors(), handle_of(index)
    *loops, batch, columns, rows = step.axes
    source, out = step.buffers
    stored = (columns, rows) if step.transposed else (rows, columns)
    read, written = (
        lt.matrix_layout_create(
            *(DATA_TYPES[buffer.dtype], down.extent, across.extent),
            across.strides[i] if across.extent > 1 else down.extent,
        )
        for i, (buffer, (down, across)) in enumerate([(source, stored), (out, (rows, columns))])
    )
    for layout, stride in zip((read, written), batch.strides, strict=False):
        set_batch(owner.own(layout, lt.matrix_layout_destroy), batch.extent, stride)
    scale_type = FLOAT32 if out.dtype.is_exact else out.dtype.accumulator
    descriptor = lt.matrix_transform_desc_create(DATA_TYPES[scale_type])
    owner.own(descriptor, lt.matrix_transform_desc_destroy)
    if step.transposed:
        transa = lt.MatrixTransformDescAttribute.TRANSA
        set_attribute(lt.matrix_transform_desc_set_attribute, descriptor, transa, Operation.T)
    host = HostScalars([step.scales[0], None], scale_type)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int, _: Any = owner) -> None:
        alpha, zero, _ = host.fixed or host.of(scalars)
        lt.matrix_transform(
            handle, descriptor, alpha, pointers[0], read, zero, 0, 0, pointers[1], written, stream
        )

    return Launch(looped(run, tuple(loops), [(source, 0), (out, 1)]))
