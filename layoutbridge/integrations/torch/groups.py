"""Grouped products of torch tensors that are differentiated, autocast, traced or subclassed."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.overrides import has_torch_function

from layoutbridge.calls import scopes
from layoutbridge.core import dtypes
from layoutbridge.errors import DeviceError, ExchangeError
from layoutbridge.exchange.torch.adapter import dtype_of
from layoutbridge.exchange.torch.private import (
    autocast_active,
    dual_level,
    estimate,
    jit_tracing,
    transforms_active,
)
from layoutbridge.exchange.torch.state import (
    PLAIN_TYPES,
    has_modes,
    is_distributed,
    is_subclassed,
    why_more_than_memory,
)
from layoutbridge.groups import lists, ragged, values
from layoutbridge.integrations.arguments import Outline, converted
from layoutbridge.integrations.groups import (
    Bare,
    adjoint,
    arguments_of,
    checked,
    evaluate,
    one_by_one,
)
from layoutbridge.integrations.torch import autocast, foreign
from layoutbridge.integrations.torch.operator import LIBRARY
from layoutbridge.planning.groups import Grouping


def _is_watched(tensors: Sequence[Any]) -> bool:
    subclassed = has_torch_function(tensors) and any(map(is_subclassed, tensors))
    return subclassed or has_modes() or jit_tracing() or transforms_active()


def call(gathers: bool, a: Any, b: Any, groups: Any, out: Any, options: Any) -> Any:
    if out is None and autocast_active():
        (a, b), options = autocast.narrowed(None, (a, b), options)
    tensors = (a, b, groups, out, *[options[name] for name in options if name != "like"])
    if not (_is_watched(tensors) or any(map(why_more_than_memory, tensors))):
        return ragged.on_memory(gathers, a, b, groups, out, options)
    if any(map(is_distributed, tensors)):
        raise ExchangeError("Grouped products take no distributed tensor. Pass x.to_local().")
    options = scopes.with_defaults(options)
    arguments = arguments_of(a, b, out, options)
    foreign.require_torch_result(arguments, out)
    foreign.adopt(named := arguments.tensors)
    groups = _adopted("index" if gathers else "sizes", groups)
    for name, x in (*named.items(), *[("the groups", groups)] * (not groups.is_cpu)):
        if x.device != named["a"].device:
            raise DeviceError(f"a is on {named['a'].device} but {name} is on {x.device}. Move one.")
    outlines = {name: _outline(x) for name, x in (named | {"out": out}).items() if x is not None}
    settings = arguments.request.choices.settings._replace(rules="torch")
    problem = checked(gathers, outlines, _outline(groups), settings)
    return evaluate(_compute, problem, arguments, groups, options, out)


def _adopted(name: str, groups: Any) -> Any:
    """A tensor that the backward pass can rely on."""
    if torch.is_tensor(groups):
        return groups
    if isinstance(groups, list | tuple) and any(isinstance(x, torch.SymInt) for x in groups):
        return torch.tensor(groups, device="cpu")
    if (known := values.on_host(name, groups)) is None:
        return converted(name, groups, "torch", copy=True)
    return torch.tensor(known, device="cpu")


def _outline(x: Any) -> Outline:
    return tuple(map(estimate, x.shape)), dtype_of(x.dtype)


def _compute(bare: Bare, a: Any, b: Any, groups: Any) -> Any:
    # An operator cannot carry a tangent or pass through torch.func, and a function is not recorded.
    eager = transforms_active() or (dual_level() >= 0 and not has_modes())
    return (_Product.apply if eager else _OPERATOR)(a, b, groups, _encode(bare))


@lru_cache(maxsize=256)
def _encode(bare: Bare) -> str:
    """Saved programs hold this text, so new fields go at the end of its list."""
    return json.dumps(bare, separators=(",", ":"))


@lru_cache(maxsize=256)
def _decode(text: str) -> Bare:
    grouping, dtype, options = json.loads(text)
    return Bare(Grouping(grouping), dtypes.named(dtype), tuple(map(tuple, options)))


@lru_cache(maxsize=256)
def _request(text: str) -> Any:
    return _decode(text).request()


def _on_memory(a: Any, b: Any, groups: Any, text: str) -> Any:
    observe = scopes.observer() if scopes.LIVE else None
    # torch's operators run below autograd, which then does not turn grad mode off for them.
    with torch.no_grad():
        return ragged.call(_decode(text).gathers, a, b, groups, None, _request(text), observe)


def _fake(a: Any, b: Any, groups: Any, text: str) -> Any:
    bare = _decode(text)
    return a.new_empty(bare.shape(a, b, groups), dtype=getattr(torch, bare.dtype))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, b, groups, text = inputs
    ctx.bare, ctx.types, ctx.count = _decode(text), (a.dtype, b.dtype), b.shape[0]
    ctx.turned = b.ndim == 3 and estimate(b.stride(1)) < estimate(b.stride(2))
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None, groups)


def _backward(ctx: Any, cotangent: Any) -> tuple[Any, ...]:
    *operands, groups = ctx.saved_tensors
    gradients: list[Any] = [None] * 4
    sort = partial(_sorted, count=ctx.count, device=cotangent.device)
    for slot, dtype in enumerate(ctx.types):
        if ctx.needs_input_grad[slot]:
            other = operands[1 - slot].conj()
            types = dtype_of(dtype), dtype_of(other.dtype)
            rest = cotangent, groups, types, sort, ctx.turned
            value = adjoint(_compute, ctx.bare, slot, other, *rest)
            gradients[slot] = (value if dtype.is_complex else value.real).to(dtype)
    return tuple(gradients)


def _sorted(index: Any, count: int, device: Any) -> tuple[Any, Any]:
    """The host never waits. Rows with a bad index come last, and belong to no group."""
    index = index.to(device, torch.int64)
    keys, order = torch.where(index < 0, count, index).sort(stable=True)
    return order, torch.searchsorted(keys, torch.arange(count + 1, device=device)).diff()


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(a: Any, b: Any, groups: Any, text: str) -> Any:
        return _OPERATOR(a, b, groups, text)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:3])

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, a_change: Any, b_change: Any, *_: Any) -> Any:
        a, b, groups = ctx.saved_tensors
        pairs = [x for x in ((a_change, b), (a, b_change)) if x[0] is not None and x[1] is not None]
        first, *rest = (_compute(ctx.bare, x, y, groups) for x, y in pairs)
        return sum(rest, first)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *inputs: Any) -> tuple[Any, int]:
        *tensors, text = inputs
        each = [
            [x] * info.batch_size if axis is None else x.unbind(axis)
            for x, axis in zip(tensors, axes, strict=False)
        ]
        return torch.stack([*map(partial(_compute, _decode(text)), *each)]), 0


LIBRARY.define(
    "grouped(Tensor a, Tensor b, Tensor groups, str product) -> Tensor",
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)
_OPERATOR = torch.ops.layoutbridge.grouped.default
LIBRARY.impl(_OPERATOR, _on_memory, "CompositeExplicitAutograd")
for _key in ("Conjugate", "Negative"):
    LIBRARY.impl(_OPERATOR, torch.library.fallthrough_kernel, _key)
torch.library.register_fake(_OPERATOR, _fake, lib=LIBRARY)
torch.library.register_autograd(_OPERATOR, _backward, setup_context=_save, lib=LIBRARY)


def call_lists(a: list[Any], b: list[Any], outs: list[Any] | None, options: Any) -> list[Any]:
    if outs is None and autocast_active():
        pairs = [autocast.narrowed(None, pair, {})[0] for pair in zip(a, b, strict=True)]
        a, b = [x for x, _ in pairs], [y for _, y in pairs]
    tensors = (*a, *b, *(outs or ()))
    watched = _is_watched(tensors)
    if not (watched or any(map(why_more_than_memory, tensors))):
        return lists.on_memory(a, b, outs, options)
    plain = all(type(x) in PLAIN_TYPES and x.ndim == 2 and x.dtype == a[0].dtype for x in tensors)
    if watched or outs or options or scopes.current_defaults() or dual_level() >= 0 or not plain:
        return one_by_one(a, b, outs, options)
    return [*_Lists.apply(*tensors)]


class _Lists(torch.autograd.Function):  # type: ignore[misc]
    """Takes every a and then every b, all plain matrices of one type."""

    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> tuple[Any, ...]:
        count, needed = len(tensors) // 2, ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[x if needed[i - count] else None for i, x in enumerate(tensors)])
        results = lists.on_memory([*tensors[:count]], [*tensors[count:]], None, {})
        ctx.mark_non_differentiable(
            *[x for i, x in enumerate(results) if not (needed[i] or needed[i + count])]
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        count, saved = len(cotangents), ctx.saved_tensors
        slots = [
            i for i, x in enumerate(ctx.needs_input_grad) if x and cotangents[i % count] is not None
        ]
        left = [cotangents[i] if i < count else saved[i - count].mH for i in slots]
        right = [saved[i - count].mH if i < count else cotangents[i - count] for i in slots]
        gradients = dict(zip(slots, call_lists(left, right, None, {}), strict=True))
        return tuple(map(gradients.get, range(2 * count)))
