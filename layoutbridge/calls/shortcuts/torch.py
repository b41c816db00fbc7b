"""Two torch tensors with nothing watching the call. On the host both are dense, or matrices."""

from __future__ import annotations

import os
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from torch.overrides import has_torch_function_variadic

from layoutbridge.calls import cache
from layoutbridge.calls.running import reraise
from layoutbridge.calls.shortcuts.dense import Order, Patterns, Sized, multiply_into, order_of
from layoutbridge.calls.shortcuts.torch_gpu import product as _on_gpu
from layoutbridge.core.layout import compact_strides
from layoutbridge.core.memory import FIRST_PROCESS, FROM_ONE
from layoutbridge.engines.rules import takes_padding
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.torch.adapter import ADAPTER
from layoutbridge.exchange.torch.private import (
    autocast_active,
    dual_level,
    empty_on_host,
    fp32_precision,
    jit_tracing,
    metadata_test,
    modes_active,
    profiling,
    transforms_active,
)
from layoutbridge.exchange.torch.state import LOW_ADDRESS, PLAIN_TYPES, may_be_symmetric
from layoutbridge.planning.sizes import SMALL_BYTES, SMALL_FLOPS
from layoutbridge.problem.problem import Form

_ndarray, _grad_enabled, _autocast_type = (
    np.ndarray,
    torch.is_grad_enabled,
    torch.get_autocast_dtype,
)
_FLOAT32, _BFLOAT16, _IN_FULL = torch.float32, torch.bfloat16, ("none", "ieee")
_PATTERNS = Patterns(ADAPTER, lambda dtype: torch.empty(0, dtype=dtype, device="cpu"))
_MOST_SHAPES, _MOST_VARIANTS, _MOST_WEIGHTS = 1024, 4, 1024

# Subscripts, a test that the tensors' metadata and torch's state are as they were, torch's
# function, the size of an element, and a test of the rest of that state.
_Entry = tuple[Any, Callable[..., bool], Any, int, Callable[[], bool]]
# By subscripts and shapes.
_OWN: dict[Any, tuple[_Entry, ...]] = {}
# By the address of b. A weight usually meets the same shapes again, and those are slow to read.
_LATEST: dict[int, _Entry] = {}
_LATEST_BIASED: dict[int, _Entry] = {}
_TABLES: list[dict[Any, Any]] = [_OWN, _LATEST, _LATEST_BIASED]
cache.LESSER += _TABLES
_forked = os.getpid() != FIRST_PROCESS


def _after_fork() -> None:
    """torch's functions would wait for the OpenMP threads of the parent."""
    global _forked
    _forked = True
    for table in _TABLES:
        table.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def product(form: Form, a: Any, b: Any, bias: Any) -> Any:
    if type(b) not in PLAIN_TYPES or has_torch_function_variadic(a) or profiling():
        return None
    try:
        p, q = a.data_ptr(), b.data_ptr()
        if (p < LOW_ADDRESS or q < LOW_ADDRESS) and not (_has_memory(a) and _has_memory(b)):
            return None
        # A nested tensor has no shape. In a test of metadata it would end the process.
        if bias is None:
            tensors: tuple[Any, ...] = a, b
            addresses, latest = p | q, _LATEST
        elif type(bias) not in PLAIN_TYPES or bias.is_nested:
            return None
        elif (r := bias.data_ptr()) >= LOW_ADDRESS or _has_memory(bias):
            tensors, addresses, latest = (bias, a, b), p | q | r, _LATEST_BIASED
        else:
            return None
        if (entry := latest.get(q)) and p != q and not (a.is_nested or b.is_nested):
            old, is_same, own, size, holds = entry
            if old is form and is_same(*tensors) and not addresses % size and holds():
                return own(*tensors)
        if modes_active() or jit_tracing() or dual_level() >= 0:
            return None
        if not ((on_host := a.is_cpu) or autocast_active() or transforms_active()):
            needs = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
            if not (needs and _grad_enabled()):
                return _on_gpu(form, a, b, bias, p, q)
        if p == q and bias is None and on_host and may_be_symmetric(form, a, b):
            return None
        key = (form, a.shape, b.shape) if bias is None else (form, a.shape, b.shape, bias.shape)
        if form is None or type(form) is str:
            for entry in _OWN.get(key, ()):
                _, is_same, own, size, holds = entry
                if is_same(*tensors) and not addresses % size and holds():
                    if len(latest) >= _MOST_WEIGHTS:
                        latest.clear()
                    latest[q] = entry
                    return own(*tensors)
        return _new(key, a, b, tensors, addresses) if on_host else None
    except (RuntimeError, ExchangeError):
        # The general path takes what torch refuses, or says in our words what is wrong.
        return None


def _has_memory(x: Any) -> bool:
    """torch does not check that a storage has not been freed."""
    return bool(x.untyped_storage().data_ptr())


def _new(key: tuple[Any, ...], a: Any, b: Any, tensors: tuple[Any, ...], addresses: int) -> Any:
    if transforms_active():
        return None
    form, a_shape, b_shape, dtype, narrows = key[0], key[1], key[2], a.dtype, autocast_active()
    if narrows:
        if form is not None or not (torch.is_autocast_enabled("cpu") and _narrows_to_bfloat16()):
            return None
        dtype = _FLOAT32
    elif b.dtype is not dtype:
        return None
    a_compact, b_compact = a.is_contiguous(), b.is_contiguous()
    a_order = len(a_shape) if a_compact else order_of(a_shape, a.stride(), 1)
    b_order = len(b_shape) if b_compact else order_of(b_shape, b.stride(), 1)
    if padded := a_order is None or b_order is None:
        if form is not None or narrows or not len(a_shape) == len(b_shape) == 2:
            return None
        if not takes_padding(a_shape[0], b_shape[1], b_shape[0]):
            return None
        a_order, b_order = _order_of_lines(a), _order_of_lines(b)
    pattern = _PATTERNS[form, a_order, b_order, dtype]
    if pattern is None or (sized := pattern[(*a_shape, *b_shape)]) is None:
        return None
    size = pattern.size
    if addresses % size or not b.is_cpu:
        return None
    if a.is_neg() or b.is_neg() or (dtype.is_complex and (a.is_conj() or b.is_conj())):
        return None
    _, _, _, _, _, shape, strides, _, bare = sized
    if bare and len(b_shape) > 2:
        own = None if narrows or tensors[2:] else _own(key, tensors, sized, dtype, False)
        return own and own(a, b)
    if bare and (own := _own(key, tensors, sized, dtype, narrows)) is not None:
        return own(*tensors)
    if (
        padded
        or narrows
        or tensors[2:]
        or ((a.requires_grad or b.requires_grad) and _grad_enabled())
    ):
        return None
    native = pattern.native
    a_steps = None if a_compact else [step * size for step in a.stride()]
    b_steps = None if b_compact else [step * size for step in b.stride()]
    out = empty_on_host(shape, strides, dtype)
    try:
        multiply_into(
            sized,
            _ndarray(a_shape, native, FROM_ONE, a.data_ptr() - 1, a_steps),
            _ndarray(b_shape, native, FROM_ONE, b.data_ptr() - 1, b_steps),
            _ndarray(shape, native, FROM_ONE, out.data_ptr() - 1),
        )
    except MemoryError as error:
        reraise(error)
    return out


def _order_of_lines(matrix: Any) -> Order | None:
    """That of a matrix whose rows, or whose columns, may have gaps between them."""
    (rows, columns), (down, across) = matrix.shape, matrix.stride()
    return (
        2 if across == 1 and down >= columns else (1, 0) if down == 1 and across >= rows else None
    )


def _own(key: Any, tensors: tuple[Any, ...], sized: Sized, dtype: Any, narrows: bool) -> Any:
    """torch's function of a bias, if there is one, and two factors, if it runs just our plan."""
    *bias, a, b = tensors
    _, (*batch, m, k), (*_, n), _, _, shape, *_ = sized
    if _forked or not _in_full():
        return None
    # torch goes by the strides even of axes that have one element.
    if (len(shape) > 2 or m == 1) and a.stride() != compact_strides(a.shape):
        return None
    for x in bias:
        if x.shape != (n,) or x.stride() != (1,) or not x.is_cpu or x.is_neg() or x.is_conj():
            return None
        if x.dtype is not dtype and not narrows:
            return None
    holds = _in_full
    if narrows or a.requires_grad or b.requires_grad or (bias and bias[0].requires_grad):
        count = prod(batch)
        nbytes, flops = count * (m * k + k * n + m * n) * dtype.itemsize, 2 * count * m * n * k
        # Only of small real products are torch's casts and derivatives as good as ours.
        small = nbytes < SMALL_BYTES and flops < SMALL_FLOPS and not dtype.is_complex
        if narrows:
            if not (small and all(x.dtype in (_FLOAT32, _BFLOAT16) for x in tensors)):
                return None
            holds = _narrows_to_bfloat16
        elif not small:
            if _grad_enabled():
                return None
            holds = _without_grad
    own = _FUNCTIONS[len(shape) > 2][len(bias)]
    learn(key[0], tensors, own, holds)
    return own


def learn(form: Form, tensors: tuple[Any, ...], own: Any, holds: Any) -> None:
    """Give ``own`` the calls on such tensors, a bias first, in this state and while ``holds()``."""
    *bias, a, b = tensors
    if a is not b and (form is None or type(form) is str):
        if len(_OWN) >= _MOST_SHAPES:
            _OWN.clear()
        key = form, a.shape, b.shape, *[x.shape for x in bias]
        entry = form, metadata_test(*tensors), own, max(x.itemsize for x in tensors), holds
        _OWN[key] = entry, *_OWN.get(key, ())[: _MOST_VARIANTS - 1]


def _stacked_layer(bias: Any, a: Any, b: Any) -> Any:
    return torch.addmm(bias, a.flatten(0, -2), b).view(*a.shape[:-1], -1)


_FUNCTIONS = (torch.mm, torch.addmm), (torch.matmul, _stacked_layer)


def _narrows_to_bfloat16() -> bool:
    return _autocast_type("cpu") is _BFLOAT16


def _without_grad() -> bool:
    return not _grad_enabled() and _in_full()


def _in_full() -> bool:
    return fp32_precision("mkldnn", "matmul") in _IN_FULL
