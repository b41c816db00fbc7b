"""Which device a bare pointer, or no pointer at all, belongs to."""

from __future__ import annotations

from layoutbridge.cuda.driver import check, cu
from layoutbridge.errors import DeviceError, ExchangeError


def current_index() -> int:
    """The device that is current in this thread, or the first one."""
    try:
        check(cu.cuInit(0))
    except RuntimeError as error:
        raise DeviceError(f"No CUDA device is usable: {error}") from error
    status, device = cu.cuCtxGetDevice()
    return 0 if status else int(device)


def index_of(address: int) -> int:
    """The device that holds an address. An empty tensor's NULL counts as the current one."""
    current = current_index()
    if not address:
        return current
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, index = cu.cuPointerGetAttribute(ordinal, address)
    if status:
        raise ExchangeError(f"CUDA does not know the address {address:#x} ({status.name}).")
    return int(index)
