"""Pass one doubtful 3 × 4 float32 tensor wherever the library takes a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import layoutbridge as lb
from stress.case import Case, refused
from tests.places import Place, fetch

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)
_EYES = np.eye(3, dtype=np.float32), np.eye(4, dtype=np.float32)

# Each takes the tensor, the two identity matrices and an output, and gives the tensor's values.
_ROLES: dict[str, Callable[..., Any]] = {
    "a": lambda x, left, right, out: lb.matmul(x, right, out=out),
    "b": lambda x, left, right, out: lb.matmul(left, x, out=out),
    "c": lambda x, left, right, out: lb.matmul(left, out * 0, c=x, beta=1, out=out),
    "einsum": lambda x, left, right, out: lb.einsum("ij,jk", x, right, out=out),
    "tensordot": lambda x, left, right, out: lb.tensordot(x, right, 1, out=out),
    "plan": lambda x, left, right, out: lb.plan(left, x, out=out)(left, x, out=out),
    "new result": lambda x, left, right, out: lb.matmul(left, x),
    "convert": lambda x, left, right, out: lb.convert(x, "torch", copy=None),
    "out": lambda x, left, right, out: lb.matmul(left, out * 0, out=x, beta=1),
}


def on_device(case: Case, values: np.ndarray[Any, Any]) -> torch.Tensor:
    return Place("torch", "cuda" if case.machine.is_gpu else "cpu").put(values)


def check_roles(case: Case, x: Any, *errors: type[lb.LayoutBridgeError]) -> None:
    """``x`` must be refused with one of ``errors``, or else read as ``VALUES``."""
    role = case.pick(list(_ROLES))
    left, right, out = (on_device(case, values) for values in (*_EYES, -VALUES))
    if errors:
        with refused(*errors):
            _ROLES[role](x, left, right, out)
        assert np.array_equal(fetch(out), -VALUES), f"a call that refused its {role} wrote"
    elif role != "out":
        assert np.array_equal(fetch(_ROLES[role](x, left, right, out)), VALUES), role
    try:
        str(lb.inspect(x))
    except errors:
        return
