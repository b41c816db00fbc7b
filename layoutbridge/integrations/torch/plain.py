"""The commonest calls under autograd or autocast: plain tensors, with nothing watching.

The forward pass is the call on memory. Its expression is left for the backward pass to make.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

from layoutbridge.calls import dispatch
from layoutbridge.calls.options import DEFAULTS, Choices, Request, read_options
from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.exchange.torch.adapter import dtype_of
from layoutbridge.exchange.torch.private import autocast_active
from layoutbridge.exchange.torch.state import PLAIN_TYPES, has_derivative
from layoutbridge.integrations.arguments import Arguments, expression_of
from layoutbridge.integrations.torch import autocast, native
from layoutbridge.integrations.torch.derivatives import (
    RELU,
    Saved,
    gradients,
    read_by_gradients,
    saved_for,
)
from layoutbridge.problem.problem import Form, operand_names

_is_simple = frozenset({"like", "stream", "scale_a", "scale_b"}).isdisjoint


def plain_product(form: Form, operands: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """The result, or ``None`` if the call needs the general path."""
    for x in operands:
        if type(x) not in PLAIN_TYPES:
            return None
    given, request = options, DEFAULTS
    if options and not (
        _is_simple(options)
        and all(
            x is None or type(x) in PLAIN_TYPES for x in (options.get("c"), options.get("bias"))
        )
    ):
        return None
    if autocast_active():
        operands, given = autocast.narrowed(form, operands, options)
    if given:
        request = read_options(given, False)
    extras = request.extras
    if not any(map(has_derivative, operands + extras)):
        return dispatch.call(form, operands, None, request)
    if (activation := request.choices.settings.activation) in (None, RELU):
        return _Plain.apply((form, request, tuple(given)), *operands, *extras)
    before = plain_product(form, operands, {**given, "activation": None})
    # The general path words the refusal of a complex result.
    return None if before.is_complex() else native.OPERATIONS.activate(activation, before)


class _Plain(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: tuple[Form, Request, tuple[str, ...]], *tensors: Any) -> Any:
        form, request, given = call
        count, needed = len(tensors) - len(request.extras), ctx.needs_input_grad[1:]
        result = dispatch.call(form, tensors[:count], None, request)
        layouts = tuple([(x.shape, x.stride(), x.dtype) for x in tensors])
        ctx.call = form, request.choices, request.scalars, given, layouts, needed
        activation = request.choices.settings.activation
        ctx.save_for_backward(*read_by_gradients(tensors, count, needed, activation, result))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return None, *gradients(_saved(*ctx.call), ctx.saved_tensors, grad)


@lru_cache(maxsize=1024)
def _saved(
    form: Form,
    choices: Choices,
    scalars: tuple[complex, ...],
    given: tuple[str, ...],
    layouts: tuple[Any, ...],
    needed: tuple[bool, ...],
) -> Saved:
    specs = [TensorSpec(tuple(shape), strides, dtype_of(x), CPU) for shape, strides, x in layouts]
    names = operand_names(form, len(specs) - len(choices.extras)) + choices.extras
    named = dict(zip(names, specs, strict=True))
    arguments = Arguments(form, named, Request(choices, scalars), given)
    expression, _ = expression_of(arguments, lambda x: (x.shape, x.dtype), "torch")
    return saved_for(expression, specs, needed)
