"""Check a product that is described as ``ragged_matmul`` or ``gather_matmul`` would be called."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from layoutbridge.errors import OptionError, ShapeError
from layoutbridge.groups.problem import grouping_of
from layoutbridge.groups.values import on_host, require_in_range
from layoutbridge.planning.groups import Grouping
from layoutbridge.problem.operands import KEYWORD_ROLES
from layoutbridge.testing.products import ProductOptions, assert_product_close
from layoutbridge.testing.values import Array, values_of


def assert_groups_close(
    result: Any,
    a: Any,
    b: Any,
    sizes: Any = None,
    *,
    index: Any = None,
    **options: Unpack[ProductOptions],
) -> None:
    """Raise ``AssertionError`` unless each group of ``result`` is within its ``error_bound``.

    Pass ``sizes`` for ``ragged_matmul``, or ``index`` for ``gather_matmul``.
    """
    __tracebackhide__ = True
    if (sizes is None) == (index is None):
        raise OptionError("Pass sizes for a ragged product, or index= for a gathered one.")
    name, given = ("sizes", sizes) if index is None else ("index", index)
    got, x, y = values_of("result", result), values_of("a", a), values_of("b", b)
    groups = on_host(name, values_of(name, given))
    grouping = grouping_of(index is not None, x.shape, y.shape, groups.shape)
    count = len(groups) if index is None else len(y)
    require_in_range(grouping, groups, (*x.shape, y.shape[-1], count))
    shape = (*[count] * (grouping is Grouping.TERMS), len(x), y.shape[-1])
    if got.shape != shape:
        raise AssertionError(f"The result has shape {got.shape}, but the product has {shape}.")
    tensors = {
        role: _broadcast(role, values_of(role, tensor), shape)
        for role, tensor in options.items()
        if role in KEYWORD_ROLES and tensor is not None
    }

    def check(title: str, place: Any, left: Array, right: Array) -> None:
        __tracebackhide__ = True
        parts = {role: _part(tensor, place) for role, tensor in tensors.items()}
        try:
            assert_product_close(got[place], left, right, **{**options, **parts})  # type: ignore[arg-type]
        except AssertionError as error:
            raise AssertionError(f"In {title}, with indices counted within it: {error}") from None

    if grouping is Grouping.INDEX:
        order, groups = groups.argsort(kind="stable"), np.bincount(groups, minlength=count)
    end = 0
    for number, size in enumerate(groups.tolist()):
        span, end = slice(end, end + size), end + size
        if grouping is Grouping.TERMS:
            check(f"group {number}", number, x[:, span], y[span])
        elif size:
            rows = order[span] if grouping is Grouping.INDEX else span
            check(f"group {number}", rows, x[rows], y[number])
    if grouping is Grouping.ROWS and end < len(x):
        nothing = np.empty((0, shape[1]), y.dtype)
        check("the rows after the last group", slice(end, None), x[end:, :0], nothing)


def _broadcast(role: str, tensor: Array, shape: tuple[int, ...]) -> Array:
    """The tensor with the result's rank."""
    if tensor.size == 1:
        return tensor.reshape((1,) * len(shape))
    tensor = tensor.reshape((1,) * (len(shape) - tensor.ndim) + tensor.shape)
    if tensor.ndim > len(shape) or len(tensor) not in (1, shape[0]):
        raise ShapeError(f"{role} (shape {tensor.shape}) does not broadcast to {shape}.")
    return tensor


def _part(tensor: Array, place: Any) -> Array:
    return tensor[place] if len(tensor) != 1 else tensor[0] if isinstance(place, int) else tensor
