"""The node that stands for one of our calls in the graph that ``torch.compile`` captures."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

import torch

# Registers the operators, which a graph read from the compiler's cache needs as well.
import layoutbridge.integrations.torch  # noqa: F401


def graph_node(path: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The compiler runs this on fake tensors, which leaves one of our operators in the graph."""
    return resolve_name(path)(*arguments, **keywords)


torch.compiler.allow_in_graph(graph_node)
