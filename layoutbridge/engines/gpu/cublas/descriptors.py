"""cuBLASLt's handles, attributes and matrix layouts."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
from nvmath.bindings import cublasLt as lt

from layoutbridge.core.dtypes import DType
from layoutbridge.engines.gpu.vendor import (
    DATA_TYPES,
    Descriptors,
)
from layoutbridge.exchange.numpy.adapter import address_of

_Layout = lt.MatrixLayoutAttribute


@cache
def handle_of(index: int) -> int:
    return int(lt.create())


def set_attribute(
    setter: Callable[..., None], target: int, attribute: int, value: int, kind: str
) -> None:
    stored = np.array(value, kind)
    setter(target, attribute, address_of(stored), stored.nbytes)


def matrix_layout(
    owner: Descriptors,
    dtype: DType,
    rows: int,
    columns: int,
    ld: int,
    batch: int,
    stride: int | None,
) -> int:
    """Describe a batch of column-major matrices. Without a stride, it is a pointer array."""
    layout = lt.matrix_layout_create(DATA_TYPES[dtype], rows, columns, ld)
    owner.own(layout, lt.matrix_layout_destroy)
    set_attribute(lt.matrix_layout_set_attribute, layout, _Layout.BATCH_COUNT, batch, "i4")
    if stride is None:
        mode = lt.BatchMode.POINTER_ARRAY
        set_attribute(lt.matrix_layout_set_attribute, layout, _Layout.BATCH_MODE, mode, "u4")
    elif batch > 1:
        set_attribute(
            lt.matrix_layout_set_attribute, layout, _Layout.STRIDED_BATCH_OFFSET, stride, "i8"
        )
    return int(layout)
