"""A product as a JAX primitive, for ``jit``, ``grad``, ``vmap`` and ``shard_map``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from layoutbridge.calls import scopes
from layoutbridge.calls.integration import Integration
from layoutbridge.calls.tracing import call_site
from layoutbridge.core import dtypes
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.jax.adapter import require_representable
from layoutbridge.integrations.jax.lowering import lower
from layoutbridge.integrations.product import (
    Product,
    adjoint,
    batch,
    outline_of,
    product_of,
    read_call,
    require_new_result,
    shared,
    spread,
)
from layoutbridge.problem.problem import Form

_ACTIVATIONS = {"relu": jax.nn.relu, "gelu": partial(jax.nn.gelu, approximate=True)}

contract_p = Primitive("layoutbridge_contract")


def claims(tensors: Sequence[Any]) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in tensors)


def call(form: Form, operands: tuple[Any, ...], out: Any, given: Mapping[str, Any]) -> Any:
    options = scopes.with_defaults(given)
    form, named, request = read_call(form, operands, options, out is not None)
    require_new_result("jax", "JAX is tracing this call, and could not follow it", out, request)
    named = {name: _as_jax(name, x) for name, x in named.items()}
    # A weak type, such as a Python number's, takes the width of the other operands.
    factors = {name: x for name, x in named.items() if name not in request.choices.extras}
    for name, x in factors.items():
        if jax.typeof(x).weak_type:
            named[name] = x.astype(jnp.result_type(*factors.values()))
    product, tensors = product_of(form, named, outline_of, request, options)
    require_representable(product.dtype)
    return _bind(product._replace(site=call_site()), tensors)


def _as_jax(name: str, x: Any) -> Any:
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, np.ndarray | np.generic):
        # A constant goes to whichever device runs the program. Reading it refuses a mask.
        x = shared(name, x, "numpy")
        require_representable(outline_of(x)[1])
        return jnp.asarray(x)
    with jax.ensure_compile_time_eval():
        return shared(name, x, "jax")


def _varying(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def _bind(product: Product, tensors: Sequence[Any]) -> Any:
    # Under shard_map this cast is what sums the gradient of a replicated operand over the mesh.
    axes = frozenset().union(*map(_varying, tensors))
    tensors = [
        jax.lax.pcast(x, tuple(missing), to="varying") if (missing := axes - _varying(x)) else x
        for x in tensors
    ]
    return contract_p.bind(*tensors, product=product)


@lru_cache(maxsize=256)
def _jitted(product: Product) -> Any:
    return jax.jit(partial(contract_p.bind, product=product))


def _run(*tensors: Any, product: Product) -> Any:
    with jax.disable_jit(False):
        return _jitted(product)(*tensors)


def _result_type(*tensors: Any, product: Product) -> Any:
    shape, first = product.shape(tensors), tensors[0]
    sharding = first.sharding.update(spec=jax.P(*[None] * len(shape)))
    return first.update(shape, dtypes.to_numpy(product.dtype), False, sharding=sharding)


def _jvp(tensors: Sequence[Any], tangents: Sequence[Any], *, product: Product) -> Any:
    result = _bind(
        product.without("activation") if not product.dtype.is_exact else product, tensors
    )
    product = product.scales_as_operands()
    split, terms = len(product.inputs), []
    for slot, tangent in enumerate(tangents):
        if isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0:
            continue
        if slot < split:
            operands = (*tensors[:slot], tangent, *tensors[slot + 1 : split])
            terms.append(_bind(product.bare(), operands))
        elif scale := product.addend_scale(slot):
            terms.append(jnp.broadcast_to(tangent.astype(result.dtype) * scale, result.shape))
    if product.dtype.is_exact:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    change = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)
    if product.activation is None:
        return result, change
    return jax.jvp(_ACTIVATIONS[product.activation], (result,), (change,))


def _transpose(cotangent: Any, *tensors: Any, product: Product) -> list[Any]:
    product = product.scales_as_operands()
    slot, *more = (i for i, x in enumerate(tensors) if ad.is_undefined_primal(x))
    if more or product.extras or product.activation:
        raise ExchangeError("Only a product that is linear in one operand can be transposed.")
    cotangents: list[Any] = [None] * len(tensors)
    if not isinstance(cotangent, ad.Zero):
        wanted, labels = tensors[slot].aval, product.inputs[slot]
        types = tuple(outline_of(wanted if i == slot else x)[1] for i, x in enumerate(tensors))
        step = adjoint(product, slot, labels, types)
        value = _bind(step, (cotangent, *tensors[:slot], *tensors[slot + 1 :]))
        value = spread(value, step.output, labels, wanted.shape, jnp, jnp.arange)
        cotangents[slot] = (value if types[slot].kind == "c" else value.real).astype(wanted.dtype)
    return cotangents


def _vmap(tensors: Sequence[Any], mapped: Sequence[int | None], *, product: Product) -> Any:
    return _bind(*batch(product, tensors, mapped, jnp)), 0


contract_p.def_impl(_run)
contract_p.def_abstract_eval(_result_type)
ad.primitive_jvps[contract_p] = _jvp
ad.primitive_transposes[contract_p] = _transpose
batching.primitive_batchers[contract_p] = _vmap
# A cached lowering becomes a function of its own, and cannot see what made its operands.
mlir.register_lowering(contract_p, lower, cacheable=False)


class _Jax(Integration):
    intercepts = staticmethod(claims)
    call = staticmethod(call)  # type: ignore[assignment]


INTEGRATION = _Jax()
