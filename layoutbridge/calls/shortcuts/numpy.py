"""Two dense NumPy arrays of one type."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from layoutbridge.calls.running import quiet, reraise
from layoutbridge.calls.shortcuts.dense import Patterns, multiply_into, order_of
from layoutbridge.core.memory import DATA_FIELD, WORDS
from layoutbridge.exchange.numpy.adapter import ADAPTER, aligned_empty
from layoutbridge.problem.problem import Form

_ndarray = np.ndarray
_PATTERNS = Patterns(ADAPTER, partial(np.empty, 0))


def product(form: Form, a: Any, b: Any, bias: Any, aligned_from: int = ADAPTER.aligned_from) -> Any:
    """With ``aligned_from`` at 0, the result is always an array that any framework can share."""
    if type(b) is not _ndarray or bias is not None or (dtype := a.dtype) != b.dtype:
        return None
    pattern = _PATTERNS[
        form,
        a.ndim if a.flags.c_contiguous else order_of(a.shape, a.strides, a.itemsize),
        b.ndim if b.flags.c_contiguous else order_of(b.shape, b.strides, b.itemsize),
        dtype,
    ]
    if pattern is None or (sized := pattern[a.shape + b.shape]) is None:
        return None
    p, q = WORDS[(id(a) + DATA_FIELD) >> 3], WORDS[(id(b) + DATA_FIELD) >> 3]
    if (p | q) % pattern.size or (p == q and not pattern.keeps_symmetry(sized)):
        return None
    _, _, _, z_stack, multiply, shape, _, nbytes, bare = sized
    try:
        if bare and shape == z_stack:
            if nbytes < aligned_from:
                return quiet().run(multiply, a, b)
            return quiet().run(multiply, a, b, aligned_empty(shape, dtype, nbytes))
        out = (
            _ndarray(shape, dtype) if nbytes < aligned_from else aligned_empty(shape, dtype, nbytes)
        )
        multiply_into(sized, a, b, out)
    except MemoryError as error:
        reraise(error)
    return out if shape or not aligned_from else out[()]
