"""What a torch tensor may carry besides its memory, and who may be watching a call."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from layoutbridge.exchange.torch.private import (
    dual_level,
    jit_tracing,
    modes_active,
    pre_dispatch_active,
    proxy_mode_active,
)

PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})
# The address of a tensor whose storage was freed is only its offset, and so below this.
LOW_ADDRESS = 1 << 44
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
_KEEPS_SUBCLASS = torch.Tensor.__torch_function__.__func__
_NO_FUNCTION = torch.nn.Parameter.__torch_function__


def has_tangent(x: Any) -> bool:
    return dual_level() >= 0 and forward_ad.unpack_dual(x).tangent is not None


def has_derivative(x: Any) -> bool:
    """Whether a result computed from the memory of ``x`` alone would lose a derivative."""
    return (x.requires_grad and torch.is_grad_enabled()) or has_tangent(x)


def defines_operations(x: Any) -> bool:
    """Whether ``x`` is a wrapper, such as a fake or distributed tensor, with no plain memory."""
    return type(x).__torch_dispatch__ is not _PLAIN_DISPATCH


def is_subclassed(x: Any) -> bool:
    """Whether the class of ``x`` expects to see each call through ``__torch_function__``."""
    return (
        type(x) not in PLAIN_TYPES
        and isinstance(x, torch.Tensor)
        and type(x).__torch_function__ is not _NO_FUNCTION
        and has_torch_function((x,))
        and not defines_operations(x)
    )


def only_keeps_subclass(x: Any) -> bool:
    return getattr(type(x).__torch_function__, "__func__", None) is _KEEPS_SUBCLASS


def is_distributed(x: Any) -> bool:
    return type(x) not in PLAIN_TYPES and type(x).__module__.startswith("torch.distributed.")


def why_more_than_memory(x: Any) -> str | None:
    if not isinstance(x, torch.Tensor):
        return None
    if has_derivative(x):
        return "has a derivative, which would be lost"
    return "is distributed, and would have to be gathered" if is_distributed(x) else None


def has_modes() -> bool:
    """Whether a dispatch mode, such as a compiler's or a profiler's, sees each operator."""
    return bool(modes_active() or (has_torch_function((None,)) and pre_dispatch_active()))


def is_recording() -> bool:
    """Whether torch is making a graph, which would miss whatever is done on memory."""
    return jit_tracing() or (has_modes() and proxy_mode_active())


def may_be_symmetric(form: Any, a: Any, b: Any) -> bool:
    """Whether a product may be like ``x @ x.T``, whose symmetry torch's own would not keep."""
    return a.data_ptr() == b.data_ptr() and (form is not None or a is not b)
