"""Torch tensors on a GPU that are only memory: the general path's prepared call, found sooner."""

from __future__ import annotations

from typing import Any

import torch

from layoutbridge.calls.by_rule.prepare import call_of, from_links
from layoutbridge.calls.cache import LESSER, PREPARED, remember
from layoutbridge.calls.options import BIASED, DEFAULTS
from layoutbridge.core.layout import PLAN_ALIGNMENT, TensorSpec
from layoutbridge.engines.rules import is_regular, takes_bias
from layoutbridge.exchange.torch.adapter import ADAPTER, device_name, dtype_of
from layoutbridge.problem.problem import Form

_SCALARS = DEFAULTS.scalars
_MOST_CALLS = 1024


class _Calls(dict[tuple[Form, int, int, Any, int], Any]):
    """By form, ranks, type and device: the call of a lone product, and specs with no layout."""

    def __missing__(self, key: tuple[Form, int, int, Any, int]) -> Any:
        if len(self) >= _MOST_CALLS:
            self.clear()
        form, a_rank, b_rank, dtype, index = key
        spec = TensorSpec((), (), dtype_of(dtype), device_name(torch.device("cuda", index)))
        call = call_of(form, None, 2, (ADAPTER, ADAPTER), (a_rank, b_rank), spec[2:8], spec[2:8])
        return self.setdefault(key, (call if call and call.pair else None, (spec, spec)))


_CALLS = _Calls()
LESSER.append(_CALLS)


def product(form: Form, a: Any, b: Any, bias: Any) -> Any:
    """The caller has made sure that nothing watches the call, and that no storage was freed."""
    p, q, dtype, index = a.data_ptr(), b.data_ptr(), a.dtype, a.get_device()
    if (
        (p | q) % PLAN_ALIGNMENT
        or b.dtype is not dtype
        or b.get_device() != index
        or not (a.is_cuda and b.is_cuda)
        or a.is_neg()
        or b.is_neg()
        or (dtype.is_complex and (a.is_conj() or b.is_conj()))
    ):
        return None
    key: tuple[Any, ...] = form, a.shape, a.stride(), b.shape, b.stride(), dtype, index, p == q
    tensors: tuple[Any, ...] = a, b
    addresses = [p, q]
    if bias is not None:
        layout, address, _ = ADAPTER.probe(bias)
        if address % PLAN_ALIGNMENT:
            return None
        key, tensors, addresses = (layout, *key), (a, b, bias), [p, q, address]
    if (prepared := PREPARED.get(key)) is None:
        if (prepared := _prepared(form, key, a.device)) is None:
            return None
        remember(key, prepared, prepared.nbytes)
    return prepared.run(tensors, addresses, tensors, _SCALARS, None)


def _prepared(form: Form, key: tuple[Any, ...], device: Any) -> Any:
    *bias, _, a_shape, a_strides, b_shape, b_strides, dtype, _, same = key
    x = a_shape, a_strides, dtype, device, False, False
    y = b_shape, b_strides, dtype, device, False, False
    general: tuple[Any, ...] = (
        (form, BIASED, 2, ADAPTER, x, 0, ADAPTER, y, 0, ADAPTER, bias[0], 0, same)
        if bias
        else (form, None, 2, ADAPTER, x, 0, ADAPTER, y, 0, same)
    )
    call, specs = _CALLS[form, len(a_shape), len(b_shape), dtype, key[-2]]
    recipe = call and call.rule(call.pair, ((*a_shape,), a_strides), ((*b_shape,), b_strides))
    if recipe and bias:
        specs = *specs, (spec := ADAPTER.describe(bias[0]))
        recipe = is_regular(spec, specs[0]) and takes_bias(spec, recipe, False) and recipe
    prepared = recipe and from_links(general, call, [(0, 1, recipe)], specs)
    return prepared or PREPARED.get(general)
