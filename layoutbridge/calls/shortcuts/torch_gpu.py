"""Torch tensors on a GPU that are only memory: the general path's prepared call, found sooner."""

from __future__ import annotations

from typing import Any

from layoutbridge.calls.by_rule.prepare import by_rule
from layoutbridge.calls.cache import PREPARED, remember
from layoutbridge.calls.options import BIASED, DEFAULTS
from layoutbridge.core.layout import PLAN_ALIGNMENT
from layoutbridge.exchange.torch.adapter import ADAPTER
from layoutbridge.problem.problem import Form

_SCALARS = DEFAULTS.scalars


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
    general = (
        form, BIASED if bias else None, 2,
        ADAPTER, (a_shape, a_strides, dtype, device, False, False), 0,
        ADAPTER, (b_shape, b_strides, dtype, device, False, False), 0,
        *((ADAPTER, *bias, 0) if bias else ()), same,
    )  # fmt: skip
    return PREPARED.get(general) or by_rule(general)
