"""Repeated eager calls on JAX's CUDA arrays, which a compiled callback serves most cheaply.

A direct call asks JAX for a block of memory and then has it import that block, and each costs
more than running a whole program does. Both ways run the same plan.
"""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from layoutbridge import scopes
from layoutbridge.calls import dispatch
from layoutbridge.integrations.jax_lowering import borrowing
from layoutbridge.planning.problem import Form

# Compiling takes about as long as this many direct calls.
WORTH_COMPILING = 64


def is_simple(operands: tuple[Any, ...]) -> bool:
    """Whether these are all live arrays, with nothing in force that could change the call."""
    for x in operands:
        if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array) or x.is_deleted():
            return False
    return not scopes.LIVE and jax.sharding.get_abstract_mesh().empty


def call(form: Form, operands: tuple[Any, ...]) -> Any:
    kinds = [(x.shape, x.dtype, x.format) for x in operands]
    return _caller(form, jax.config.jax_enable_x64, *kinds).call(operands)


class _Caller:
    """Serves one kind of call. Direct calls come first, so every refusal is made by one."""

    def __init__(self, form: Form, compilable: bool) -> None:
        self._form, self._left = form, WORTH_COMPILING if compilable else float("inf")
        self._compiled: Any = None

    def call(self, operands: tuple[Any, ...]) -> Any:
        if self._compiled is not None:
            return self._compiled(*operands)
        result = dispatch.call(self._form, operands, None, None)
        self._left -= 1
        if self._left <= 0 and not isinstance(result, jax.core.Tracer):
            compute = borrowing(partial(dispatch.call, self._form, request=None))
            callback = buffer_callback(compute, jax.ShapeDtypeStruct(result.shape, result.dtype))
            self._compiled = jax.jit(callback, out_shardings=result.sharding)
        return result


@lru_cache(maxsize=256)
def _caller(form: Form, x64: bool, *kinds: tuple[Any, ...]) -> _Caller:
    # XLA would copy any other layout for a callback.
    row_major = all(
        place.layout is not None and list(place.layout.major_to_minor) == list(range(len(shape)))
        for shape, _, place in kinds
    )
    return _Caller(form, row_major)
