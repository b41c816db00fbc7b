"""Lists, buffers and objects with ``__array__``: whatever NumPy can make an array of."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from layoutbridge.core.layout import Layout, TensorSpec
from layoutbridge.core.memory import address_of
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.adapter import EXPORTS_A_COPY, Adapter, Probe
from layoutbridge.exchange.numpy.adapter import NumPyAdapter

_PYTHON_VALUES = (list, tuple, range, int, float, complex)
_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")
# Before Python 3.12, only this slot shows that a type has the buffer protocol.
_GET_BUFFER_SLOT = 1
_slot_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


def serves(cls: type) -> bool:
    """Whether NumPy's protocols are the only way to read an instance of ``cls``."""
    if hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__"):
        return False
    # To read a Dask array so would gather it.
    if str(cls.__module__).partition(".")[0] == "dask":
        return False
    return (
        issubclass(cls, _PYTHON_VALUES)
        or any(hasattr(cls, name) for name in _PROTOCOLS)
        or bool(_slot_of(cls, _GET_BUFFER_SLOT))
    )


def _is_copy(x: Any, array: np.ndarray[Any, Any]) -> bool:
    """Some objects, such as PIL's images, copy without saying so. A second look then differs."""
    if isinstance(x, _PYTHON_VALUES):
        return True
    if not array.size:
        return False
    try:
        again = x.__array__(copy=False)
    except (AttributeError, TypeError):
        again = np.asarray(x)
    except ValueError:
        return True
    return address_of(np.asarray(again)) != address_of(array)


class ArrayLikeAdapter(NumPyAdapter):
    is_framework = False

    def probe(self, x: Any) -> Probe:
        try:
            # NumPy would take bytes for one string.
            x = memoryview(x) if isinstance(x, bytes) else x
            array = np.asanyarray(x)
            copier = type(x).__name__ if _is_copy(x, array) else None
        except MemoryError:
            raise
        except Exception as error:
            name = type(x).__name__
            raise ExchangeError(f"NumPy cannot make an array of this {name}: {error}") from error
        key, address, array = super().probe(array)
        return (key, copier), address, (array, copier)

    def describe(self, key: Any) -> TensorSpec:
        return super().describe(key[0])

    def why_copied(self, key: Any) -> str | None:
        return key[1] and f"this {key[1]} has no strided memory to share"

    def why_unwritable(self, x: Any, held: Any) -> str | None:
        array, copier = held
        return EXPORTS_A_COPY if copier else super().why_unwritable(array, array)

    def watch(self, x: Any, written: bool) -> Callable[[], bool]:
        return Adapter.watch(self, x, written)

    def is_transposed(self, x: Any, layout: Layout) -> bool | None:
        return None


ADAPTER = ArrayLikeAdapter()
