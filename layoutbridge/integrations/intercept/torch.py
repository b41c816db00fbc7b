"""torch tensors that are differentiated, autocast, traced, subclassed or distributed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.overrides import has_torch_function

from layoutbridge.exchange.torch.private import (
    autocast_active,
    dual_level,
    jit_tracing,
    modes_active,
    transforms_active,
)
from layoutbridge.exchange.torch.state import (
    PLAIN_TYPES,
    has_derivative,
    has_modes,
    is_subclassed,
    why_more_than_memory,
)
from layoutbridge.integrations.intercept import LazyIntegration


class TorchIntegration(LazyIntegration):
    def intercepts(self, tensors: Sequence[Any]) -> bool:
        if autocast_active() or modes_active() or transforms_active() or jit_tracing():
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


INTEGRATION = TorchIntegration("layoutbridge.integrations.torch.call")
