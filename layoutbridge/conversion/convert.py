"""``convert``: share a tensor's memory with another framework, or say why that cannot be."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from math import prod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.calls.running import reraise
from layoutbridge.conversion import copying
from layoutbridge.conversion.sharing import Sharer, sharer
from layoutbridge.core.layout import TensorSpec, alignment_of, cuda_index, require_supported_device
from layoutbridge.errors import (
    CopyRequiredError,
    DTypeError,
    ExchangeError,
    OptionError,
)
from layoutbridge.exchange.adapter import EXPORTS_A_COPY, MAY_BE_IMMUTABLE, Adapter, Probe
from layoutbridge.exchange.consumer import Consumer, consumer_of
from layoutbridge.exchange.devices import ANY_CUDA, read_device
from layoutbridge.exchange.numpy.adapter import ADAPTER as NUMPY
from layoutbridge.exchange.numpy.adapter import FOR_COPIES
from layoutbridge.exchange.registry import (
    BY_NAME,
    READERS,
    adapter_named,
    adapter_of,
    is_framework_tensor,
)
from layoutbridge.exchange.tensor import HOST_ALIGNMENT

_MISALIGNMENT = HOST_ALIGNMENT - 1
_ALLOW_COPY = "Pass copy=None to allow a copy"


class Route(NamedTuple):
    """All that conversions of one layout between two frameworks have in common.

    There is either a way to ``share`` or an ``obstacle``, unless the device changes.
    ``address_of`` reads a shared result's address, where that has any meaning.
    """

    spec: TensorSpec
    consumer: Consumer
    share: Sharer | None = None
    address_of: Callable[[Any], int] | None = None
    obstacle: str | None = None
    # Whether the framework's own functions take the shared tensor.
    is_usable: bool = True


def convert(
    x: Any,
    to: Any,
    *,
    copy: bool | None = False,
    device: Any = None,
    allow_writable: bool = False,
) -> Any:
    """``x`` as a tensor of the framework ``to``, with the same memory, layout, type and values.

    ``copy=False`` raises where memory cannot be shared, ``None`` copies then, and ``True``
    always copies. ``None`` also copies a layout that TVM can hold but its functions refuse.
    Naming another ``device`` copies too. ``allow_writable`` shares read-only
    memory with a framework that cannot protect it.
    """
    source, probe = READERS[type(x)]
    target = BY_NAME.get(to) if type(to) is str else None
    if target is None:
        target = _target(to)
    if copy is not False and copy is not None and not isinstance(copy, int | np.bool):
        raise OptionError(f"copy={copy!r} is not valid. Pass False, None or True.")
    try:
        key, address, held = probe(x)
    except ExchangeError as error:
        key, address, held = _probe_detached(x, source, target, error)
    if device is not None:
        device = _destination(device, source.describe(key).device)
    spec, consumer, share, address_of, obstacle, is_usable = _route(
        source, key, address & _MISALIGNMENT, target, device
    )
    try:
        if share is not None and not copy and (is_usable or copy is not None):
            unwritable = source.why_unwritable(x, held)
            if unwritable is MAY_BE_IMMUTABLE:
                # Sharing it writes nothing.
                unwritable = None
            if unwritable is EXPORTS_A_COPY:
                why = source.why_copied(key) or "its producer exports only a copy"
                obstacle = f"{why}. {_ALLOW_COPY}"
            elif unwritable and not (
                consumer.keeps_read_only or allow_writable or source is target
            ):
                obstacle = (
                    f"{unwritable}, and {consumer.title} cannot mark memory read-only. "
                    f"{_ALLOW_COPY}, or allow_writable=True to share it and never write to it"
                )
            else:
                result = share(x, address, x if held is None else held, unwritable is not None)
                if address_of is None or address_of(result) == address:
                    return result
                obstacle = f"{consumer.title} made a copy of it. {_ALLOW_COPY}"
        if obstacle is not None and copy is not None and not copy:
            consumer.require(spec)
            raise CopyRequiredError(
                f"x ({spec}) cannot be shared with {consumer.title}: {obstacle}."
            )
        return _copy(copying.Source(x, source, spec, address, held), target, device or spec.device)
    except Exception as error:
        reraise(error)


def _target(to: Any) -> Adapter:
    if isinstance(to, ModuleType):
        return adapter_named(to.__name__.partition(".")[0].removesuffix("_ffi"))
    if isinstance(to, str):
        return adapter_named(to)
    if not is_framework_tensor(to):
        raise OptionError(f"to={to!r} must be a framework, its name, or one of its tensors.")
    return adapter_of(to)


def _probe_detached(x: Any, source: Adapter, target: Adapter, error: ExchangeError) -> Probe:
    """From torch to torch the result is ``x`` or torch's own copy, so no derivative is lost."""
    if source is target and source.name == "torch":
        with suppress(ExchangeError):
            return source.probe(source.for_inspection(x))
    raise ExchangeError(f"Cannot convert x: {error}") from error.__cause__


def _destination(device: Any, origin: str) -> str:
    name = read_device(device)
    if name != ANY_CUDA:
        return name
    if cuda_index(origin) is not None:
        return origin
    from layoutbridge.cuda.pointers import current_index

    return f"cuda:{current_index()}"


@lru_cache(maxsize=2048)
def _route(source: Adapter, key: Any, offset: int, target: Adapter, device: str | None) -> Route:
    spec = source.describe(key)._replace(alignment=alignment_of(offset, limit=HOST_ALIGNMENT))
    consumer = consumer_of(target)
    require_supported_device("x", spec.device)
    if spec.dtype.kind == "?":
        raise DTypeError(f"x is {spec.dtype}, which is not supported. Cast it to a numeric type.")
    consumer.require(spec._replace(device=device or spec.device))
    if device not in (None, spec.device):
        return Route(spec, consumer)
    # TVM holds any layout, but its functions check for a compact one and trust the address.
    is_usable = target.name != "tvm" or (spec.layout.is_compact and not consumer.obstacle(spec))
    if target.name == "tvm" and not spec.nbytes:
        # They check the strides even of an empty tensor.
        spec = spec._replace(
            strides=tuple(prod(spec.shape[i + 1 :]) for i in range(len(spec.shape)))
        )
    if source is target and source.name != "dlpack":
        share = _same_array if source.name == "numpy" else _itself
        return Route(spec, consumer, share, is_usable=is_usable)
    if spec.conjugated or spec.negated:
        obstacle: str | None = "its memory holds its values with other signs"
    else:
        obstacle = consumer.obstacle(spec)
    if obstacle is not None:
        return Route(spec, consumer, obstacle=f"{obstacle}. {_ALLOW_COPY}")
    address_of = consumer.address_of if spec.nbytes else None
    return Route(spec, consumer, sharer(source, spec, consumer), address_of, is_usable=is_usable)


def _itself(x: Any, address: int, held: Any, readonly: bool) -> Any:
    return x


def _same_array(x: Any, address: int, held: Any, readonly: bool) -> Any:
    """NumPy's adapter holds the plain array that a subclass or a scalar stands for."""
    return held


def _copy(source: copying.Source, target: Adapter, device: str) -> Any:
    if source.adapter.name == "torch":
        from layoutbridge.exchange.torch import source as torch_source

        if source.adapter is target:
            return torch_source.differentiable_copy(source.x, device)
        if source.spec.conjugated or source.spec.negated:
            return convert(torch_source.resolved(source.x), target.name, copy=None, device=device)
    return copying.copy(source, FOR_COPIES if target is NUMPY else target, device)
