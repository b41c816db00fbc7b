"""The node that stands for one of our calls in the graph that ``torch.compile`` captures."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch

# Registers the operators, which a graph read from the compiler's cache needs as well.
import layoutbridge.integrations.torch.call  # noqa: F401


def traced_call(path: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """What the compiler traces in place of the function at ``path``."""
    result = graph_node(path, arguments, keywords)
    # Within its graph the compiler has made a tensor of each NumPy array.
    for example in (keywords.get("out"), keywords.get("like"), *arguments, keywords.get("a")):
        if isinstance(example, torch.Tensor):
            break
        if isinstance(example, np.ndarray):
            return result.numpy()
        if isinstance(example, str) and example.strip().lower() == "torch":
            break
    return result


def graph_node(path: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The compiler runs this on fake tensors, which leaves one of our operators in the graph."""
    return resolve_name(path)(*arguments, **keywords)


torch.compiler.allow_in_graph(graph_node)
