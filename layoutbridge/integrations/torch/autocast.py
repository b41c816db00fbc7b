"""Autocast: which calls it narrows, and each weight's cast, made once for a whole block."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from layoutbridge.errors import ShapeError
from layoutbridge.exchange.torch import private
from layoutbridge.exchange.torch.state import PLAIN_TYPES, has_modes
from layoutbridge.integrations.expression import ADDENDS
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.problem import Form, equation_of

TYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})

_is_enabled, _narrow_type = torch.is_autocast_enabled, torch.get_autocast_dtype
_thread = threading.local()


def narrowed(
    form: Form, operands: tuple[Any, ...], options: Mapping[str, Any]
) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Cast the operands, ``c`` and the bias, where torch's function of the same name would."""
    for first in operands:
        if isinstance(first, torch.Tensor):
            if (dtype := target(form, operands, first.is_cpu)) is None:
                break
            if options:
                options = {k: _cast(x, dtype) if k in ADDENDS else x for k, x in options.items()}
            return tuple([_cast(x, dtype) for x in operands]), options
    return operands, options


def target(form: Form, operands: Sequence[Any], on_host: bool) -> Any:
    """The type to which autocast narrows this call, if it does.

    On a GPU torch narrows ``einsum`` but not ``tensordot``. On the host it narrows neither, but
    does narrow the matrix products that they call.
    """
    device = "cpu" if on_host else "cuda"
    if not _is_enabled(device):
        return None
    if form is not None:
        applies = isinstance(form, str) or form.is_einsum
        if on_host:
            shapes = [tuple(map(private.estimate, getattr(x, "shape", ()))) for x in operands]
            applies = _multiplies_matrices(form, applies, tuple(shapes))
        if not applies:
            return None
    return _narrow_type(device)


@lru_cache(maxsize=1024)
def _multiplies_matrices(form: Form, is_einsum: bool, shapes: tuple[Shape, ...]) -> bool:
    try:
        inputs, output, _ = equation_of(form, shapes)
    except ShapeError:
        return False
    if not is_einsum:
        return bool(output)
    uses = Counter(
        mode
        for modes, shape in zip(inputs, shapes, strict=True)
        for mode in {mode for mode, extent in zip(modes, shape, strict=True) if extent != 1}
    )
    return any(count > 1 and mode not in output for mode, count in uses.items())


def _cast(x: Any, dtype: Any) -> Any:
    if not isinstance(x, torch.Tensor) or x.dtype is dtype or x.dtype not in TYPES:
        return x
    if not (x.requires_grad and _is_cached_weight(x)):
        return x.to(dtype=dtype)
    casts, key = _casts(x), (id(x), dtype, torch.is_grad_enabled())
    known, version = casts.get(key), private.version_of(x)
    if known is None or known[0] != version:
        # The entry holds the weight, and so keeps its id from being used again.
        known = casts[key] = version, x.to(dtype=dtype), x
    return known[1]


def _is_cached_weight(x: Any) -> bool:
    return (
        x.is_leaf
        and type(x) in PLAIN_TYPES
        and private.base_of(x) is None
        and torch.is_autocast_cache_enabled()
        and not (has_modes() or private.jit_tracing() or private.transforms_active())
        and not torch.is_inference_mode_enabled()
    )


def _casts(like: Any) -> dict[Any, Any]:
    """The casts made since autocast last cleared its cache.

    Python cannot read that cache. So ours hangs on an empty weight that only torch's holds, and
    is freed with it.
    """
    anchor = getattr(_thread, "anchor", type(None))()
    if anchor is None:
        anchor = torch.empty(0, 0, dtype=torch.float32, device=like.device, requires_grad=True)
        anchor.casts = {}
        # Checkpointing counts the tensors that are saved, and must not see these.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(id, id):
            torch.mm(anchor, anchor)
        _thread.anchor = weakref.ref(anchor)
    return anchor.casts
