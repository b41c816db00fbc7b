"""JAX arrays that are traced, or whose types JAX would promote in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from layoutbridge.calls.scalar_operands import SCALAR_TYPES
from layoutbridge.integrations.intercept import LazyIntegration

_Tracer = jax.core.Tracer
_PROMOTED_TOO = (np.ndarray, *SCALAR_TYPES)


class JaxIntegration(LazyIntegration):
    def intercepts(self, tensors: Sequence[Any]) -> bool:
        dtype = None
        for x in tensors:
            if (aval := getattr(x, "aval", None)) is None:
                if isinstance(x, _PROMOTED_TOO):
                    return True
            elif isinstance(x, _Tracer) or aval.weak_type:
                return True
            elif dtype is None:
                dtype = aval.dtype
            elif aval.dtype is not dtype:
                return True
        return False


INTEGRATION = JaxIntegration("layoutbridge.integrations.jax.call")
