"""torch tensors that are differentiated, autocast, traced, subclassed or distributed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.overrides import has_torch_function

from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.torch.private import (
    autocast_active,
    dual_level,
    jit_tracing,
    modes_active,
    profiling,
    transforms_active,
)
from layoutbridge.exchange.torch.state import (
    PLAIN_TYPES,
    has_derivative,
    has_modes,
    is_subclassed,
    only_keeps_subclass,
    why_more_than_memory,
)
from layoutbridge.integrations.intercept import LazyIntegration


class TorchIntegration(LazyIntegration):
    def intercepts(self, tensors: Sequence[Any]) -> bool:
        if (
            autocast_active()
            or modes_active()
            or transforms_active()
            or jit_tracing()
            or profiling()
        ):
            return True
        for x in tensors:
            if type(x) in PLAIN_TYPES:
                if x.requires_grad and has_derivative(x):
                    return True
            elif why_more_than_memory(x):
                return True
        if has_torch_function(tensors) and (has_modes() or any(map(is_subclassed, tensors))):
            return True
        return dual_level() >= 0 and any(map(why_more_than_memory, tensors))

    def require_memory(self, tensors: Sequence[Any]) -> None:
        for x in tensors:
            if is_subclassed(x) and not only_keeps_subclass(x):
                raise ExchangeError(
                    f"A {type(x).__name__} defines __torch_function__, which this call would "
                    "bypass. Pass x.as_subclass(torch.Tensor), or use matmul or einsum."
                )


INTEGRATION = TorchIntegration("layoutbridge.integrations.torch.call")
