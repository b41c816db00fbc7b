"""Which adapter serves which type. An adapter's module loads when its first tensor arrives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from layoutbridge.core.imports import load
from layoutbridge.core.layout import TensorSpec, require_supported_device
from layoutbridge.errors import BackendError, ExchangeError, OptionError
from layoutbridge.exchange.adapter import UNKNOWN, Adapter, CapsuleAdapter, Probe, TensorAdapter
from layoutbridge.exchange.dlpack import CapsuleType
from layoutbridge.exchange.numpy import array_like
from layoutbridge.exchange.tensor import Tensor

FRAMEWORKS = ("numpy", "torch", "cupy", "jax", "tvm")

# The tensor classes of the built-in frameworks, named so that none needs importing.
_CLASSES = {
    ("numpy", "ndarray"): "numpy",
    ("numpy", "generic"): "numpy",
    ("torch", "Tensor"): "torch",
    ("cupy", "ndarray"): "cupy",
    ("jax", "Array"): "jax",
    ("jax", "Tracer"): "jax",
    ("jaxlib", "ArrayImpl"): "jax",
    ("tvm_ffi", "Tensor"): "tvm",
}
_MAX_TYPES = 1024

BY_NAME: dict[str, Adapter] = {UNKNOWN.name: UNKNOWN}
_registered: dict[type, Adapter] = {Tensor: TensorAdapter(), CapsuleType: CapsuleAdapter()}


class _Readers(dict[type, tuple[Adapter, Callable[[Any], Probe]]]):
    """Maps a type to its adapter and that adapter's bound ``probe``."""

    def __missing__(self, cls: type) -> tuple[Adapter, Callable[[Any], Probe]]:
        if len(self) >= _MAX_TYPES:
            self.clear()
        adapter = _find(cls)
        entry = self[cls] = adapter, adapter.probe
        return entry


READERS = _Readers()
# The classes for which users have registered anything, and the tables that this outdates.
REGISTERED: set[type] = set()
BY_TYPE: list[dict[type, Any]] = [READERS]


def note_registered(cls: type) -> None:
    REGISTERED.add(cls)
    for table in BY_TYPE:
        table.clear()


def _find(cls: type) -> Adapter:
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
        name = _CLASSES.get((str(base.__module__).partition(".")[0], base.__name__))
        if name is not None:
            return adapter_named(name)
    return array_like.ADAPTER if array_like.serves(cls) else UNKNOWN


def adapter_of(x: object) -> Adapter:
    return READERS[type(x)][0]


def look_at(name: str, x: object, verb: str) -> tuple[TensorSpec, int, Any]:
    """The layout, address and holder of a tensor that no result will depend on."""
    adapter = adapter_of(x)
    try:
        key, address, held = adapter.probe(adapter.for_inspection(x))
    except ExchangeError as error:
        raise type(error)(f"Cannot {verb} {name}: {error}") from error
    spec = adapter.describe(key)
    require_supported_device(name, spec.device)
    return spec, address, held


def is_framework_tensor(x: object) -> bool:
    """Whether ``x`` can stand for its framework, as it does in ``like=``."""
    if (adapter := adapter_of(x)) is not UNKNOWN:
        return adapter.is_framework
    protocols = "__dlpack__", "__cuda_array_interface__"
    return not isinstance(x, type) and any(hasattr(x, name) for name in protocols)


def adapter_named(name: str) -> Adapter:
    """The adapter of a framework named in any letter case."""
    if name in BY_NAME:
        return BY_NAME[name]
    name = name.strip().lower()
    if name not in BY_NAME:
        if name not in FRAMEWORKS:
            known = ", ".join(dict.fromkeys([*FRAMEWORKS, *BY_NAME]))
            raise OptionError(f"There is no framework named {name!r}. Choose from {known}.")
        try:
            BY_NAME[name] = load(f"layoutbridge.exchange.{name}.adapter").ADAPTER
        except ImportError as error:
            raise BackendError(
                f"{name} cannot be imported ({error}). Install it: pip install '.[{name}]'."
            ) from error
    return BY_NAME[name]


def register_adapter(cls: type, adapter: Adapter) -> None:
    """Serve ``cls`` and its subclasses with ``adapter``, which ``like=`` can then name."""
    if not isinstance(cls, type) or not isinstance(adapter, Adapter):
        raise OptionError("register_adapter takes a class and an instance of lb.Adapter.")
    _registered[cls] = adapter
    if adapter.name != UNKNOWN.name:
        BY_NAME[adapter.name.lower()] = adapter
    note_registered(cls)
