"""Evaluate an expression so that torch can follow it: backward, forward and under ``vmap``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from layoutbridge.core.dtypes import DType
from layoutbridge.exchange.torch import private
from layoutbridge.exchange.torch.adapter import dtype_of
from layoutbridge.exchange.torch.private import (
    dual_level,
    jit_tracing,
    transforms_active,
)
from layoutbridge.exchange.torch.state import (
    defines_operations,
    has_derivative,
    has_modes,
    has_tangent,
)
from layoutbridge.integrations.execution import run
from layoutbridge.integrations.expression import Expression
from layoutbridge.integrations.torch import native
from layoutbridge.integrations.torch.operator import CONTRACT, LIBRARY, contract, decode_for
from layoutbridge.integrations.transforms import (
    adjoint,
    batch,
    differentiable,
    linear_part,
    spread,
)

# Its derivative follows from its result. Any other's needs the values that went in.
_RELU = "relu"


def evaluate(expression: Expression, tensors: Sequence[Any]) -> Any:
    """Compute by the cheapest means that torch can follow."""
    if transforms_active():
        return _transformed(expression, tensors)
    if expression.may_delegate and (result := native.delegated(expression, tensors)) is not None:
        return result
    if not any(map(has_derivative, tensors)):
        return _forward(expression, *tensors)
    if (activation := expression.activation) not in (None, _RELU):
        before = evaluate(expression.without("activation"), tensors)
        return native.OPERATIONS.activate(activation, before)
    # An operator cannot carry a tangent, and costs more than a function does.
    if dual_level() >= 0 and any(map(has_tangent, tensors)):
        if why := _why_no_tangent():
            return native.required(expression, tensors, why)
    elif not _is_memory(tensors):
        return contract(expression, tensors)
    return _Differentiable.apply(expression, *tensors)


def _transformed(expression: Expression, tensors: Sequence[Any]) -> Any:
    active = private.active_transforms()
    if "Jvp" in active and (why := _why_no_tangent()):
        return native.required(expression, tensors, why)
    if "Functionalize" not in active:
        return _Transformable.apply(expression, *tensors)
    # functionalize takes an operator but no function, and grad and jvp the other way round.
    if active & {"Grad", "Jvp"}:
        return native.required(expression, tensors, "functionalize and a derivative are nested")
    return contract(expression, tensors)


def _why_no_tangent() -> str | None:
    if private.set_forward_mode is None:
        return "this release of torch lets no other library nest tangents"
    return "torch is tracing in forward mode" if has_modes() else None


def _is_memory(tensors: Sequence[Any]) -> bool:
    return not (has_modes() or jit_tracing() or any(map(defines_operations, tensors)))


def _forward(expression: Expression, *tensors: Any) -> Any:
    derived = expression.derived
    if _is_memory(tensors) and (not derived or all(map(_has_storage, tensors))):
        return run(expression, tensors, detached=derived)
    return contract(expression, tensors)


def _has_storage(x: Any) -> bool:
    """Autograd passes on lazy zeros and the wrappers of ended transforms, as operators allow."""
    try:
        return x.untyped_storage().data_ptr() != 0 or x.numel() == 0
    except RuntimeError:
        return False


class _Saved(NamedTuple):
    """What the derivatives need besides tensors. ``orders`` are the operands' labels in memory."""

    expression: Expression
    shapes: list[Any]
    types: tuple[DType, ...]
    orders: list[str]
    needed: Sequence[bool]


def _save(
    ctx: Any, expression: Expression, tensors: Sequence[Any], needed: Any, result: Any
) -> None:
    """Keep only what a derivative will read, so that the rest may be freed or overwritten."""
    expression = differentiable(expression, tensors)
    activation, split = expression.activation, len(expression.inputs)
    ctx.saved = _Saved(
        expression=expression,
        shapes=[x.shape for x in tensors],
        types=tuple([dtype_of(x.dtype) for x in tensors]),
        orders=[*map(_memory_order, expression.inputs, tensors)],
        needed=needed,
    )
    wanted, everything = sum(needed[:split]), activation not in (None, _RELU)
    kept = [
        x if everything or (slot < split and wanted > needed[slot]) else None
        for slot, x in enumerate(tensors)
    ]
    last = result if activation == _RELU else None
    ctx.save_for_backward(*kept, last)
    if dual_level() >= 0:
        ctx.save_for_forward(*tensors, last)


def _memory_order(labels: str, x: Any) -> str:
    """A gradient that is laid out as its operand needs no copy to pass back through a view."""
    if x.is_contiguous() or 0 in (strides := x.stride()):
        return labels
    return "".join(labels[i] for i in sorted(range(len(labels)), key=lambda i: -strides[i]))


def _through_activation(
    expression: Expression, tensors: Sequence[Any], result: Any, change: Any
) -> Any:
    """An activation works on each element alone, so tangents and cotangents pass it alike."""
    activation = expression.activation
    if activation is None:
        return change
    if activation == _RELU:
        return torch.ops.aten.threshold_backward(change, result, 0)
    before = evaluate(expression.without("activation"), tensors)
    return torch.func.vjp(partial(native.OPERATIONS.activate, activation), before)[1](change)[0]


def _gradients(ctx: Any, grad: Any) -> list[Any]:
    saved, (*tensors, result) = ctx.saved, ctx.saved_tensors
    expression, gradients = saved.expression, [None] * len(tensors)
    if grad is None:
        return gradients
    grad, split = _through_activation(expression, tensors, result, grad), len(expression.inputs)
    for slot, shape in enumerate(saved.shapes):
        if not saved.needed[slot]:
            continue
        if slot < split:
            step = adjoint(expression, slot, saved.orders[slot], saved.types[:split])
            others = tensors[:slot] + tensors[slot + 1 : split]
            if step.dtype.kind == "c":
                step = step._replace(alpha=step.alpha.conjugate())
                others = [x.conj() for x in others]
            value, arange = evaluate(step, (grad, *others)), partial(_count, grad)
            value = spread(value, step.output, expression.inputs[slot], shape, torch, arange)
        else:
            value = _scaled(grad.sum_to_size(shape), expression.addend_scale(slot).conjugate())
        gradients[slot] = (
            value.real if value.is_complex() and saved.types[slot].kind != "c" else value
        )
    return gradients


def _count(like: Any, length: int) -> Any:
    """Unlike ``arange``, this gives a tensor of the same kind as ``like``, such as a DTensor."""
    return like.new_ones(length, dtype=torch.int64).cumsum(0)


def _scaled(x: Any, scale: complex) -> Any:
    return x if scale == 1 else x * scale if scale else torch.zeros_like(x)


def _tangent(ctx: Any, _: None, *tangents: Any) -> Any:
    expression, terms = ctx.saved.expression, []
    split = len(expression.inputs)
    # torch turns forward mode off here, which would cut the tangents of every outer level too.
    with private.set_forward_mode(True):
        *tensors, result = (
            None if x is None else forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors
        )
        for slot, tangent in enumerate(tangents):
            if tangent is None:
                continue
            if slot < split:
                operands = *tensors[:slot], tangent, *tensors[slot + 1 : split]
                terms.append(evaluate(linear_part(expression), operands))
            else:
                term = tangent.to(getattr(torch, expression.dtype)).expand(
                    expression.shape(tensors)
                )
                terms.append(_scaled(term, expression.addend_scale(slot)).contiguous())
        return _through_activation(expression, tensors, result, sum(terms[1:], terms[0]))


def _vmap(expression: Expression, tensors: Sequence[Any], mapped: Sequence[int | None]) -> Any:
    return evaluate(*batch(expression, tensors, mapped, torch)), 0


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, expression: Expression, *tensors: Any) -> Any:
        result = _forward(expression, *tensors)
        _save(ctx, expression, tensors, ctx.needs_input_grad[1:], result)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return None, *_gradients(ctx, grad)

    jvp = staticmethod(_tangent)


class _Transformable(_Differentiable):
    """The same in the form that ``torch.func`` needs, which costs much more on each call."""

    @staticmethod
    def forward(expression: Expression, *tensors: Any) -> Any:  # type: ignore[override]
        result = native.delegated(expression, tensors) if expression.may_delegate else None
        return _forward(expression, *tensors) if result is None else result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        expression, *tensors = inputs
        _save(ctx, expression, tensors, ctx.needs_input_grad[1:], output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, mapped: Sequence[int | None], expression: Expression, *tensors: Any) -> Any:
        return _vmap(expression, tensors, mapped[1:])


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, _, text = inputs
    _save(ctx, decode_for(text, tensors), tensors, [x.requires_grad for x in tensors], output)


torch.library.register_autograd(
    CONTRACT,
    lambda ctx, grad: (_gradients(ctx, grad), None, None),
    setup_context=_setup_operator,
    lib=LIBRARY,
)
torch.library.register_vmap(
    CONTRACT,
    lambda info, mapped, tensors, _, text: _vmap(decode_for(text, tensors), tensors, mapped[0]),
    lib=LIBRARY,
)
