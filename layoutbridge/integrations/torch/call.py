"""A call on torch tensors that are differentiated, autocast, traced or distributed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from layoutbridge.calls import entry as routing
from layoutbridge.calls import scopes
from layoutbridge.calls.integration import Integration
from layoutbridge.calls.options import Request
from layoutbridge.errors import DeviceError, DTypeError, ExchangeError
from layoutbridge.exchange.registry import adapter_of
from layoutbridge.exchange.torch.adapter import dtype_of, modes_active
from layoutbridge.integrations.product import (
    ADDENDS,
    Outline,
    Product,
    product_of,
    read_call,
    require_new_result,
    shared,
)
from layoutbridge.integrations.torch.operator import (
    CONTRACT_INTO,
    activate,
    encode,
    evaluate,
    transforms_active,
)
from layoutbridge.problem.problem import Form

_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def claims(tensors: Sequence[Any]) -> bool:
    return _is_traced() or any(map(_why_more_than_memory, tensors))


def _is_traced() -> bool:
    return bool(modes_active() or transforms_active() or torch._C._is_tracing())


def _has_derivative(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (
        (x.requires_grad and torch.is_grad_enabled())
        or (forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None)
    )


def _is_distributed(x: Any) -> bool:
    return type(x) not in _PLAIN and type(x).__module__.startswith("torch.distributed.")


def _why_more_than_memory(x: Any) -> str | None:
    if _has_derivative(x):
        return "has a derivative, which would be lost"
    return "is distributed, and would have to be gathered" if _is_distributed(x) else None


def call(form: Form, operands: tuple[Any, ...], out: Any, given: Mapping[str, Any]) -> Any:
    if out is None and torch._C._is_any_autocast_enabled():
        operands = tuple(map(_autocast, operands))
        given = {name: _autocast(x) if name in ADDENDS else x for name, x in given.items()}
    if not (any(map(_has_derivative, operands)) or claims((*operands, out, *given.values()))):
        return routing.on_memory(form, operands, out, given)
    if modes_active():
        # A graph outlives the block, so its operator looks for defaults each time that it runs.
        operands, options = tuple(map(_number, operands)), {k: _number(given[k]) for k in given}
    else:
        options = dict(scopes.with_defaults(given))
    # torch.compile makes a tensor of each NumPy scalar, whose value it then does not know.
    traced = ("alpha", "beta") if out is None and modes_active() else ()
    factors = {
        k: x for k, x in options.items() if k in traced and torch.is_tensor(x) and not x.ndim
    }
    options |= dict.fromkeys(factors, 1)
    if isinstance(out, torch.Tensor) and options.get("dtype") is None:
        options["dtype"] = out.dtype
    form, named, request = read_call(form, operands, options, out is not None)
    if out is not None or request.choices.like or not all(map(torch.is_tensor, named.values())):
        named = _all_in_torch(named, out, request)
    _require_one_device(named)
    product, tensors = product_of(form, named, _outline, request, options)
    if out is not None:
        CONTRACT_INTO(tensors, out, len(product.inputs), encode(product))
        return out
    if scopes.OPEN_TRACES:
        from layoutbridge.calls.tracing import call_site

        product = product._replace(site=call_site())
    if any(type(x).__name__ == "DTensor" for x in tensors):
        from layoutbridge.integrations.torch.dtensor import require_dtensors

        require_dtensors(named)
        # Each rank would add c and the bias to its own partial sum.
        return _unfused(product, tensors, **factors)
    if factors:
        return _unfused(product, tensors, **factors)
    if product.activation == "gelu" and any(map(_has_derivative, tensors)):
        # Its derivative needs the values that go in, which a fused kernel does not keep.
        return activate("gelu", evaluate(product.without("activation"), tensors))
    return evaluate(product, tensors)


def _unfused(product: Product, tensors: list[Any], alpha: Any = None, beta: Any = None) -> Any:
    """Leave all but the contraction to torch. ``alpha`` and ``beta`` are further factors."""
    split, dtype = len(product.scales_as_operands().inputs), product.dtype
    scales = product.extras[: split - len(product.inputs)]
    wide = dtype if alpha is None else dtype.accumulator
    bare = product.without("activation")._replace(beta=0, extras=scales, dtype=wide)
    result = _times(alpha, evaluate(bare, tensors[:split]))
    for slot, addend in enumerate(tensors[split:], split):
        if scale := product.addend_scale(slot):
            is_c = product.extras[slot - len(product.inputs)] == "c"
            result = torch.add(
                result, _times(beta if is_c else None, addend.to(result.dtype)), alpha=scale
            )
    return activate(product.activation, result).to(getattr(torch, dtype))


def _times(factor: Any, x: Any) -> Any:
    """A factor of zero hides NaNs, as it does when it is a number."""
    if factor is None:
        return x
    if not torch.can_cast(factor.dtype, x.dtype):
        raise DTypeError(f"A {factor.dtype} factor does not fit {x.dtype}. Pass a wider dtype=.")
    return torch.where(factor == 0, 0, factor * x)


def _autocast(x: Any) -> Any:
    if isinstance(x, torch.Tensor) and x.dtype in _AUTOCAST_TYPES:
        kind = x.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))
    return x


def _number(x: Any) -> Any:
    """Fix a number that depends on dynamic shapes. The compiler guards on its value."""
    if isinstance(x, torch.SymFloat):
        return float(x)
    return int(x) if isinstance(x, torch.SymInt) else x


def _outline(x: Any) -> Outline:
    shape = x.shape
    if type(x) not in _PLAIN or torch._C._is_tracing():
        # The example's extents serve: a dynamic one is never 1, so never decides a broadcast.
        shape = (n.node.hint or 2 if isinstance(n, torch.SymInt) else int(n) for n in shape)
    return tuple(shape), dtype_of(x.dtype)


def _require_one_device(named: Mapping[str, Any]) -> None:
    (first, device), *others = ((name, x.device) for name, x in named.items())
    for name, other in others:
        if other != device:
            raise DeviceError(f"{first} is on {device} but {name} is on {other}. Move one first.")


def _all_in_torch(named: dict[str, Any], out: Any, request: Request) -> dict[str, Any]:
    """Refuse a result that torch could not follow, and share other frameworks' operands."""
    home = request.choices.like or adapter_of(next(iter(named.values())) if out is None else out)
    for name, x in (named | {"out": out}).items():
        if why := _why_more_than_memory(x):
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
    share = partial(shared, framework="torch", allow_writable=True)
    return {name: x if torch.is_tensor(x) else share(name, x) for name, x in named.items()}


def intercepts(tensors: Sequence[Any]) -> bool:
    return torch._C._is_any_autocast_enabled() or claims(tensors)


class _Torch(Integration):
    intercepts = staticmethod(intercepts)
    call = staticmethod(call)  # type: ignore[assignment]


INTEGRATION = _Torch()
