"""Torch tensors on a GPU that are only memory: the general path's prepared call, found sooner."""

from __future__ import annotations

from math import prod
from typing import Any

import torch

from layoutbridge.calls.by_rule.prepare import call_of, from_links
from layoutbridge.calls.cache import LESSER, PREPARED, remember
from layoutbridge.calls.fast import MISALIGNMENT
from layoutbridge.calls.log import debugging
from layoutbridge.calls.options import BIASED, DEFAULTS
from layoutbridge.core.layout import TensorSpec
from layoutbridge.engines.rules import is_regular, takes_bias
from layoutbridge.exchange.torch.adapter import ADAPTER, device_name, dtype_of
from layoutbridge.planning.recipes import Recipe
from layoutbridge.problem.problem import Form

_SCALARS = DEFAULTS.scalars
_MOST_CALLS = _MOST_LAYERS = 1024
_new = tuple.__new__


class _Calls(dict[tuple[Form, int, int, Any, int], Any]):
    """By form, ranks, type and device: the call of a lone product, and specs with no layout.

    Then come the device, and whether the product is a layer: rows in ``a``, and a matrix in ``b``.
    """

    def __missing__(self, key: tuple[Form, int, int, Any, int]) -> Any:
        if len(self) >= _MOST_CALLS:
            self.clear()
        form, a_rank, b_rank, dtype, index = key
        device = torch.device("cuda", index)
        spec = TensorSpec((), (), dtype_of(dtype), device_name(device))
        call = call_of(form, None, 2, (ADAPTER, ADAPTER), (a_rank, b_rank), spec[2:8], spec[2:8])
        if call is None or (pair := call.pair) is None:
            return self.setdefault(key, (None, (), device, False))
        left = pair.left
        is_layer = (
            left.order == tuple(range(a_rank))
            and len(left.columns) == len(pair.right.columns) == 1
            and not (left.batch or pair.swapped or pair.turn)
        )
        return self.setdefault(key, (call, (spec, spec), device, is_layer))


_CALLS = _Calls()
# By all but the rows of a compact ``a``: a prepared layer, and its recipe.
_LAYERS: dict[Any, tuple[Any, Recipe]] = {}
LESSER.extend([_CALLS, _LAYERS])


def product(form: Form, a: Any, b: Any, bias: Any, p: int, q: int) -> Any:
    """The caller has made sure that nothing watches the call, and that ``p`` and ``q`` are live."""
    dtype, index = a.dtype, a.get_device()
    if (
        (p | q) & MISALIGNMENT
        or b.dtype is not dtype
        or b.get_device() != index
        or not (a.is_cuda and b.is_cuda)
        or a.is_neg()
        or b.is_neg()
        or (dtype.is_complex and (a.is_conj() or b.is_conj()))
    ):
        return None
    tensors: tuple[Any, ...] = a, b
    addresses, added = [p, q], None
    if bias is not None:
        added, address, _ = ADAPTER.probe(bias)
        if address & MISALIGNMENT:
            return None
        tensors, addresses = (a, b, bias), [p, q, address]
    key = a.shape, a.stride(), b.shape, b.stride(), form, dtype, index, added, p == q
    if (prepared := PREPARED.get(key)) is None:
        if (prepared := _prepared(key, a)) is None:
            return None
        remember(key, prepared, prepared.nbytes)
    return prepared.run(tensors, addresses, tensors, _SCALARS, None)


def _prepared(key: tuple[Any, ...], a: Any) -> Any:
    a_shape, a_strides, b_shape, b_strides, form, dtype, index, added, same = key
    call, specs, device, is_layer = _CALLS[form, len(a_shape), len(b_shape), dtype, index]
    x = a_shape, a_strides, dtype, device, False, False
    y = b_shape, b_strides, dtype, device, False, False
    general: tuple[Any, ...] = (
        (form, BIASED, 2, ADAPTER, x, 0, ADAPTER, y, 0, ADAPTER, added, 0, same)
        if added
        else (form, None, 2, ADAPTER, x, 0, ADAPTER, y, 0, same)
    )
    layer = None
    if is_layer and not same and a.is_contiguous() and not debugging():
        *rows, k = a_shape
        if (known := _LAYERS.get(layer := (len(rows), k, key[2:]))) and (m := prod(rows)):
            other, (pair, _, _, _, n, _, left, right, _, _, _) = known
            resized = _new(Recipe, (pair, (), 1, m, n, k, left, right, False, False, (*rows, n)))
            if prepared := other.with_rows(general, resized):
                return prepared
    recipe = call and call.rule(call.pair, ((*a_shape,), a_strides), ((*b_shape,), b_strides))
    if recipe and added:
        specs = *specs, (spec := ADAPTER.describe(added))
        recipe = is_regular(spec, specs[0]) and takes_bias(spec, recipe, False) and recipe
    if not (prepared := recipe and from_links(general, call, [(0, 1, recipe)], specs)):
        return PREPARED.get(general)
    if layer and recipe.pair is call.pair and not recipe.copies_right:
        if len(_LAYERS) >= _MOST_LAYERS:
            _LAYERS.clear()
        _LAYERS[layer] = prepared, recipe
    return prepared
