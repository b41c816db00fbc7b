"""DLPack capsules built field by field, most of them impossible."""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from typing import Any

import layoutbridge as lb
from stress.case import Case
from stress.roles import VALUES, check_roles, on_device

_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_VERSIONED, _LEGACY = b"dltensor_versioned", b"dltensor"


class _Managed(ctypes.Structure):
    """``DLManagedTensorVersioned``. From ``data`` on, it is the unversioned structure."""

    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32)),
        *(("context", c_uint64), ("deleter", c_uint64), ("flags", c_uint64)),
        *(("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32), ("rank", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", c_uint64), ("strides", c_uint64), ("offset", c_uint64)),
        *(("legacy_context", c_uint64), ("legacy_deleter", c_uint64)),
    )


class Forged:
    """A producer of ``VALUES`` whose descriptor has some fields replaced."""

    def __init__(self, case: Case, changes: dict[str, Any]) -> None:
        self._memory = on_device(case, VALUES)
        fields = {"major": 1, "rank": 2, "code": 2, "bits": 32, "lanes": 1}
        fields |= {"data": self._memory.data_ptr(), "device_type": 1 + case.machine.is_gpu}
        fields |= {"shape": (3, 4), "strides": (4, 1), "name": _VERSIONED} | changes
        fields["data"] -= fields.pop("back", 0)
        self._name, self._arrays = fields.pop("name"), []
        for field in ("shape", "strides"):
            if isinstance(fields[field], tuple):
                self._arrays.append((c_int64 * len(fields[field]))(*fields[field]))
                fields[field] = ctypes.addressof(self._arrays[-1])
        self._managed = _Managed(**fields)

    def __dlpack__(self, **_: Any) -> Any:
        start = _Managed.data.offset if self._name == _LEGACY else 0
        return _new_capsule(ctypes.addressof(self._managed) + start, self._name, None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._managed.device_type, self._managed.device_id


def _faults(case: Case) -> list[tuple[dict[str, Any], tuple[type[lb.LayoutBridgeError], ...]]]:
    """Changes to the descriptor, each with the errors that may refuse it."""

    def between(low: int, high: int) -> int:
        """Small magnitudes as often as large ones."""
        return low + (int(case.rng.integers(high - low)) >> int(case.rng.integers(62)))

    huge, sign, pick = 2**63 - 1 - between(0, 2**62), case.pick([1, -1]), case.pick
    impossible = [
        {"rank": pick([-between(1, 2**31), between(65, 2**31)])},
        {"shape": pick([(-between(1, 2**63), 4), (3, -1), (-3, -4), (0, -1)])},
        {"shape": pick([(huge, 4), (3, huge), (huge, huge)]), "strides": pick([0, (4, 1), (0, 0)])},
        {"strides": pick([(sign * 2**61, 1), (4, sign * (2**60 + 1)), (-(2**63), 1), (2**59, 1)])},
        {"shape": pick([0, 8, 2**63, 2**64 - 8])},
        {"strides": pick([8, 2**63, 2**64 - 8])},
        {"data": 0, "offset": pick([0, 16, 2**20])},
        {"data": pick([16, 2**63, 2**64 - 16])},
        {"offset": pick([2**62, 2**63])},
        {"major": pick([0, 2, between(2, 2**32)]), "name": _VERSIONED},
        {"name": pick([b"used_dltensor", b"used_dltensor_versioned", b"other", b"", None])},
    ]
    untyped = [
        {"lanes": pick([0, 2, 4, between(2, 2**16)])},
        {"code": pick([3, between(18, 256)])},
        {"bits": pick([0, 1, 7, 24, 33, 128, 255])},
    ]
    misplaced = {"device_type": pick([0, -1, 4, 7, 8, 10, between(19, 2**31)])}
    harmless = [
        {"strides": 0},
        {"minor": between(0, 2**32)},
        {"back": (offset := between(0, 2**20)), "offset": offset},
        {"flags": pick([1, 2, 3, 2**40])},
    ]
    return [
        *((changes, (lb.ExchangeError,)) for changes in impossible),
        *((changes, (lb.DTypeError, lb.ExchangeError)) for changes in untyped),
        (misplaced, (lb.DeviceError,)),
        *((changes, ()) for changes in harmless),
    ]


def descriptor(case: Case) -> None:
    changes, errors = case.pick(_faults(case))
    try:
        producer = Forged(case, {"name": case.pick([_VERSIONED, _LEGACY])} | changes)
        check_roles(case, producer, *errors)
    except Exception as error:
        error.add_note(f"the descriptor had {changes}")
        raise
