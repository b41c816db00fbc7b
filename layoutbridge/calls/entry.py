"""The one entry: a call goes to the integration that intercepts it, or else to its memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from layoutbridge.calls import dispatch, scopes
from layoutbridge.calls.integration import INTEGRATIONS, Integration
from layoutbridge.calls.scalar_operands import read_call
from layoutbridge.problem.problem import Form

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIVE = scopes.LIVE


def route(form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]) -> Any:
    """Compute a product of any operands."""
    if (integration := interceptor(operands, out, options)) is not None:
        return integration.call(form, operands, out, options)
    return on_memory(form, operands, out, options)


def interceptor(
    operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]
) -> Integration | None:
    """The integration that would take a call, if any. Asking changes nothing."""
    tensors = operands if out is None else (*operands, out)
    if options:
        tensors += tuple([options[name] for name in options if name != "like"])
    asked = None
    for tensor in tensors:
        integration = INTEGRATIONS[type(tensor)]
        if integration is not None and integration is not asked:
            if integration.intercepts(tensors):
                return integration
            asked = integration
    return None


def on_memory(form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]) -> Any:
    """Compute a product of tensors that are nothing but memory."""
    if _LIVE:
        options = scopes.with_defaults(options)
    form, operands, request = read_call(form, operands, options, out is not None)
    return dispatch.call(form, operands, out, request, scopes.observer() if _LIVE else None)


def one_graph_node(function: _Function) -> _Function:
    """Have ``torch.compile`` put a call of ``function`` in its graph, and not trace its body.

    The public way to say so needs torch imported before the first trace. This attribute does
    not, and costs an ordinary call nothing.
    """
    path = f"{function.__module__}:{function.__name__}"

    def traced(*arguments: Any, **keywords: Any) -> Any:
        from layoutbridge.integrations.torch.compile import traced_call

        return traced_call(path, arguments, keywords)

    function._torchdynamo_inline = traced  # type: ignore[attr-defined]
    return function


# torch.compile(lb.matmul) traces the body of matmul after all, and arrives here.
one_graph_node(route)
