"""Integrations take the calls whose tensors are more than memory: traced, distributed or lazy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from layoutbridge.core.imports import load
from layoutbridge.errors import OptionError
from layoutbridge.exchange.registry import BY_TYPE, note_registered
from layoutbridge.problem.problem import Form

# Their modules load when the first such tensor arrives.
_BUILT_IN = {
    ("torch", "Tensor"): "intercept.torch",
    ("jax", "Array"): "intercept.jax",
    ("jax", "Tracer"): "intercept.jax",
    ("jaxlib", "ArrayImpl"): "intercept.jax",
    ("dask", "Array"): "dask",
}
_MAX_TYPES = 1024


class Integration:
    """Subclass it, and pass an instance to ``register_integration``."""

    def intercepts(self, tensors: Sequence[Any]) -> bool:
        """Whether to take a call. It is asked on every call, so must be cheap and change nothing.

        ``tensors`` are the operands, ``out`` and the values of the options, of any types.
        """
        return True

    def call(
        self, form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]
    ) -> Any:
        """Give the result. ``form`` is ``None`` for ``matmul``, and else stands for subscripts.

        ``compute`` takes the same arguments, so a call can be passed on with other tensors.
        """
        raise NotImplementedError

    def require_memory(self, tensors: Sequence[Any]) -> None:
        """Refuse tensors that plans and ``elementwise``, which read only memory, would misread."""

    @staticmethod
    def compute(form: Form, operands: Sequence[Any], out: Any, options: Mapping[str, Any]) -> Any:
        return load("layoutbridge.calls.entry").route(form, tuple(operands), out, options)


_registered: dict[type, Integration] = {}


class _ByType(dict[type, Integration | None]):
    def __missing__(self, cls: type) -> Integration | None:
        if len(self) >= _MAX_TYPES:
            self.clear()
        found = self[cls] = _find(cls)
        return found


INTEGRATIONS = _ByType()
BY_TYPE.append(INTEGRATIONS)


def _find(cls: type) -> Integration | None:
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
        if name := _BUILT_IN.get((str(base.__module__).partition(".")[0], base.__name__)):
            return load(f"layoutbridge.integrations.{name}").INTEGRATION
    return None


def require_memory(tensors: Sequence[Any]) -> None:
    for integration in {INTEGRATIONS[type(tensor)] for tensor in tensors}:
        if integration is not None:
            integration.require_memory(tensors)


def register_integration(cls: type, integration: Integration) -> None:
    """Ask ``integration`` about every call that has an instance of ``cls`` among its tensors."""
    if not isinstance(cls, type) or not isinstance(integration, Integration):
        raise OptionError("register_integration takes a class and an instance of lb.Integration.")
    _registered[cls] = integration
    note_registered(cls)
