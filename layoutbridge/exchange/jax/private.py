"""Every private name of JAX that we use, each with what serves if a release drops it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from layoutbridge.exchange import dlpack


def _export(x: Any, stream: int | None) -> Any:
    return x.__dlpack__(stream=stream)


class _Exported:
    """``from_dlpack`` takes a producer, not a capsule."""

    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(dlpack.read_capsule(self.capsule)[0].device)


def _import(capsule: Any, device: Any, stream: int | None) -> Any:
    return jax.dlpack.from_dlpack(_Exported(capsule))


try:
    from jaxlib import _jax
except ImportError:
    _jax = None

# The public functions end in these, after taking as long again over what we settle once.
export_array: Callable[[Any, int | None], Any] = getattr(
    _jax, "buffer_to_dlpack_managed_tensor", _export
)
import_array: Callable[[Any, Any, int | None], Any] = getattr(
    _jax, "dlpack_managed_tensor_to_buffer", _import
)


def weakly_typed(x: Any) -> Any:
    """``x`` with the weak type of a Python number, which no public function gives an array."""
    try:
        return jax.lax.convert_element_type_p.bind(
            x, new_dtype=x.dtype, weak_type=True, sharding=None
        )
    except (AttributeError, TypeError):
        return x
