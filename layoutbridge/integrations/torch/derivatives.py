"""Evaluate an expression so that torch can follow it: backward, forward and under ``vmap``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from layoutbridge.calls import scopes
from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.exchange.torch import private
from layoutbridge.exchange.torch.adapter import device_name, dtype_of
from layoutbridge.exchange.torch.private import (
    dual_level,
    jit_tracing,
    transforms_active,
)
from layoutbridge.exchange.torch.state import (
    PLAIN_TYPES,
    defines_operations,
    has_derivative,
    has_modes,
    has_tangent,
)
from layoutbridge.integrations.execution import run
from layoutbridge.integrations.expression import Expression
from layoutbridge.integrations.pairs import Stage, in_stages, intermediate_type, stages_to_keep
from layoutbridge.integrations.torch import native
from layoutbridge.integrations.torch.operator import CONTRACT, LIBRARY, contract, decode_for
from layoutbridge.integrations.torch.small import small_product
from layoutbridge.integrations.transforms import (
    adjoint,
    batch,
    differentiable,
    linear_part,
    spread,
)

# Its derivative follows from its result. Any other's needs the values that went in.
RELU = "relu"
_FEW_OPERANDS, _FEW_ELEMENTS = 4, 1 << 14


def evaluate(expression: Expression, tensors: Sequence[Any]) -> Any:
    """Compute by the cheapest means that torch can follow."""
    if transforms_active():
        return _transformed(expression, tensors)
    if expression.may_delegate and (result := native.delegated(expression, tensors)) is not None:
        return result
    if not (torch.is_grad_enabled() or dual_level() >= 0) or not any(map(has_derivative, tensors)):
        return _forward(expression, *tensors)
    if (activation := expression.activation) not in (None, RELU):
        before = evaluate(expression.without("activation"), tensors)
        return native.OPERATIONS.activate(activation, before)
    if len(expression.inputs) > 2 and (stages := _eager_stages(expression, tensors)):
        return in_stages(stages, tensors, _evaluate_pair)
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
        is_many = len(expression.inputs) > 2 and active & {"Grad", "Jvp"}
        if is_many and (stages := _eager_stages(expression, tensors, True)):
            return in_stages(stages, tensors, evaluate)
        return _Transformable.apply(expression, *tensors)
    # functionalize takes an operator but no function, and grad and jvp the other way round.
    if active & {"Grad", "Jvp"}:
        return native.required(expression, tensors, "functionalize and a derivative are nested")
    return contract(expression, tensors)


def _eager_stages(
    expression: Expression, tensors: Sequence[Any], transformed: bool = False
) -> Sequence[Stage] | None:
    """As pairs, the derivatives by several operands share the intermediates that torch keeps.

    A graph holds the call as one operator, which leaves it free to follow new extents and types.
    """
    linear = tensors[: expression.linear_slots]
    if not (transformed or sum(map(has_derivative, linear)) > 1) or not _is_memory(tensors):
        return None
    return _stages(expression, tensors)


def is_cheaper_whole(operands: int, elements: int) -> bool:
    """For a few small operands, more products cost less than more nodes in autograd's graph."""
    return operands <= _FEW_OPERANDS and elements <= _FEW_ELEMENTS


def _stages(expression: Expression, tensors: Sequence[Any]) -> Sequence[Stage] | None:
    operands = tensors[: len(expression.inputs)]
    shapes = [tuple(map(private.estimate, x.shape)) for x in operands]
    if is_cheaper_whole(len(shapes), sum(map(prod, shapes))):
        return None
    wide = intermediate_type(expression, [dtype_of(x.dtype) for x in operands])
    # Tensors that hold no memory, such as meta ones, have the host's limit.
    device = device_name(operands[0].device) if operands[0].is_cuda else CPU
    return stages_to_keep(expression, shapes, wide, device)


def _evaluate_pair(expression: Expression, tensors: Sequence[Any]) -> Any:
    a, b, *extras = tensors
    is_plain = (
        not (extras or expression.options or expression.zero_operand or expression.copied)
        and expression.alpha == 1
        and type(a) in PLAIN_TYPES
        and type(b) in PLAIN_TYPES
        and dtype_of(a.dtype) == expression.dtype
        and not (scopes.LIVE or private.autocast_active())
    )
    if is_plain and (result := small_product(expression.subscripts, a, b, None)) is not None:
        return result
    return evaluate(expression, tensors)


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


class Saved(NamedTuple):
    """What the derivatives need besides tensors.

    ``steps`` has the product that gives the gradient of each operand that needs one.
    """

    expression: Expression
    specs: Sequence[TensorSpec]
    needed: Sequence[bool]
    steps: list[Expression | None]


def saved_for(expression: Expression, specs: Sequence[TensorSpec], needed: Sequence[bool]) -> Saved:
    expression = differentiable(expression, specs)
    types, steps = tuple([x.dtype for x in specs[: len(expression.inputs)]]), []
    for slot, labels in enumerate(expression.inputs):
        step = None
        if needed[slot]:
            step = adjoint(expression, slot, _memory_order(labels, specs[slot].strides), types)
            if step.dtype.kind == "c":
                step = step._replace(alpha=step.alpha.conjugate())
        steps.append(step)
    return Saved(expression, specs, needed, steps)


def _memory_order(labels: str, strides: Sequence[int]) -> str:
    """A gradient that is laid out as its operand needs no copy to pass back through a view."""
    if 0 in strides:
        return labels
    return "".join([labels[i] for i in sorted(range(len(labels)), key=lambda i: -strides[i])])


def _specs(tensors: Sequence[Any]) -> list[TensorSpec]:
    return [
        TensorSpec(x.shape, tuple(map(private.estimate, x.stride())), dtype_of(x.dtype), CPU)
        for x in tensors
    ]


def _save(
    ctx: Any, expression: Expression, tensors: Sequence[Any], needed: Any, result: Any
) -> None:
    ctx.saved = saved_for(expression, _specs(tensors), needed)
    kept = read_by_gradients(
        tensors, expression.linear_slots, needed, expression.activation, result
    )
    ctx.save_for_backward(*kept)
    if dual_level() >= 0:
        ctx.save_for_forward(*tensors, kept[-1])


def read_by_gradients(
    tensors: Sequence[Any], factors: int, needed: Sequence[bool], activation: Any, result: Any
) -> list[Any]:
    """The tensors and the result, with ``None`` for any that may be freed or overwritten."""
    if activation not in (None, RELU):
        return [*tensors, None]
    wanted = sum(needed[:factors])
    kept = [x if i < factors and wanted > needed[i] else None for i, x in enumerate(tensors)]
    return [*kept, result if activation else None]


def _through_activation(
    expression: Expression, tensors: Sequence[Any], result: Any, change: Any
) -> Any:
    """An activation works on each element alone, so tangents and cotangents pass it alike."""
    activation = expression.activation
    if activation is None:
        return change
    if activation == RELU:
        return torch.ops.aten.threshold_backward(change, result, 0)
    before = evaluate(expression.without("activation"), tensors)
    return torch.func.vjp(partial(native.OPERATIONS.activate, activation), before)[1](change)[0]


def gradients(saved: Saved, kept: Sequence[Any], grad: Any) -> list[Any]:
    """``kept`` comes from ``read_by_gradients``."""
    expression, (*tensors, result) = saved.expression, kept
    found: list[Any] = [None] * len(tensors)
    if grad is None:
        return found
    grad, split = _through_activation(expression, tensors, result, grad), len(saved.steps)
    if split > 2 and sum(saved.needed[:split]) > 1:
        linear = linear_part(expression)
        if stages := _stages(linear, tensors):
            found[:split] = _by_stages(stages, tensors[:split], saved.needed[:split], grad)
    for slot, spec in enumerate(saved.specs):
        if not saved.needed[slot] or found[slot] is not None:
            continue
        if slot < split and (step := saved.steps[slot]) is not None:
            others, labels = tensors[:slot] + tensors[slot + 1 : split], expression.inputs[slot]
            if step.dtype.kind == "c":
                others = [x.conj() for x in others]
            if others or step.alpha != 1 or step.dtype != dtype_of(grad.dtype):
                value, held = evaluate(step, (grad, *others)), step.output
            else:
                # The gradient of a sum or a permutation is a view, as torch's own is.
                value, held = grad, expression.output
            if held != labels:
                value = spread(value, held, labels, spec.shape, torch, partial(_count, grad))
        else:
            value = _scaled(grad.sum_to_size(spec.shape), expression.addend_scale(slot).conjugate())
        found[slot] = value.real if value.is_complex() and spec.dtype.kind != "c" else value
    return found


def _by_stages(
    stages: Sequence[Stage], operands: Sequence[Any], wanted: Sequence[bool], grad: Any
) -> list[Any]:
    """The gradients of a call that ran whole. Its intermediates are made again, once for all."""
    values, needed = list(operands), list(wanted)
    for expression, (i, j), *_ in stages[:-1]:
        values.append(evaluate(expression, (values[i], values[j])))
        needed.append(needed[i] or needed[j])
    found = {len(values): grad}
    for expression, slots, *_ in reversed(stages):
        if (change := found.pop(len(values), None)) is not None:
            pair = [values[slot] for slot in slots]
            saved = saved_for(expression, _specs(pair), [needed[slot] for slot in slots])
            found.update(zip(slots, gradients(saved, (*pair, None), change), strict=True))
        del values[-1]
    return [found.get(slot) for slot in range(len(operands))]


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
        return None, *gradients(ctx.saved, ctx.saved_tensors, grad)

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
    lambda ctx, grad: (gradients(ctx.saved, ctx.saved_tensors, grad), None, None),
    setup_context=_setup_operator,
    lib=LIBRARY,
)
torch.library.register_vmap(
    CONTRACT,
    lambda info, mapped, tensors, _, text: _vmap(decode_for(text, tensors), tensors, mapped[0]),
    lib=LIBRARY,
)
