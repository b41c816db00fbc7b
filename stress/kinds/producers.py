"""Producers that raise, or return what is no capsule."""

from __future__ import annotations

from typing import Any

import layoutbridge as lb
from stress.case import Case
from stress.roles import VALUES, check_roles, on_device
from tests.places import Foreign

_ERRORS = [
    *(AttributeError, BufferError, KeyError, MemoryError, NotImplementedError, OSError),
    *(RecursionError, RuntimeError, StopIteration, TypeError, ValueError, ZeroDivisionError),
]
_NOT_CAPSULES = [None, 0, "dltensor", b"", (1, 0), VALUES, NotImplemented]
_NOT_DEVICES = [None, 1, (), (1,), (1, 0, 0), (2, None), (2, "zero")]


def producer(case: Case) -> None:
    def fail(*_: Any, **__: Any) -> Any:
        raise error("the producer failed")

    error, capsule, device = case.pick(_ERRORS), case.pick(_NOT_CAPSULES), case.pick(_NOT_DEVICES)
    members = case.pick(
        [
            {"__dlpack__": fail},
            {"__dlpack__": None},
            {"__dlpack__": fail, "ndim": property(fail)},
            {"__dlpack__": property(fail)},
            {"__dlpack__": fail, "__dlpack_device__": property(fail)},
            {"__dlpack__": lambda self, **_: capsule},
            {"__dlpack__": fail, "__dlpack_device__": fail},
            {"__dlpack__": fail, "__dlpack_device__": lambda self: device},
        ]
    )
    x = type("Broken", (Foreign,), members)(on_device(case, VALUES))
    check_roles(case, x, lb.ExchangeError)
