"""Hook a function in place, and put it back as it was.

A wrapper under the function's name would miss ``@`` and every reference taken earlier. It would
also break whatever knows the function by identity: Numba, TorchScript, ``__array_ufunc__`` and
``__torch_function__``. So the object stays, and only the pointer through which Python calls it
(PEP 590) is changed.

A hook takes the call's arguments. It returns the result; or ``None`` to leave the call to the
framework; or a ``functools.partial``, to leave it and then be given the framework's result.
"""

from __future__ import annotations

import ctypes
import sys
import sysconfig
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any

from layoutbridge.core.memory import WORDS
from layoutbridge.errors import BackendError

Hook = Callable[..., Any]

_MOST_GATES = 64
_HAS_VECTORCALL = 1 << 11
# A type's ``tp_basicsize`` follows its header, its length and its name. ``tp_vectorcall_offset``
# is the third word after it.
_SIZE_FIELD = object.__basicsize__ + 16
_gates: list[Gate] = []


@cache
def _native() -> tuple[Any, int, int]:
    """The module that describes the gate, the index of its first record's word, and its address."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise BackendError("accelerate needs CPython with its GIL. Call lb.matmul or lb.einsum.")
    if find_spec("llvmlite") is None:
        raise BackendError("accelerate needs llvmlite: pip install '.[fast]'.")
    from layoutbridge.integrations.accelerate import gate_code

    size = ctypes.c_size_t
    allocate = ctypes.PYFUNCTYPE(size, size, size)(("PyMem_RawCalloc", ctypes.pythonapi))
    records = allocate(_MOST_GATES * len(gate_code.Record), 8)
    return gate_code, records // 8, gate_code.build(records)


def _slot_of(function: Any) -> int:
    """The index of the word through which Python calls a function. Nothing is taken on trust."""
    kind = type(function)
    size, _, _, offset = WORDS[(id(kind) + _SIZE_FIELD) // 8 :][:4]
    is_sound = size == kind.__basicsize__ and object.__basicsize__ <= offset < size
    if not (kind.__flags__ & _HAS_VECTORCALL and is_sound) or len(_gates) == _MOST_GATES:
        raise BackendError(
            f"accelerate cannot hook {function!r} in these releases of Python and its library. "
            "Call lb.matmul or lb.einsum."
        )
    return (id(function) + offset) // 8


class Gate:
    """Sends the calls of a function that is written in C to ``hook``, while it is open.

    It is never freed, because a call may still be passing through when it is closed.
    """

    def __init__(self, function: Any, hook: Hook, least: int = 0) -> None:
        code, first, self._address = _native()
        self.hook, self._least, self._slot = hook, least, _slot_of(function)
        self._original = WORDS[self._slot]
        # A function that takes its arguments in a tuple has an empty slot.
        self._self = function if self._original else function.__call__
        original = self._original or code.python_function("PyObject_Vectorcall")
        start = first + len(_gates) * len(code.Record)
        _gates.append(self)
        for index, word in enumerate((id(function), id(hook), original, id(self._self)), start):
            WORDS[index] = word
        self._least_field = start + code.Record.LEAST

    def open(self, to_all: bool) -> None:
        """Without ``to_all``, calls on few NumPy elements go straight to the framework."""
        WORDS[self._least_field] = 0 if to_all else self._least
        WORDS[self._slot] = self._address

    def close(self) -> None:
        WORDS[self._slot] = self._original


def _forward(*arguments: Any, **keywords: Any) -> Any:
    gated: Any = "the gated function"
    return gated(*arguments, **keywords)


class CodeGate(Gate):
    """The same for a function in Python, whose code the interpreter runs without that pointer."""

    def __init__(self, function: Any, hook: Hook) -> None:
        code = self._code = function.__code__
        twin = FunctionType(code, function.__globals__, None, function.__defaults__)
        twin.__kwdefaults__ = function.__kwdefaults__
        self._function, self._twin, gated = function, twin, partial(twin)
        super().__init__(gated, hook)
        constants = tuple(gated if isinstance(x, str) else x for x in _forward.__code__.co_consts)
        self._forwarding = _forward.__code__.replace(co_consts=constants, co_name=code.co_name)

    def open(self, to_all: bool) -> None:
        super().open(to_all)
        # With this, inspect still finds the function's own signature and source.
        vars(self._function).setdefault("__wrapped__", self._twin)
        self._function.__code__ = self._forwarding

    def close(self) -> None:
        self._function.__code__ = self._code
        if vars(self._function).get("__wrapped__") is self._twin:
            del vars(self._function)["__wrapped__"]
        super().close()
