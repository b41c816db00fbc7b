"""Checked driver calls, devices and their primary contexts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from layoutbridge.errors import BackendError, DeviceError

__all__ = [
    "RELAXED",
    "check",
    "context",
    "cu",
    "device_attribute",
    "device_name",
    "entered",
    "is_current",
    "on_device",
    "outside_capture",
]

RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def check(result: tuple[Any, ...]) -> Any:
    """Unpack the ``(status, value)`` of a driver call, raising on failure."""
    if result[0]:
        raise BackendError(f"The CUDA driver failed with {result[0].name}.")
    return result[-1]


@cache
def context(index: int) -> Any:
    """The primary context of a device, which every framework shares."""
    try:
        check(cu.cuInit(0))
    except RuntimeError as error:
        raise BackendError(f"No usable CUDA driver was found: {error}") from error
    count = check(cu.cuDeviceGetCount())
    if not 0 <= index < count:
        raise DeviceError(f"There is no device cuda:{index}; {count} CUDA device(s) are visible.")
    return check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index))))


def device_attribute(index: int, name: str) -> int:
    context(index)
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(attribute, index)))


def device_name(index: int) -> str:
    context(index)
    name: bytes = check(cu.cuDeviceGetName(256, index))
    return name.partition(b"\0")[0].decode()


def is_current(index: int) -> bool:
    """Whether this thread is in a context of the device: the primary one, or a green one."""
    status, device = cu.cuCtxGetDevice()
    return not status and int(device) == index


@contextmanager
def entered(index: int) -> Iterator[None]:
    """Make a device current in this thread, then restore the one before."""
    primary = context(index)
    if is_current(index):
        yield
        return
    check(cu.cuCtxPushCurrent(primary))
    try:
        yield
    finally:
        check(cu.cuCtxPopCurrent())


def on_device(index: int, function: Callable[..., object], *arguments: Any) -> None:
    """Call a function with a device current. Mostly it is already, and ``entered`` is slow."""
    if cu.cuCtxGetCurrent()[1] == context(index):
        function(*arguments)
    else:
        with entered(index):
            function(*arguments)


@contextmanager
def outside_capture() -> Iterator[None]:
    """Let this thread make set-up calls that would otherwise invalidate a graph capture."""
    previous = check(cu.cuThreadExchangeStreamCaptureMode(RELAXED))
    try:
        yield
    finally:
        check(cu.cuThreadExchangeStreamCaptureMode(previous))
