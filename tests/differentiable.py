"""Calls that read alike with layoutbridge, torch or jax.numpy as ``xp``."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch


class Case(NamedTuple):
    shapes: list
    call: Callable


def _matmul(*shapes):
    return Case(shapes, lambda xp, a, b: xp.matmul(a, b))


def _einsum(subscripts, *shapes):
    return Case(shapes, lambda xp, *operands: xp.einsum(subscripts, *operands))


CASES = {
    "transposed": Case([(4, 3), (5, 4)], lambda xp, a, b: xp.matmul(a.T, b.T)),
    "conjugated": Case([(4, 3), (4, 5)], lambda xp, a, b: xp.matmul(a.conj().T, b)),
    "stepped": Case([(3, 8), (4, 5)], lambda xp, a, b: xp.matmul(a[:, ::2], b)),
    "same twice": Case([(3, 4)], lambda xp, a: xp.matmul(a, a.T)),
    "batch against matrix": _matmul((2, 3, 4), (4, 5)),
    "broadcast": _matmul((2, 1, 3, 4), (6, 4, 5)),
    "vector": _matmul((4,), (2, 4, 5)),
    "dot": _matmul((4,), (4,)),
    "heads": Case(
        [(2, 3, 4, 5), (2, 6, 4, 5)],
        lambda xp, q, k: xp.matmul(q.swapaxes(1, 2), k.swapaxes(1, 2).swapaxes(2, 3)),
    ),
    "tensordot": Case(
        [(3, 4, 2), (2, 5, 3)], lambda xp, a, b: xp.tensordot(a, b, ([0, 2], [2, 0]))
    ),
    "ellipsis": _einsum("...ij,...j", (2, 1, 3, 4), (5, 4)),
    "summed alone": _einsum("ixk,kj->ji", (3, 2, 4), (4, 5)),
    "diagonal": _einsum("iki,kj->ji", (3, 4, 3), (4, 5)),
    "trace": _einsum("ii", (3, 3)),
    "chain": _einsum("ij,kj,kl,->li", (2, 3), (4, 3), (4, 5), ()),
}
EPILOGUES = [None, "relu", "gelu"]

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_type = pytest.mark.parametrize("dtype", ["float64", "complex128"])


def leaves(shapes, dtype="float64", device="cpu"):
    generator = torch.Generator().manual_seed(0)
    made = (torch.randn(x, dtype=getattr(torch, dtype), generator=generator) for x in shapes)
    return [x.to(device).requires_grad_() for x in made]


def gradients(function, tensors):
    result = function(*tensors)
    (weights,) = leaves([result.shape], str(result.dtype).removeprefix("torch."), result.device)
    return result, torch.autograd.grad(result, tensors, weights)


def torch_epilogue(activation, x):
    if activation == "gelu":
        return torch.nn.functional.gelu(x, approximate="tanh")
    return x.relu() if activation else x
