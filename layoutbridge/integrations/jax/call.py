"""A call on JAX arrays that are traced, or whose types JAX would promote in its own way."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layoutbridge.calls import dispatch, scopes
from layoutbridge.calls.options import Request
from layoutbridge.calls.reading import home_of
from layoutbridge.calls.scalar_operands import read_call
from layoutbridge.calls.tracing import call_site
from layoutbridge.core import dtypes
from layoutbridge.errors import CopyRequiredError
from layoutbridge.exchange.jax.adapter import ADAPTER, promotion, require_representable
from layoutbridge.exchange.jax.private import weakly_typed
from layoutbridge.exchange.registry import adapter_of
from layoutbridge.integrations.arguments import (
    converted,
    expression_of,
    outline_of,
    read_arguments,
    require_new_result,
)
from layoutbridge.integrations.jax.primitive import bind
from layoutbridge.problem.problem import Form

_Tracer = jax.core.Tracer


def call(form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]) -> Any:
    options = scopes.with_defaults(options)
    values = (*operands, out, *[options[name] for name in options if name != "like"])
    compute = _traced if any(isinstance(x, _Tracer) for x in values) else _on_memory
    return compute(form, operands, out, options)


def _on_memory(form: Form, given: tuple[Any, ...], out: Any, options: Mapping[str, Any]) -> Any:
    form, operands, request = read_call(form, given, options, out is not None)
    choices, is_weak = request.choices, False
    if out is None and (choices.like or home_of([*map(adapter_of, operands)])) is ADAPTER:
        promoted, is_weak = promotion(given)
        choices = choices._replace(settings=choices.settings._replace(promoted=promoted))
        request = request._replace(choices=choices)
    result = dispatch.call(form, operands, out, request, scopes.observer())
    return _with_weakness(result, is_weak, request)


def _traced(form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]) -> Any:
    arguments = read_arguments(form, operands, out, options)
    named, request, copied = arguments.tensors, arguments.request, {}
    require_new_result("jax", "JAX is tracing this call, and could not follow it", out, request)
    promoted, is_weak = promotion(operands)
    for name, x in named.items():
        if not isinstance(x, jax.Array):
            named[name] = _snapshot(name, x)
            # Under jit it is a constant of the program, which no run copies again.
            if not _is_compiling():
                copied[name] = "JAX may read it later, and would not notice a change to it"
        elif promoted and x.weak_type and name not in request.choices.extras:
            named[name] = x.astype(dtypes.to_numpy(promoted))
    if copied and not request.choices.settings.copy:
        name, reason = copied.popitem()
        raise CopyRequiredError(f"copy=False forbids a copy of {name}: {reason}. Pass a JAX array.")
    expression, tensors = expression_of(arguments, outline_of, "jax", promoted, copied)
    require_representable(expression.dtype)
    # A trace records only our own plans, and jit traces a function again inside one.
    may_delegate = not (expression.needs_plan or scopes.current_traces())
    expression = expression.without("order")._replace(may_delegate=may_delegate, site=call_site())
    return _with_weakness(bind(expression, tensors), is_weak, request)


def _with_weakness(result: Any, is_weak: bool, request: Request) -> Any:
    choices = request.choices
    keeps = is_weak and choices.settings.dtype is None and not choices.extras
    return weakly_typed(result) if keeps else result


def _snapshot(name: str, x: Any) -> Any:
    """A JAX array of the values that another framework's tensor has now."""
    if isinstance(x, np.ndarray | np.generic):
        # This goes to whichever device runs the program. Reading it refuses a mask.
        values = converted(name, x, "numpy", copy=None)
        return jnp.asarray(np.array(values, jax.dtypes.canonicalize_dtype(values.dtype.name)))
    with jax.ensure_compile_time_eval():
        return converted(name, x, "jax", copy=True)


def _is_compiling() -> bool:
    """Under ``jit`` even an operation on constants gives a tracer."""
    return isinstance(jax.lax.iota("int32", 1), _Tracer)
