"""GEMM as runtimes call it: with flags that swap axes, whatever the strides are."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from layoutbridge.calls.entry import on_memory
from layoutbridge.errors import ExchangeError, ShapeError
from layoutbridge.exchange.info import inspect
from layoutbridge.problem.problem import Form
from layoutbridge.problem.subscripts import permuted_matmul_subscripts

Shape = tuple[int, ...]
_REAL = (int, float)
# Subscripts do the permuting, so that no view is made and no framework is needed.
_permuted = lru_cache(maxsize=1024)(permuted_matmul_subscripts)


def call_gemm(
    a: Any,
    b: Any,
    c: Any,
    transa: bool = False,
    transb: bool = False,
    alpha: complex = 1,
    beta: complex = 0,
    *,
    stream: Any = None,
) -> Any:
    """Write ``alpha * op(a) @ op(b) + beta * c`` to ``c``, and return ``c``.

    A flag swaps the last two axes of its operand. Strides alone say how a tensor is stored.
    """
    if c is None:
        raise ExchangeError("c is None, but call_gemm writes its result there. Pass a tensor.")
    form = _flagged(_shape(a), _shape(b), not transa, not transb) if transa or transb else None
    # Reading options would slow a small call, and runtimes seldom pass any.
    plain = type(alpha) in _REAL and type(beta) in _REAL and alpha == 1 and beta == 0
    options = {} if plain else {"alpha": alpha, "beta": beta}
    if stream is not None:
        options["stream"] = stream
    return on_memory(form, (a, b), c, options)


def permuted_matmul(a: Any, b: Any, a_axes: Sequence[int], b_axes: Sequence[int], c: Any) -> None:
    """Write ``permute_dims(a, a_axes) @ permute_dims(b, b_axes)`` to ``c``."""
    on_memory(_permuted(_shape(a), _shape(b), tuple(a_axes), tuple(b_axes)), (a, b), c, {})


def fused_matmul(
    a: Any, b: Any, a_axes: Sequence[int], b_axes: Sequence[int], activation: str, *rest: Any
) -> None:
    """``permuted_matmul`` with an epilogue. ``rest`` is a bias, if there is one, and ``c``."""
    form = _permuted(_shape(a), _shape(b), tuple(a_axes), tuple(b_axes))
    _with_epilogue(form, (a, b), activation, rest)


def fused_einsum(subscripts: str, activation: str, *tensors: Any) -> None:
    """``tensors`` are the operands, then a bias if there is one, and the output."""
    count = subscripts.count(",") + 1
    # A long string arrives as TVM's subclass, which would keep TVM's object in our cache.
    _with_epilogue(str.__str__(subscripts), tensors[:count], activation, tensors[count:])


def _with_epilogue(form: Form, operands: tuple[Any, ...], activation: str, rest: Any) -> None:
    if len(rest) not in (1, 2) or rest[-1] is None:
        raise ShapeError(
            "The operands must be followed by the output, or by a bias and the output."
        )
    options = {"activation": str.__str__(activation)} if activation else {}
    if len(rest) == 2:
        options["bias"] = rest[0]
    on_memory(form, operands, rest[-1], options)


def _shape(x: Any) -> Shape:
    shape = getattr(x, "shape", None)
    return shape if isinstance(shape, tuple) else inspect(x).shape


@lru_cache(maxsize=1024)
def _flagged(a: Shape, b: Shape, a_as_is: bool, b_as_is: bool) -> Form:
    def axes(rank: int, as_is: bool) -> Shape:
        return tuple(range(rank)) if as_is or rank < 2 else (*range(rank - 2), rank - 1, rank - 2)

    return _permuted(a, b, axes(len(a), a_as_is), axes(len(b), b_as_is))
