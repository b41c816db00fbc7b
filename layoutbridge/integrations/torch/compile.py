"""The node that stands for one of our calls in the graph that ``torch.compile`` captures."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch

from layoutbridge.calls.scopes import PROCESS
from layoutbridge.integrations.torch.call import MAY_DELEGATE


def traced_call(path: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """What the compiler traces in place of the function at ``path``."""
    # The compiler guards on this flag, so the graph for a block of ours holds our operators.
    result = graph_node(path, arguments, keywords, PROCESS.has_no_scope)
    # Within its graph the compiler has made a tensor of each NumPy array.
    for example in (keywords.get("out"), keywords.get("like"), *arguments, keywords.get("a")):
        if isinstance(example, torch.Tensor):
            break
        if isinstance(example, np.ndarray):
            return result.numpy()
        if isinstance(example, str) and example.strip().lower() == "torch":
            break
    return result


def graph_node(
    path: str, arguments: tuple[Any, ...], keywords: dict[str, Any], may_delegate: bool
) -> Any:
    """The compiler runs this on fake tensors, which leaves our operator or torch's in the graph."""
    token = MAY_DELEGATE.set(may_delegate)
    try:
        return resolve_name(path)(*map(_as_given, arguments), **keywords)
    finally:
        MAY_DELEGATE.reset(token)


def _as_given(argument: Any) -> Any:
    """A graph holds each list as an instance of a class of its own."""
    return list(argument) if isinstance(argument, list) else argument


torch.compiler.allow_in_graph(graph_node)
