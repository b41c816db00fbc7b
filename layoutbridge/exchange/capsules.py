"""Take a bare capsule over, so that no later consumer can free the memory under our view."""

from __future__ import annotations

from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any

from layoutbridge.exchange.dlpack import capsule_function

_new = capsule_function("New", py_object, c_void_p, c_void_p, c_void_p)
_get_pointer = capsule_function("GetPointer", c_void_p, py_object, c_void_p)
_get_name, _get_context, _get_destructor = (
    capsule_function(f"Get{field}", c_void_p, py_object)
    for field in ("Name", "Context", "Destructor")
)
_set_name, _set_context, _set_destructor = (
    capsule_function(f"Set{field}", c_int, py_object, c_void_p)
    for field in ("Name", "Context", "Destructor")
)
# A capsule only points to its name, so these must stay alive.
_USED = {name: b"used_" + name for name in (b"dltensor", b"dltensor_versioned")}


def consume(capsule: Any) -> Any:
    """Mark ``capsule`` used, and return a twin whose destructor is still the producer's own."""
    name = _get_name(capsule)
    used = _USED[c_char_p(name).value or b""]
    twin = _new(_get_pointer(capsule, name), name, None)
    destructor = _get_destructor(capsule)
    _set_context(twin, _get_context(capsule))
    _set_destructor(capsule, None)
    _set_name(capsule, used)
    _set_destructor(twin, destructor)
    return twin
