"""A call that we have taken, in torch's autograd and its profiler.

Each gradient is a ``torch.einsum``. So it can be differentiated again, waits for no compiler, and
is taken or declined as the program's own calls are.
"""

from __future__ import annotations

from typing import Any

import torch

from layoutbridge.exchange.torch.private import profiling
from layoutbridge.integrations.accelerate.calls import Call, Function, Outline, Run, Tensors


class _Unsuitable(Exception):
    """The plan cannot run on these tensors after all."""


def profiled(run: Run, function: Function) -> Run:
    label = f"layoutbridge::{function.name.rpartition('.')[2]}"

    def labelled(tensors: Tensors, out: Any) -> Any:
        if not profiling():
            return run(tensors, out)
        with torch.profiler.record_function(label):
            return run(tensors, out)

    return labelled


def differentiable(run: Run, call: Call, outline: Outline) -> Run:
    needs, count = call.needs_gradients, len(call.factors)
    read = [i for i in range(count) if any(needs[j] for j in range(count) if j != i)]
    # Where torch would keep a copy, the program is free to change the operand before backward.
    cloned = [i for i in read if not outline.saved[i]]

    def recorded(tensors: Tensors, out: Any) -> Any:
        copies = [tensors[i].clone() for i in cloned]
        try:
            return AcceleratedProduct.apply((run, call, read, cloned), *tensors, *copies)
        except _Unsuitable:
            return None

    return recorded


class AcceleratedProduct(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, product: Any, *tensors: Any) -> Any:
        run, ctx.call, ctx.read, cloned = product
        count = len(ctx.call.specs)
        if (result := run(tensors[:count], None)) is None:
            raise _Unsuitable
        copies = dict(zip(cloned, tensors[count:], strict=True))
        ctx.save_for_backward(*[copies.get(i, tensors[i]) for i in ctx.read])
        ctx.copies = len(copies)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        call: Call = ctx.call
        inputs, output, _ = call.equation
        saved = dict(zip(ctx.read, ctx.saved_tensors, strict=True))
        factors = {i: _stepped(x.conj(), inputs[i]) for i, x in saved.items()}
        gradients: list[Any] = [None] * (len(call.specs) + ctx.copies)
        for i, spec in enumerate(call.specs):
            if not ctx.needs_input_grad[i + 1]:
                continue
            if i >= len(inputs):
                gradients[i] = grad.sum_to_size(spec.shape)
                continue
            others = [_stepped(grad, output), *(factors[j] for j in factors if j != i)]
            try:
                gradients[i] = _gradient(others, inputs[i], spec.shape, spec.strides)
            except RuntimeError:
                # The batches of ``is_grads_batched`` and ``vectorize`` have no einsum.
                gradients[i] = _torchs_gradient(call, saved, i, grad)
        return None, *gradients


def _torchs_gradient(call: Call, saved: dict[int, Any], i: int, grad: Any) -> Any:
    """A product is linear in each operand, so zeros can stand for that one and for a bias."""
    options, keeps = {"dtype": grad.dtype, "device": grad.device}, torch.is_grad_enabled()
    tensors = [
        saved[j] if j != i and j in saved else torch.zeros(x.shape, requires_grad=j == i, **options)
        for j, x in enumerate(call.specs)
    ]
    with torch.enable_grad():
        result = call.function.repeat(call, tensors, None)
    return torch.autograd.grad(result, tensors[i], grad, create_graph=keeps)[0]


def _stepped(x: Any, modes: tuple[int, ...]) -> tuple[Any, list[int]]:
    """Without its axes of extent 1, which may stand for longer ones."""
    kept = [mode for mode, extent in zip(modes, x.shape, strict=True) if extent > 1]
    return x if len(kept) == len(modes) else x.squeeze(), kept


def _gradient(others: list[tuple[Any, list[int]]], modes: Any, shape: Any, strides: Any) -> Any:
    """It is contiguous, or like torch's, column-major for such a matrix. Programs rely on that."""
    if len(shape) == 2 and min(shape) > 1 and strides == (1, shape[0]):
        return _gradient(others, modes[::-1], shape[::-1], strides[::-1]).T
    known = {mode for _, labels in others for mode in labels}
    kept = [mode for mode, n in zip(modes, shape, strict=True) if n > 1 and mode in known]
    # torch puts the first factor's own axes first, and the right order spares a copy.
    own = [mode for mode in kept if not all(mode in labels for _, labels in others)]
    others.sort(key=lambda other: bool(own) and own[0] not in other[1])
    total = torch.einsum(*[x for other in others for x in other], kept).contiguous()
    if len(kept) == len(shape):
        return total
    lengths = [n if mode in kept else 1 for mode, n in zip(modes, shape, strict=True)]
    return total.view(lengths).expand(shape).contiguous()
