"""An expression in JAX's own operations, within our error bound whatever JAX's defaults are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.integrations.arguments import outline_of
from layoutbridge.integrations.composite import compose, is_one_product
from layoutbridge.integrations.expression import Expression
from layoutbridge.problem.epilogue import ACTIVATIONS

_Precision = jax.lax.Precision


def representable(dtype: DType) -> DType:
    """The type itself, or without 64-bit mode the one to which JAX narrows it."""
    return dtypes.named(jax.dtypes.canonicalize_dtype(dtypes.to_numpy(dtype)).name)


def activate(activation: str, x: Any) -> Any:
    wide = x.astype(dtypes.to_numpy(outline_of(x)[1].accumulator))
    return ACTIVATIONS[activation].formula(wide, jax.nn.relu, jax.nn.sigmoid).astype(x.dtype)


class _Operations(NamedTuple):
    precision: Any
    work: DType

    def cast(self, x: Any, dtype: DType) -> Any:
        return x.astype(dtypes.to_numpy(dtype))

    def contract(self, terms: Sequence[str], output: str, tensors: Sequence[Any]) -> Any:
        return jnp.einsum(
            f"{','.join(terms)}->{output}",
            *tensors,
            precision=self.precision,
            preferred_element_type=dtypes.to_numpy(self.work),
        )

    def zeros(self, like: Any, shape: Sequence[Any], dtype: DType) -> Any:
        return jnp.zeros_like(like, dtypes.to_numpy(dtype), shape)

    def activate(self, activation: str, x: Any) -> Any:
        return activate(activation, x)

    def estimate(self, extent: Any) -> int:
        return extent if isinstance(extent, int) else 2


def reading_type(expression: Expression, tensors: Sequence[Any]) -> DType:
    """The type to which the operands are cast. XLA itself widens the sums of one product."""
    types = [outline_of(x)[1] for x in tensors[: len(expression.inputs)]]
    work = _working_type(expression, types)
    narrow = len(set(types)) == 1 and types[0].accumulator == work and not types[0].is_float8
    return types[0] if narrow and is_one_product(expression.separated(tensors)) else work


def _working_type(expression: Expression, types: Sequence[DType]) -> DType:
    if expression.dtype.is_exact:
        return expression.dtype
    return representable(dtypes.promote(expression.dtype, *types).accumulator)


def composed(expression: Expression, *tensors: Any) -> Any:
    read = reading_type(expression, tensors)
    work = _working_type(expression, [read])
    if read != work:
        precision = _Precision.DEFAULT
    else:
        precision = (
            _Precision.HIGH if expression.option("precision") == "tf32" else _Precision.HIGHEST
        )
    return compose(expression, tensors, _Operations(precision, work), read, work)
