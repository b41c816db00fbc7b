"""NumPy takes any host layout. Its array interface, unlike its DLPack import, takes any type."""

from __future__ import annotations

from typing import Any

import numpy as np

from layoutbridge.core.dtypes import to_numpy
from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.errors import DeviceError
from layoutbridge.exchange.consumer import Consumer, Importer
from layoutbridge.exchange.numpy.adapter import address_of


class SharedMemory:
    """The ``base`` of a converted array."""

    __slots__ = ("__array_interface__", "owner")
    __array_interface__: dict[str, Any]
    owner: object


class NumPyConsumer(Consumer):
    title = "NumPy"
    keeps_read_only = True
    address_of = staticmethod(address_of)  # type: ignore[assignment]

    def require(self, spec: TensorSpec) -> None:
        if spec.device != CPU:
            raise DeviceError(
                f"NumPy cannot hold a tensor on {spec.device}. Pass device='cpu' to copy it there."
            )

    def obstacle(self, spec: TensorSpec) -> str | None:
        return None

    def importer(self, spec: TensorSpec) -> Importer:
        dtype, asarray = to_numpy(spec.dtype), np.asarray
        # The interface has no names for the types of ml_dtypes.
        named = dtype.isbuiltin == 1
        shape, strides = spec.byte_layout
        typestr = dtype.str if named else f"u{dtype.itemsize}"
        fixed = {"version": 3, "shape": shape, "strides": strides, "typestr": typestr}

        def take(address: int, owner: object, readonly: bool) -> Any:
            base = SharedMemory()
            base.owner = owner
            base.__array_interface__ = interface = fixed.copy()
            interface["data"] = address, readonly
            return asarray(base) if named else asarray(base).view(dtype)

        return take


CONSUMER = NumPyConsumer
