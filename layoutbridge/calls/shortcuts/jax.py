"""Two JAX arrays of one type on the host, multiplied as NumPy's views of their memory.

JAX's own product would be compiled for each new shape, which takes milliseconds.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import jax
import numpy as np

from layoutbridge.calls.shortcuts import numpy
from layoutbridge.core.layout import CPU
from layoutbridge.exchange.jax.adapter import device_of
from layoutbridge.exchange.jax.private import import_array
from layoutbridge.problem.problem import Form

_NARROW = frozenset(map(np.dtype, ("float32", "complex64")))
_WIDE = frozenset(map(np.dtype, ("float64", "complex128")))


@lru_cache(maxsize=64)
def _is_on_host(sharding: Any) -> bool:
    return [device.platform for device in sharding.device_set] == [CPU]


def product(form: Form, a: Any, b: Any, bias: Any) -> Any:
    if type(b) is not type(a) or not (_is_on_host(a.sharding) and _is_on_host(b.sharding)):
        return None
    of_a, of_b = a.aval, b.aval
    if bias is not None or of_a.weak_type or of_b.weak_type:
        return None
    if not (of_a.dtype in _NARROW or (of_a.dtype in _WIDE and jax.config.jax_enable_x64)):
        return None
    try:
        # Given the arrays themselves, NumPy would ask for a copy of any that it cannot view.
        x, y = np.asarray(memoryview(a)), np.asarray(memoryview(b))
    except (BufferError, RuntimeError):
        return None
    result = numpy.product(form, x, y, None, 0)
    return None if result is None else import_array(result.__dlpack__(), device_of(None), None)
