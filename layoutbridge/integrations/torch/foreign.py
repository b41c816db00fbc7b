"""Other frameworks' tensors in a call that torch follows."""

from __future__ import annotations

from typing import Any

import torch

from layoutbridge.calls.reading import home_of
from layoutbridge.errors import CopyRequiredError, ExchangeError
from layoutbridge.exchange.registry import adapter_of
from layoutbridge.exchange.torch.private import transforms_active
from layoutbridge.exchange.torch.state import why_more_than_memory
from layoutbridge.integrations.arguments import Arguments, converted, require_new_result
from layoutbridge.integrations.expression import ADDENDS


def require_torch_result(arguments: Arguments, out: Any) -> None:
    """Refuse a result that torch could not follow."""
    named, request = arguments.tensors, arguments.request
    operands = [x for name, x in named.items() if name not in request.choices.extras]
    home = request.choices.like or home_of([*map(adapter_of, operands if out is None else [out])])
    for name, x in (named | {"out": out}).items():
        if why := why_more_than_memory(x):
            require_new_result("torch", f"{name} {why}", out, request)
            if home.name != "torch":
                raise ExchangeError(
                    f"Cannot use {name}: it {why} in a {home.name} result. Pass like='torch'."
                )
    if transforms_active():
        require_new_result("torch", "a torch.func transform is active", out, request)
    if home.name != "torch":
        raise ExchangeError(
            f"Cannot give a {home.name} result while torch traces the call. Pass like='torch'."
        )


def adopt(named: dict[str, Any]) -> dict[str, str]:
    """Make torch tensors of them all, and give the reason for each copy that this took."""
    linear = [x for name, x in named.items() if name not in ADDENDS and torch.is_tensor(x)]
    is_saved, copied = torch.is_grad_enabled() and any(map(_requires_grad, linear)), {}
    for name, x in named.items():
        if torch.is_tensor(x):
            continue
        if is_saved and name not in ADDENDS and adapter_of(x).name != "jax":
            copied[name] = "the backward pass reads it, and torch would not notice a change to it"
        else:
            try:
                named[name] = converted(name, x, "torch", allow_writable=True)
                continue
            except CopyRequiredError:
                copied[name] = "torch follows this call, and cannot share that memory"
        named[name] = converted(name, x, "torch", copy=True)
    return copied


def _requires_grad(x: Any) -> bool:
    """At any level of ``torch.func``, whose wrappers tell only of their own."""
    inner = torch.func.debug_unwrap(x, recurse=False)
    return x.requires_grad or (inner is not x and _requires_grad(inner))
