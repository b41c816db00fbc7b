"""An expression as a JAX primitive, for ``jit``, ``grad``, ``vmap`` and ``shard_map``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from layoutbridge.core import dtypes
from layoutbridge.core.layout import CPU
from layoutbridge.errors import ExchangeError
from layoutbridge.integrations.arguments import outline_of
from layoutbridge.integrations.expression import Expression
from layoutbridge.integrations.jax import native
from layoutbridge.integrations.jax.lowering import lower
from layoutbridge.integrations.pairs import in_stages, intermediate_type, stages_to_keep
from layoutbridge.integrations.transforms import (
    adjoint,
    batch,
    differentiable,
    linear_part,
    spread,
)

contract_p = Primitive("layoutbridge_contract")


def bind(expression: Expression, tensors: Sequence[Any]) -> Any:
    types = [*map(jax.typeof, tensors)]
    # With explicit mesh axes a sharding is part of a type, and JAX's own rules must give it.
    if expression.may_delegate and any(any(x.sharding.spec) for x in types):
        return native.composed(expression, *tensors)
    # Under shard_map this cast is what sums the gradient of a replicated operand over the mesh.
    varying = [x.manual_axis_type.varying for x in types]
    axes = frozenset().union(*varying)
    tensors = [
        jax.lax.pcast(x, tuple(axes - own), to="varying") if axes - own else x
        for x, own in zip(tensors, varying, strict=True)
    ]
    return contract_p.bind(*tensors, expression=expression)


@lru_cache(maxsize=256)
def _jitted(expression: Expression) -> Any:
    return jax.jit(partial(contract_p.bind, expression=expression))


def _run(*tensors: Any, expression: Expression) -> Any:
    with jax.disable_jit(False):
        return _jitted(expression)(*tensors)


def _result_type(*tensors: Any, expression: Expression) -> Any:
    shape, first = expression.shape(tensors), tensors[0]
    sharding = first.sharding.update(spec=jax.P(*[None] * len(shape)))
    return first.update(shape, dtypes.to_numpy(expression.dtype), False, sharding=sharding)


def _jvp(tensors: Sequence[Any], tangents: Sequence[Any], *, expression: Expression) -> Any:
    if expression.dtype.is_exact:
        result = bind(expression, tensors)
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    moving = {
        slot: tangent
        for slot, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    if both := _jvp_in_stages(expression, tensors, moving):
        return both
    result = bind(expression.without("activation"), tensors)
    expression = differentiable(expression, tensors)
    split, terms = len(expression.inputs), []
    factors = {slot: tangent for slot, tangent in moving.items() if slot < split}
    if both := _jvp_in_stages(linear_part(expression), tensors[:split], factors):
        terms, moving = [both[1]], {slot: moving[slot] for slot in moving if slot >= split}
    for slot, tangent in moving.items():
        if slot < split:
            operands = (*tensors[:slot], tangent, *tensors[slot + 1 : split])
            terms.append(bind(linear_part(expression), operands))
        elif scale := expression.addend_scale(slot):
            terms.append(jnp.broadcast_to(tangent.astype(result.dtype) * scale, result.shape))
    change = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)
    if expression.activation is None:
        return result, change
    return jax.jvp(partial(native.activate, expression.activation), (result,), (change,))


def _jvp_in_stages(expression: Expression, tensors: Sequence[Any], moving: dict[int, Any]) -> Any:
    """As pairs, the derivatives by several operands share their intermediates."""
    operands = tensors[: len(expression.inputs)]
    if len(operands) < 3 or sum(slot < expression.linear_slots for slot in moving) < 2:
        return None
    shapes = [tuple(n if isinstance(n, int) else 2 for n in x.shape) for x in operands]
    wide = native.representable(intermediate_type(expression, [outline_of(x)[1] for x in operands]))
    # A trace does not know its device.
    device = "cuda:0" if jax.default_backend() == "gpu" else CPU
    if not (stages := stages_to_keep(expression, shapes, wide, device)):
        return None

    def staged(changed: dict[int, Any]) -> Any:
        return in_stages(stages, [changed.get(i, x) for i, x in enumerate(tensors)], bind)

    return jax.jvp(staged, ({slot: tensors[slot] for slot in moving},), (moving,))


def _transpose(cotangent: Any, *tensors: Any, expression: Expression) -> list[Any]:
    avals = [x.aval if ad.is_undefined_primal(x) else x for x in tensors]
    expression = differentiable(expression, avals)
    slot, *more = (i for i, x in enumerate(tensors) if ad.is_undefined_primal(x))
    if more or expression.extras or expression.activation:
        raise ExchangeError("Only a product that is linear in one operand can be transposed.")
    cotangents: list[Any] = [None] * len(tensors)
    if not isinstance(cotangent, ad.Zero):
        wanted, labels = avals[slot], expression.inputs[slot]
        types = tuple(outline_of(x)[1] for x in avals)
        step = adjoint(expression, slot, labels, types)
        step = step._replace(dtype=native.representable(step.dtype))
        value = bind(step, (cotangent, *tensors[:slot], *tensors[slot + 1 :]))
        value = spread(value, step.output, labels, wanted.shape, jnp, jnp.arange)
        cotangents[slot] = (value if types[slot].kind == "c" else value.real).astype(wanted.dtype)
    return cotangents


def _vmap(tensors: Sequence[Any], mapped: Sequence[int | None], *, expression: Expression) -> Any:
    return bind(*batch(expression, tensors, mapped, jnp)), 0


contract_p.def_impl(_run)
contract_p.def_abstract_eval(_result_type)
ad.primitive_jvps[contract_p] = _jvp
ad.primitive_transposes[contract_p] = _transpose
batching.primitive_batchers[contract_p] = _vmap
# A cached lowering becomes a function of its own, and cannot see what made its operands.
mlir.register_lowering(contract_p, lower, cacheable=False)
