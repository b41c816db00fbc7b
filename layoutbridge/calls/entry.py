"""Send a call straight to the tensors' memory, or through the glue of their framework.

Each glue module has ``claims(tensors)``, which says whether memory alone cannot serve these
tensors, and ``call``, which has the signature of ``route``.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib import import_module
from typing import Any, TypeVar

from layoutbridge.calls import dispatch, scopes
from layoutbridge.calls.options import Request, read_options
from layoutbridge.calls.scalar_operands import SCALAR_TYPES, fold_scalars
from layoutbridge.errors import LayoutBridgeError
from layoutbridge.exchange.registry import READERS
from layoutbridge.problem.problem import Form

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIVE = scopes.LIVE
_MAX_TYPES = 1024
_GLUE = {"torch": "torch.call", "jax": "jax.primitive", "dask": "dask"}

# For the type of a first operand: a test that finds calls for the glue before any is tried.
_watchers: dict[type, Callable[[Any], bool] | None] = {}


def route(form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]) -> Any:
    """Compute a product of any operands."""
    try:
        watcher = _watchers[type(operands[0])]
    except (KeyError, IndexError):
        watcher = _find_watcher(operands)
    if watcher is not None and watcher(operands[0]):
        return _glue_of(_first_tensor(operands)).call(form, operands, out, options)
    try:
        # A type with a watcher is a tensor's, so two operands of that type hold no scalar.
        plain = form is None or (
            watcher and len(operands) == 2 and type(operands[0]) is type(operands[1])
        )
        if options or _LIVE or not plain:
            return on_memory(form, operands, out, options)
        return dispatch.call(form, operands, out, None)
    except LayoutBridgeError:
        if (glue := claimant(operands, out, options)) is None:
            raise
    return glue.call(form, operands, out, options)


def on_memory(form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]) -> Any:
    """Compute a product of tensors that are nothing but memory."""
    if _LIVE:
        options = scopes.with_defaults(options)
    request = read_options(options, out is not None) if options else None
    if form is not None:
        for operand in operands:
            if isinstance(operand, SCALAR_TYPES):
                form, operands, request = fold_scalars(form, operands, request or Request())
                break
    if _LIVE:
        return recorded(form, operands, out, request)
    return dispatch.call(form, operands, out, request)


def recorded(form: Form, operands: tuple[Any, ...], out: Any, request: Request | None) -> Any:
    """``dispatch.call``, entered in the traces of this thread or task."""
    result = dispatch.call(form, operands, out, request)
    if _LIVE and (traces := scopes.current_traces()):
        from layoutbridge.calls.tracing import record

        record(traces, form, operands, out, request)
    return result


def claimant(operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]) -> Any:
    """The glue that must take over a call which was refused, if any."""
    tensors = (*operands, out, *(value for name, value in options.items() if name != "like"))
    for glue in dict.fromkeys(map(_glue_of, tensors)):
        if glue is not None and glue.claims(tensors):
            return glue
    return None


def _glue_of(tensor: Any) -> Any:
    cls: type = type(tensor)
    return _glue_of_type(cls)


@lru_cache(maxsize=_MAX_TYPES)
def _glue_of_type(cls: type) -> Any:
    dask = sys.modules.get("dask.array")
    name = "dask" if dask and issubclass(cls, dask.Array) else READERS[cls][0].name
    return import_module(f"layoutbridge.integrations.{_GLUE[name]}") if name in _GLUE else None


def _first_tensor(operands: tuple[Any, ...]) -> Any:
    return next((x for x in operands if not isinstance(x, SCALAR_TYPES)), None)


def _find_watcher(operands: tuple[Any, ...]) -> Callable[[Any], bool] | None:
    first = _first_tensor(operands)
    watcher = getattr(READERS[type(first)][0], "needs_glue", None)
    if not operands or first is not operands[0]:
        return watcher and (lambda _: watcher(first))
    if len(_watchers) >= _MAX_TYPES:
        _watchers.clear()
    _watchers[type(first)] = watcher
    return watcher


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
