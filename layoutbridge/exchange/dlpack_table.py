"""The layouts of many matrices at once, through DLPack's table of C functions."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from layoutbridge.core.memory import WORDS, address_of
from layoutbridge.engines import kernel_cache
from layoutbridge.engines.cpu.simd import native
from layoutbridge.engines.cpu.simd.steps import Module
from layoutbridge.engines.registry import Unavailable
from layoutbridge.exchange.dlpack import VERSION, capsule_pointer

# The word of that table which points to dltensor_from_py_object_no_sync.
_DESCRIBE = 5


@cache
def _describer(cls: Any) -> int:
    first = capsule_pointer(cls.__dlpack_c_exchange_api__, b"dlpack_exchange_api") >> 3
    return WORDS[first + _DESCRIBE] if ctypes.c_uint32(WORDS[first]).value == VERSION[0] else 0


@cache
def _tabulator() -> Any:
    source = Path(__file__).with_name("dlpack_table_code.py")
    module = Module(f"{__name__}_code", kernel_cache.fingerprint("llvmlite", source))
    try:
        (address,) = native.functions(module, "tabulate")
    except Unavailable:
        return None
    # Such a function keeps the GIL, and raises whatever error the framework has set.
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 5)(address)


def table_of(tensors: Sequence[Any], cls: type) -> Any:
    """Rows of addresses, both extents and both strides, or ``None`` to read the tensors singly.

    All must be instances of ``cls``. They get a table if they are matrices of one type and device.
    """
    if not ((describe := _describer(cls)) and (tabulate := _tabulator())):
        return None
    objects = np.fromiter(tensors, object, count := len(tensors))
    table = np.empty((5, count), np.int64)
    return table if tabulate(describe, address_of(objects), count, address_of(table)) else None
