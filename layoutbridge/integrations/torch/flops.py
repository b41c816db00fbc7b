"""The arithmetic of our operators, for torch's ``FlopCounterMode``."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from layoutbridge.integrations.expression import Expression
from layoutbridge.planning.order import bits_of, contraction_order, modes_in
from layoutbridge.problem.problem import equation_of


def flops_of(expression: Expression, tensors: Sequence[Any]) -> int:
    """Two for each term of each pair's sum. Like torch, this counts no elementwise work."""
    shapes = [tuple(map(int, x.shape)) for x in tensors[: len(expression.inputs)]]
    inputs, output, extents = equation_of(expression.subscripts, shapes)
    waiting, total = dict(enumerate(map(bits_of, inputs))), 0
    order = contraction_order(
        (*waiting.values(),), bits_of(output), extents, expression.option("optimize")
    )
    for number, (i, j) in enumerate(order, len(inputs)):
        a, b, needed = waiting.pop(i), waiting.pop(j), bits_of(output)
        for other in waiting.values():
            needed |= other
        waiting[number] = (a | b) & needed
        if a & b & ~needed:
            total += 2 * prod([extents[mode] for mode in modes_in((a & b) | waiting[number])])
    return total


def tell_counters(formula: Any) -> None:
    """Give both operators this formula, in the counters that are open and in those to come.

    Registering it at import would load the counter's module, and with it Triton. It would also be
    too late for a counter inside which our first call is made, since that has copied the registry.
    """
    if (module := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    for holder in (module, *[getattr(mode, "counter", None) for mode in modes]):
        if (registry := getattr(holder, "flop_registry", None)) is not None:
            registry.setdefault(torch.ops.layoutbridge.contract, formula)
            registry.setdefault(torch.ops.layoutbridge.contract_into, formula)
