"""A device, as any framework spells it."""

from __future__ import annotations

import re
from numbers import Integral
from typing import Any

from layoutbridge.core.layout import CPU
from layoutbridge.errors import DeviceError
from layoutbridge.exchange import dlpack

# CUDA, with the ordinal left to the caller.
ANY_CUDA = "cuda"

_NAME = re.compile(r"(cpu|cuda|gpu)(?::([0-9]{1,4}))?")


def read_device(device: Any) -> str:
    """``"cpu"``, ``"cuda:N"`` or ``ANY_CUDA``."""
    match = _NAME.fullmatch(_spell(device).strip().lower())
    if match is None:
        raise DeviceError(f"device={device!r} is not supported. Pass 'cpu', 'cuda' or 'cuda:N'.")
    if match[1] == CPU:
        return CPU
    return ANY_CUDA if match[2] is None else f"cuda:{int(match[2])}"


def _spell(device: Any) -> str:
    if isinstance(device, tuple) and len(device) == 2:
        return dlpack.device_name(*device)
    if isinstance(device, Integral):
        return f"cuda:{device}"
    if hasattr(device, "local_hardware_id"):  # JAX
        return f"{device.platform}:{device.local_hardware_id or 0}"
    if type(device).__module__.startswith("cupy"):
        return f"cuda:{getattr(device, 'id', None)}"
    return str(device)
