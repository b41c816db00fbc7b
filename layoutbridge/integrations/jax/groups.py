"""Grouped products under JAX's transformations, and with its promotion of types."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from layoutbridge.calls import scopes
from layoutbridge.calls.reading import home_of
from layoutbridge.core import dtypes
from layoutbridge.core.layout import CPU
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.jax.adapter import ADAPTER, promotion, require_representable
from layoutbridge.exchange.registry import adapter_of
from layoutbridge.groups import lists, ragged, values
from layoutbridge.groups.problem import grouping_in
from layoutbridge.integrations.arguments import outline_of, require_new_result
from layoutbridge.integrations.groups import (
    Bare,
    adjoint,
    arguments_of,
    checked,
    evaluate,
    one_by_one,
)
from layoutbridge.integrations.jax import lowering, native
from layoutbridge.integrations.jax.call import _snapshot
from layoutbridge.planning.groups import Grouping

grouped_p = Primitive("layoutbridge_grouped")
_Tracer = jax.core.Tracer
# The terms of a sum are cut: a's last axis and b's first.
_BY_TERMS = jax.lax.RaggedDotDimensionNumbers((((1,), (0,)), ((), ())), (1,), ())


def call(gathers: bool, a: Any, b: Any, groups: Any, out: Any, options: Any) -> Any:
    options = scopes.with_defaults(options)
    if not any(isinstance(x, _Tracer) for x in (a, b, groups, out, *options.values())):
        request = ragged.request_of(options, out is not None)
        choices = request.choices
        if out is None and (choices.like or home_of([adapter_of(a), adapter_of(b)])) is ADAPTER:
            settings = choices.settings._replace(promoted=promotion((a, b))[0])
            choices = choices._replace(settings=settings)
        request = request._replace(choices=choices)
        return ragged.call(gathers, a, b, groups, out, request, scopes.observer())
    arguments = arguments_of(a, b, out, options)
    named, request, name = arguments.tensors, arguments.request, "index" if gathers else "sizes"
    require_new_result("jax", "JAX is tracing this call, and could not follow it", out, request)
    named |= {key: _snapshot(key, x) for key, x in named.items() if not isinstance(x, jax.Array)}
    known = None if isinstance(groups, _Tracer) else values.on_host(name, groups)
    if known is not None or not isinstance(groups, jax.Array):
        groups = _snapshot(name, groups if known is None else known)
    settings = request.choices.settings._replace(rules="jax", promoted=promotion((a, b))[0])
    outlines = {key: outline_of(x) for key, x in named.items()}
    problem = checked(gathers, outlines, outline_of(groups), settings)
    require_representable(problem.out.dtype)
    if known is not None:
        values.require_in_range(grouping_in(problem), known, problem.equation.extents)
    return evaluate(_bind, problem, arguments, groups, options, None)


def call_lists(a: list[Any], b: list[Any], outs: list[Any] | None, options: Any) -> list[Any]:
    traced = any(isinstance(x, _Tracer) for x in (*a, *b, *(outs or ())))
    return (one_by_one if traced else lists.on_memory)(a, b, outs, options)


def _bind(bare: Bare, *tensors: Any) -> Any:
    # Under shard_map this cast is what sums the gradient of a replicated operand over the mesh.
    varying = [jax.typeof(x).manual_axis_type.varying for x in tensors]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    cast = [
        jax.lax.pcast(x, m, to="varying") if m else x for x, m in zip(tensors, missing, strict=True)
    ]
    return grouped_p.bind(*cast, bare=bare._replace(dtype=native.representable(bare.dtype)))


@lru_cache(maxsize=256)
def _jitted(bare: Bare) -> Any:
    return jax.jit(partial(grouped_p.bind, bare=bare))


def _run(*tensors: Any, bare: Bare) -> Any:
    with jax.disable_jit(False):
        return _jitted(bare)(*tensors)


def _result_type(a: Any, b: Any, groups: Any, *, bare: Bare) -> Any:
    shape = bare.shape(a, b, groups)
    sharding = a.sharding.update(spec=jax.P(*[None] * len(shape)))
    return a.update(shape, dtypes.to_numpy(bare.dtype), False, sharding=sharding)


def _jvp(tensors: Sequence[Any], tangents: Sequence[Any], *, bare: Bare) -> Any:
    (a, b, groups), result = tensors, _bind(bare, *tensors)
    terms = [
        _bind(bare, *pair, groups)
        for change, pair in zip(tangents, ((tangents[0], b), (a, tangents[1])), strict=False)
        if not (isinstance(change, ad.Zero) or change.dtype == jax.dtypes.float0)
    ]
    if not terms or bare.dtype.is_exact:
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, sum(terms[1:], terms[0])


def _transpose(cotangent: Any, a: Any, b: Any, groups: Any, *, bare: Bare) -> list[Any]:
    slot, cotangents = int(ad.is_undefined_primal(b)), list[Any]([None] * 3)
    wanted, other = (b, a) if slot else (a, b)
    if ad.is_undefined_primal(other):
        raise ExchangeError("Only a product that is linear in one operand can be transposed.")
    if not isinstance(cotangent, ad.Zero):
        types = outline_of(wanted.aval)[1], outline_of(other)[1]
        sort = partial(_sorted, count=wanted.aval.shape[0])
        value = adjoint(_bind, bare, slot, other, cotangent, groups, types, sort)
        cotangents[slot] = (value if types[0].kind == "c" else value.real).astype(wanted.aval.dtype)
    return cotangents


def _sorted(index: Any, count: int) -> tuple[Any, Any]:
    """Rows with a bad index come last, and belong to no group."""
    keys = jnp.where((index < 0) | (index.astype(int) >= count), count, index.astype(int))
    return keys.argsort(stable=True), jnp.bincount(keys, length=count)


def _vmap(tensors: Sequence[Any], mapped: Sequence[int | None], *, bare: Bare) -> Any:
    moved = {
        i: jnp.moveaxis(tensors[i], axis, 0) for i, axis in enumerate(mapped) if axis is not None
    }

    def one(parts: dict[int, Any]) -> Any:
        return _bind(bare, *(parts.get(i, x) for i, x in enumerate(tensors)))

    return jax.lax.map(one, moved), 0


def _native(bare: Bare, a: Any, b: Any, groups: Any) -> Any:
    """JAX's own product, for a program that can hold no callback."""
    work = dtypes.promote(bare.dtype, outline_of(a)[1], outline_of(b)[1]).accumulator
    a, b = (x.astype(dtypes.to_numpy(native.representable(work))) for x in (a, b))
    if bare.grouping is Grouping.TERMS:
        total = jax.lax.ragged_dot_general(a, b, groups.astype("int32"), _BY_TERMS, "highest")
    elif bare.gathers:
        order, sizes = _sorted(groups, len(b))
        total = jax.lax.ragged_dot(a[order], b, sizes.astype("int32"), "highest")[order.argsort()]
    else:
        total = jax.lax.ragged_dot(a, b, groups.astype("int32"), "highest")
    return total.astype(dtypes.to_numpy(bare.dtype))


def _on_buffers(bare: Bare, orders: Sequence[Any], tensors: tuple[Any, ...], out: Any) -> None:
    for x, order in zip(tensors, orders, strict=True):
        shape, strides = (tuple([part[axis] for axis in order]) for part in x.spec.layout)
        x.spec = x.spec._replace(shape=shape, strides=strides)
    observe = scopes.observer(detached=True) if scopes.OPEN_TRACES else None
    ragged.call(bare.gathers, *tensors, out, bare.request(has_out=True), observe)  # type: ignore[call-arg]


def _lower(context: Any, *given: Any, bare: Bare) -> Any:
    module, platform = context.module_context, context.module_context.platforms[0]
    elsewhere = module.lowering_parameters.for_export or platform not in (CPU, "cuda")
    if elsewhere or lowering._is_sharded(module.axis_context):
        return mlir.lower_fun(partial(_native, bare), multiple_results=False)(context, *given)
    # XLA would copy a transposed operand, so the callback transposes its layout instead.
    operands, types, orders = list(given), list(context.avals_in), []
    for slot, aval in enumerate(context.avals_in):
        order = [*range(aval.ndim)]
        while getattr(maker := operands[slot].owner, "name", None) == "stablehlo.transpose":
            permutation = list(maker.attributes["permutation"])
            order, operands[slot] = [permutation[axis] for axis in order], maker.operands[0]
        types[slot] = aval.update(tuple(aval.shape[order.index(axis)] for axis in range(aval.ndim)))
        orders.append(order)
    if platform == CPU:
        lowering._finish_before_exit()
    (result,) = context.avals_out
    shape = jax.ShapeDtypeStruct(result.shape, result.dtype)
    callback = buffer_callback(lowering.borrowing(partial(_on_buffers, bare, orders)), shape)
    return mlir.lower_fun(callback, multiple_results=False)(
        context.replace(avals_in=types), *operands
    )


grouped_p.def_impl(_run)
grouped_p.def_abstract_eval(_result_type)
ad.primitive_jvps[grouped_p] = _jvp
ad.primitive_transposes[grouped_p] = _transpose
batching.primitive_batchers[grouped_p] = _vmap
mlir.register_lowering(grouped_p, _lower, cacheable=False)
