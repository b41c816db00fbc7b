"""Derivatives and traces, which must be those of the framework's own function."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import layoutbridge as lb
from stress.case import Case
from stress.kinds.rules import small_integers
from stress.roles import on_device
from tests.cases import einsum_case


def _draw(case: Case) -> tuple[Callable[..., Any], Callable[..., Any], Callable[[], Any]]:
    """Our function, torch's, and a maker of operands for both."""
    subscripts, shapes = einsum_case(case.rng, case.pick([1, 2, 2, 3]))
    return (
        lambda *operands: lb.einsum(subscripts, *operands),
        lambda *operands: torch.einsum(subscripts, *operands).clone(),
        lambda: tuple(on_device(case, small_integers(case, shape)) for shape in shapes),
    )


def derivative(case: Case) -> None:
    """Forward and reverse mode, nested in any order."""
    if case.chance(0.1):
        return _foreign_operand(case)
    ours, theirs, operands = _draw(case)
    at, direction = operands(), operands()

    def forward(function: Any, *x: Any) -> Any:
        return torch.func.jvp(function, x, direction)[1]

    def reverse(function: Any, *x: Any) -> Any:
        every = tuple(range(len(x)))
        gradients = torch.func.grad(lambda *x: function(*x).square().sum(), every)(*x)
        return sum((g * d).sum() for g, d in zip(gradients, direction, strict=True))

    for _ in range(case.pick([1, 2, 2])):
        mode = case.pick([forward, reverse])
        ours, theirs = partial(mode, ours), partial(mode, theirs)
    torch.testing.assert_close(ours(*at), theirs(*at))


def _foreign_operand(case: Case) -> None:
    """The gradient is that of the values which the product read, whatever is written later."""
    values = small_integers(case, (3, 2))
    place = case.pick([x for x in case.machine.places if x.framework in ("numpy", "cupy")])
    weight, foreign = on_device(case, values.T).requires_grad_(), place.put(values)
    loss = lb.matmul(weight, foreign).sum()
    case.machine.wait()
    foreign[...] = 7
    case.machine.wait()
    loss.backward()
    assert weight.grad.tolist() == [values.sum(axis=1).tolist()] * 2


def traced(case: Case) -> None:
    """A recording gives the right result for other operands than its examples."""
    ours, theirs, operands = _draw(case)
    record = case.pick(
        [
            lambda: make_fx(ours)(*operands()),
            lambda: torch.jit.trace(ours, operands(), check_trace=False),
            lambda: torch.func.functionalize(ours),
        ]
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            recorded = record()
        except lb.ExchangeError:
            # A recording may be refused, but may not be wrong.
            return
    others = operands()
    torch.testing.assert_close(recorded(*others), theirs(*others))
