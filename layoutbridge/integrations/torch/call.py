"""A call on torch tensors that are differentiated, autocast, traced, subclassed or distributed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function
from torch.profiler import record_function

from layoutbridge.calls import entry, scopes
from layoutbridge.calls.tracing import call_site
from layoutbridge.errors import DeviceError, DTypeError, ExchangeError
from layoutbridge.exchange.torch.adapter import dtype_of
from layoutbridge.exchange.torch.private import (
    autocast_active,
    dual_level,
    estimate,
    jit_tracing,
    modes_active,
    profiling,
    transforms_active,
)
from layoutbridge.exchange.torch.state import (
    PLAIN_TYPES,
    has_derivative,
    has_modes,
    is_distributed,
    is_subclassed,
    only_keeps_subclass,
    why_more_than_memory,
)
from layoutbridge.integrations.arguments import Outline, expression_of, read_arguments
from layoutbridge.integrations.composite import finish
from layoutbridge.integrations.expression import Expression
from layoutbridge.integrations.torch import autocast, foreign, native
from layoutbridge.integrations.torch.derivatives import evaluate, is_cheaper_whole
from layoutbridge.integrations.torch.operator import contract
from layoutbridge.integrations.torch.plain import plain_product
from layoutbridge.integrations.torch.small import small_product
from layoutbridge.problem.problem import Form

# True while torch.compile traces a call, if it will trace it again for any block of ours.
MAY_DELEGATE = ContextVar("layoutbridge may delegate", default=False)

_Compute = Callable[[Expression, Sequence[Any]], Any]
# Of this, has_torch_function asks only whether a function mode is active.
_ANY = (None,)
_Tensor, _LIVE = torch.Tensor, scopes.LIVE


def call(
    form: Form,
    operands: tuple[Any, ...],
    out: Any,
    options: Mapping[str, Any],
    profiled: bool = False,
) -> Any:
    if profiling() and not (profiled or has_modes()):
        with record_function(f"layoutbridge::{'matmul' if form is None else 'einsum'}"):
            if _is_only_profiled((*operands, out, *options.values())):
                return entry.on_memory(form, operands, out, options)
            return call(form, operands, out, options, True)
    watched = modes_active() or transforms_active() or jit_tracing()
    watched = watched or (has_torch_function(_ANY) and has_modes())
    if out is None and not (watched or _LIVE):
        if len(operands) == 2 and type(operands[0]) in PLAIN_TYPES:
            (a, b), bias = operands, options.get("bias") if options else None
            if (
                type(b) in PLAIN_TYPES
                and (not options or (len(options) == 1 and type(bias) in PLAIN_TYPES))
                and (result := small_product(form, a, b, bias)) is not None
            ):
                return result
        is_plain = dual_level() < 0 and (len(operands) < 3 or not _shares_gradients(operands))
        if is_plain and (result := plain_product(form, operands, options)) is not None:
            return result
    tensors = (*operands, out, *[options[name] for name in options if name != "like"])
    subclassed = [*filter(is_subclassed, tensors)] if has_torch_function(tensors) else ()
    if subclassed and all(map(only_keeps_subclass, subclassed)):
        # That method calls us again, with itself turned off, and gives the result its class.
        return handle_torch_function(entry.route, subclassed, form, operands, out, options)
    if out is None and autocast_active():
        operands, options = autocast.narrowed(form, operands, options)
    if watched or subclassed or any(map(why_more_than_memory, tensors)):
        return _followed(form, operands, out, options, subclassed)
    return entry.on_memory(form, operands, out, options)


def _is_only_profiled(values: tuple[Any, ...]) -> bool:
    """Such a call takes the route that it takes unwatched, and so gives the same bits."""
    return not (
        autocast_active()
        or transforms_active()
        or jit_tracing()
        or any(map(is_subclassed, values))
        or any(map(why_more_than_memory, values))
    )


def _shares_gradients(operands: tuple[Any, ...]) -> bool:
    """Whether several operands need one, for which the forward pass keeps its intermediates."""
    tensors = [x for x in operands if type(x) in PLAIN_TYPES]
    is_small = is_cheaper_whole(len(operands), sum([x.numel() for x in tensors]))
    return not is_small and sum(map(has_derivative, tensors)) > 1


def _followed(
    form: Form,
    operands: tuple[Any, ...],
    out: Any,
    given: Mapping[str, Any],
    subclassed: Sequence[Any],
) -> Any:
    factors: dict[str, Any] = {}
    if has_modes():
        # A graph outlives the block, so its operator looks for defaults each time that it runs.
        operands, options = tuple(map(_number, operands)), {k: _number(given[k]) for k in given}
        # torch.compile makes a tensor of each NumPy scalar, whose value it then does not know.
        for name in ("alpha", "beta") if out is None else ():
            if torch.is_tensor(options.get(name)) and not options[name].ndim:
                factors[name], options[name] = options[name], 1
    else:
        options = dict(scopes.with_defaults(given))
    if isinstance(out, _Tensor) and options.get("dtype") is None:
        options["dtype"] = out.dtype
    arguments, copied = read_arguments(form, operands, out, options), None
    named = arguments.tensors
    all_torch = all(isinstance(x, _Tensor) for x in named.values())
    if out is not None or arguments.request.choices.like or not all_torch:
        foreign.require_torch_result(arguments, out)
        copied = foreign.adopt(named)
    _require_one_device(named)
    expression, tensors = expression_of(arguments, _outline, "torch", copied=copied)
    compute: _Compute = evaluate
    if subclassed:
        why = f"a {type(subclassed[0]).__name__} defines __torch_function__"
        if out is not None:
            raise ExchangeError(f"Cannot use out: {why}, which would be bypassed. Omit out=.")
        compute = partial(native.required, why=why)
    if out is not None:
        return contract(expression, tensors, out)
    if scopes.OPEN_TRACES:
        expression = expression._replace(site=call_site())
    if any(is_distributed(x) and type(x).__name__ == "DTensor" for x in tensors):
        from layoutbridge.integrations.torch.dtensor import require_dtensors

        require_dtensors(named)
        # Each rank would add c and the bias to its own partial sum.
        return _unfused(compute, expression, tensors, **factors)
    if MAY_DELEGATE.get() or (torch.compiler.is_exporting() and not _LIVE):
        expression = expression._replace(may_delegate=has_modes())
    if factors:
        result = _unfused(compute, expression, tensors, **factors)
    else:
        result = compute(expression, tensors)
    if expression.option("order") != "F":
        return result
    # An operator's result is always row-major.
    reverse = [*range(result.ndim)][::-1]
    return result.permute(reverse).contiguous().permute(reverse)


def _unfused(
    compute: _Compute,
    expression: Expression,
    tensors: list[Any],
    alpha: Any = None,
    beta: Any = None,
) -> Any:
    """Leave all but the contraction to torch. ``alpha`` and ``beta`` are further factors."""
    slots = expression.linear_slots
    work = expression.dtype if alpha is None else expression.dtype.accumulator
    scaled = expression.without("activation")._replace(
        beta=0,
        extras=expression.extras[: slots - len(expression.inputs)],
        dtype=work,
        inherits_dtype=False,
    )
    total = _times(alpha, compute(scaled, tensors[:slots]))
    if "c" in expression.extras:
        slot = len(expression.inputs) + expression.extras.index("c")
        tensors[slot] = _times(beta, native.OPERATIONS.cast(tensors[slot], work))
    return finish(expression, total, tensors, native.OPERATIONS, work)


def _times(factor: Any, x: Any) -> Any:
    """A factor of zero hides NaNs, as it does when it is a number."""
    if factor is None:
        return x
    if not torch.can_cast(factor.dtype, x.dtype):
        raise DTypeError(f"A {factor.dtype} factor does not fit {x.dtype}. Pass a wider dtype=.")
    return torch.where(factor == 0, 0, factor * x)


def _number(x: Any) -> Any:
    """Fix a number that depends on dynamic shapes. The compiler guards on its value."""
    if isinstance(x, torch.SymFloat):
        return float(x)
    return int(x) if isinstance(x, torch.SymInt) else x


def _outline(x: Any) -> Outline:
    shape = x.shape
    if type(x) not in PLAIN_TYPES or jit_tracing():
        # The example's extents serve: a dynamic one is never 1, so never decides a broadcast.
        shape = map(estimate, shape)
    return tuple(shape), dtype_of(x.dtype)


def _require_one_device(named: Mapping[str, Any]) -> None:
    (first, device), *others = [(name, x.device) for name, x in named.items()]
    for name, other in others:
        if other != device:
            raise DeviceError(f"{first} is on {device} but {name} is on {other}. Move one first.")
