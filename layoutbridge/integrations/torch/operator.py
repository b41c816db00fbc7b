"""A product as a torch operator, with its derivatives and its rule for ``vmap``."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad

from layoutbridge.calls import scopes
from layoutbridge.core import dtypes
from layoutbridge.errors import OptionError
from layoutbridge.exchange.torch.adapter import dtype_of, modes_active
from layoutbridge.integrations.product import Product, adjoint, batch, run, spread

transforms_active = torch._C._are_functorch_transforms_active
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def evaluate(product: Product, tensors: Sequence[Any]) -> Any:
    """Compute a product by the cheapest means that torch can follow."""
    if transforms_active():
        return _Transformable.apply(product, *tensors)
    # An operator cannot carry a forward-mode derivative, and costs more than a function does.
    if forward_ad._current_level >= 0:
        return _Differentiable.apply(product, *tensors)
    if not _is_memory(tensors):
        return CONTRACT(list(tensors), len(product.inputs), encode(product))
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return _Differentiable.apply(product, *tensors)
    return run(product, tensors, detached=product.derived)


def _is_memory(tensors: Sequence[Any]) -> bool:
    for x in tensors:
        if type(x).__torch_dispatch__ is not _PLAIN_DISPATCH:
            return False
    return not (modes_active() or torch._C._is_tracing())


def _forward(product: Product, *tensors: Any) -> Any:
    if _is_memory(tensors):
        return run(product, tensors, detached=product.derived)
    return CONTRACT(list(tensors), len(product.inputs), encode(product))


def activate(activation: str | None, x: Any) -> Any:
    if activation == "gelu":
        return torch.nn.functional.gelu(x, approximate="tanh")
    return x if activation is None else x.relu()


def _save(ctx: Any, product: Product, tensors: Sequence[Any], needed: Any, result: Any) -> None:
    """Keep only what a derivative will read, so that the rest may be freed or overwritten."""
    product = product.scales_as_operands()
    activation, split = product.activation, len(product.inputs)
    ctx.product, ctx.shapes = product, [x.shape for x in tensors]
    ctx.types = tuple(dtype_of(x.dtype) for x in tensors)
    ctx.orders = [_memory_order(*pair) for pair in zip(product.inputs, tensors, strict=False)]
    wanted = sum(needed[:split])
    kept = [
        x if activation == "gelu" or (slot < split and wanted > needed[slot]) else None
        for slot, x in enumerate(tensors)
    ]
    last = result if activation == "relu" else None
    ctx.save_for_backward(*kept, last)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*tensors, last)


def _memory_order(labels: str, x: Any) -> str:
    """A gradient that is laid out as its operand needs no copy to pass back through a view."""
    strides = x.stride()
    if x.is_contiguous() or 0 in strides:
        return labels
    return "".join(labels[i] for i in sorted(range(len(labels)), key=lambda i: -strides[i]))


def _through_activation(product: Product, saved: Sequence[Any], change: Any) -> Any:
    *tensors, result = saved
    if product.activation == "gelu":
        before = evaluate(product.without("activation"), tensors)
        return torch.ops.aten.gelu_backward(change, before, approximate="tanh")
    return change if result is None else torch.ops.aten.threshold_backward(change, result, 0)


def _gradients(ctx: Any, needed: Sequence[bool], grad: Any) -> list[Any]:
    product, saved = ctx.product, ctx.saved_tensors
    split, gradients = len(product.inputs), [None] * len(needed)
    grad = _through_activation(product, saved, grad)
    for slot, shape in enumerate(ctx.shapes):
        if not needed[slot]:
            continue
        if slot < split:
            step = adjoint(product, slot, ctx.orders[slot], ctx.types[:split])
            others = [*saved[:slot], *saved[slot + 1 : split]]
            if step.dtype.kind == "c":
                step = step._replace(alpha=step.alpha.conjugate())
                others = [x.conj() for x in others]
            value, arange = evaluate(step, (grad, *others)), partial(_count, grad)
            value = spread(value, step.output, product.inputs[slot], shape, torch, arange)
        else:
            value = _scaled(grad.sum_to_size(shape), product.addend_scale(slot).conjugate())
        gradients[slot] = value if ctx.types[slot].kind == "c" else value.real
    return gradients


def _count(like: Any, length: int) -> Any:
    """Unlike ``arange``, this gives a tensor of the same kind as ``like``, such as a DTensor."""
    return like.new_ones(length, dtype=torch.int64).cumsum(0)


def _scaled(x: Any, scale: complex) -> Any:
    return x if scale == 1 else x * scale if scale else torch.zeros_like(x)


def _tangent(ctx: Any, _: None, *tangents: Any) -> Any:
    product, saved = ctx.product, ctx.saved_tensors
    split, terms = len(product.inputs), []
    for slot, tangent in enumerate(tangents):
        if tangent is None:
            continue
        if slot < split:
            terms.append(
                evaluate(product.bare(), (*saved[:slot], tangent, *saved[slot + 1 : split]))
            )
        else:
            term = tangent.to(getattr(torch, product.dtype)).expand(product.shape(saved))
            terms.append(_scaled(term, product.addend_scale(slot)).contiguous())
    return _through_activation(product, saved, sum(terms[1:], terms[0]))


def _backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad[1:]
    return None, *([None] * len(needed) if grad is None else _gradients(ctx, needed, grad))


def _vmap(product: Product, tensors: Sequence[Any], mapped: Sequence[int | None]) -> Any:
    return evaluate(*batch(product, tensors, mapped, torch)), 0


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, product: Product, *tensors: Any) -> Any:
        result = _forward(product, *tensors)
        _save(ctx, product, tensors, ctx.needs_input_grad[1:], result)
        ctx.set_materialize_grads(False)
        return result

    backward = staticmethod(_backward)
    jvp = staticmethod(_tangent)


class _Transformable(_Differentiable):
    """The same in the form that ``torch.func`` needs, which costs much more on each call."""

    forward = staticmethod(_forward)  # type: ignore[assignment]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:], ctx.needs_input_grad[1:], output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def vmap(info: Any, mapped: Sequence[int | None], product: Product, *tensors: Any) -> Any:
        return _vmap(product, tensors, mapped[1:])


@lru_cache(maxsize=1024)
def encode(product: Product) -> str:
    """An operator's arguments must be of torch's types, so a product travels as text."""
    return json.dumps(product[:-1], default=lambda z: [z.real, z.imag], separators=(",", ":"))


@lru_cache(maxsize=1024)
def decode(text: str) -> Product:
    inputs, output, dtype, *factors, extras, options, zero, derived = json.loads(text)
    alpha, beta = (complex(*x) if isinstance(x, list) else x for x in factors)
    rest = tuple(extras), tuple(map(tuple, options)), zero, derived
    return Product(tuple(inputs), output, dtypes.named(dtype), alpha, beta, *rest)


def _with_defaults(product: Product) -> Product:
    defaults = dict(scopes.current_defaults())
    if not defaults or product.derived:
        return product
    fixed = {"dtype": product.dtype, "like": "torch", "stream": None}
    for name, value in fixed.items():
        if (asked := defaults.pop(name, None)) is not None and str(value) not in str(asked).lower():
            raise OptionError(
                f"lb.options({name}={asked!r}) cannot change a compiled or distributed call. "
                "Pass the option to the call itself."
            )
    return product._replace(options=tuple((defaults | dict(product.options)).items()))


def _contract(tensors: list[Any], operands: int, text: str) -> Any:
    product = _with_defaults(decode(text))
    return run(product, tensors, detached=product.derived)


def _contract_into(tensors: list[Any], out: Any, operands: int, text: str) -> None:
    run(_with_defaults(decode(text)), tensors, out)


def _fake(tensors: list[Any], operands: int, text: str) -> Any:
    product = decode(text)
    return tensors[0].new_empty(product.shape(tensors), dtype=getattr(torch, product.dtype))


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, _, text = inputs
    ctx.needed = [x.requires_grad for x in tensors]
    _save(ctx, decode(text), tensors, ctx.needed, output)


_LIBRARY = torch.library.Library("layoutbridge", "DEF")
# DTensor tells calls apart only by the arguments from the first integer on, hence `operands`.
_LIBRARY.define(
    "contract(Tensor[] tensors, int operands, str product) -> Tensor",
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)
_LIBRARY.define(
    "contract_into(Tensor[] tensors, Tensor(a!) out, int operands, str product) -> ()",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
CONTRACT = torch.ops.layoutbridge.contract.default
CONTRACT_INTO = torch.ops.layoutbridge.contract_into.default

_LIBRARY.impl(CONTRACT, _contract, "CompositeExplicitAutograd")
_LIBRARY.impl(CONTRACT_INTO, _contract_into, "CompositeExplicitAutograd")
# Plans read conjugated and negated views in place, where torch would first copy them.
_LIBRARY.impl(CONTRACT, torch.library.fallthrough_kernel, "Conjugate")
_LIBRARY.impl(CONTRACT, torch.library.fallthrough_kernel, "Negative")
torch.library.register_fake(CONTRACT, _fake, lib=_LIBRARY)
torch.library.register_fake(CONTRACT_INTO, lambda *_: None, lib=_LIBRARY)
torch.library.register_autograd(
    CONTRACT,
    lambda ctx, grad: (_gradients(ctx, ctx.needed, grad), None, None),
    setup_context=_setup_operator,
    lib=_LIBRARY,
)
torch.library.register_vmap(
    CONTRACT,
    lambda info, mapped, tensors, _, text: _vmap(decode(text), tensors, mapped[0]),
    lib=_LIBRARY,
)
