"""Scalars, ``c`` and the epilogue on NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.engines.cpu.blas.views import Array
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.product import Product
from layoutbridge.problem.epilogue import ACTIVATIONS


def activate(x: Any, activation: str) -> Any:
    return ACTIVATIONS[activation].formula(
        x, lambda y: np.maximum(y, y.dtype.type(0)), lambda y: 1 / (1 + np.exp(-y))
    )


def finish(
    p: Product,
    total: Array,
    scalars: tuple[complex, ...],
    addend: Array | None = None,
    tensors: Sequence[Array] = (),
) -> None:
    """Turn a sum of products into the result, in place. ``tensors`` are the epilogue's."""
    work, (scales, bias, activation) = p.work.accumulator, p.epilogue
    values = [
        (x.conj() if buffer.conjugated else x).astype(total.dtype, copy=False)
        for x, buffer in zip(tensors, p.epilogue.tensors, strict=True)
    ]
    if p.alpha != ONE:
        total *= dtypes.scalar(p.alpha.value(scalars), work)
    for scale in values[: len(scales)]:
        total *= scale
    if addend is not None:
        addend = addend.astype(total.dtype, copy=False)
        total += addend if p.beta == ONE else addend * dtypes.scalar(p.beta.value(scalars), work)
    if bias is not None:
        total += values[-1]
    if activation is not None:
        total[...] = activate(total, activation)
