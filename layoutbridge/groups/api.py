"""The public functions on groups. Each only names its computation and hands it on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, Unpack

from layoutbridge.calls.entry import one_graph_node
from layoutbridge.calls.integration import INTEGRATIONS
from layoutbridge.calls.options import Options
from layoutbridge.calls.spellings import respelled
from layoutbridge.core.imports import load
from layoutbridge.errors import ExchangeError, OptionError, ShapeError
from layoutbridge.groups import lists, ragged

# The integrations that follow these calls, by the name of their class.
_FOLLOWERS = {"TorchIntegration": "torch", "JaxIntegration": "jax"}


@one_graph_node
def ragged_matmul(a: Any, b: Any, sizes: Any, out: Any = None, **options: Unpack[Options]) -> Any:
    """Multiply the first ``sizes[0]`` rows of ``a`` by ``b[0]``, the next by ``b[1]``, and so on.

    If ``b`` is one matrix, ``sizes`` cuts the sum instead, and the result has a matrix for each.
    """
    return route(False, a, b, sizes, out, _checked(options))


@one_graph_node
def gather_matmul(a: Any, b: Any, index: Any, out: Any = None, **options: Unpack[Options]) -> Any:
    """Multiply row ``i`` of ``a`` by ``b[index[i]]``."""
    return route(True, a, b, index, out, _checked(options))


@one_graph_node
def grouped_matmul(
    a_list: Iterable[Any], b_list: Iterable[Any], out: Any = None, **options: Unpack[Options]
) -> list[Any]:
    """The product of each pair, whatever their shapes and layouts. ``out`` is a list too."""
    a, b = _listed("a_list", a_list, None), _listed("b_list", b_list, None)
    outs = None if out is None else _listed("out", out, len(a))
    if len(b) != len(a):
        raise ShapeError(f"a_list has {len(a)} tensors but b_list has {len(b)}. Pass as many.")
    tensors = a + b if outs is None else a + b + outs
    follower, given = _follower(tensors), _checked(options)
    return (follower.call_lists if follower else lists.on_memory)(a, b, outs, given)


@one_graph_node
def route(gathers: bool, a: Any, b: Any, groups: Any, out: Any, options: Mapping[str, Any]) -> Any:
    tensors = [a, b, groups, out, *[options[name] for name in options if name != "like"]]
    follower = _follower(tensors)
    return (follower.call if follower else ragged.on_memory)(gathers, a, b, groups, out, options)


def _follower(tensors: Sequence[Any]) -> ModuleType | None:
    """The module that takes a call whose tensors are more than memory."""
    for cls in dict.fromkeys(map(type, tensors)):
        if (integration := INTEGRATIONS[cls]) is not None and integration.intercepts(tensors):
            if (name := _FOLLOWERS.get(type(integration).__name__)) is None:
                raise ExchangeError(
                    f"A {cls.__name__} is more than memory, and of such tensors grouped products "
                    "take only torch's and JAX's. Pass the plain tensors that it stands for."
                )
            return load(f"layoutbridge.integrations.{name}.groups")
    return None


def _checked(options: Any) -> Any:
    if not options:
        return options
    for name in ("casting", "optimize", "progress"):
        if options.get(name) is not None:
            raise OptionError(f"{name}= does not apply to grouped products. Omit it.")
    return respelled(options)


def _listed(name: str, tensors: Any, count: int | None) -> list[Any]:
    try:
        listed = list(tensors)
    except TypeError:
        raise ShapeError(
            f"{name} must be a list of tensors, not a {type(tensors).__name__}."
        ) from None
    if count not in (None, len(listed)):
        raise ShapeError(f"{name} has {len(listed)} tensors, but there are {count} pairs.")
    return listed
