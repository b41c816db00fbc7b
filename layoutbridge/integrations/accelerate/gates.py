"""Hook a function in place, and put it back as it was.

A wrapper under the function's name would miss ``@`` and every reference taken earlier. It would
also break whatever knows the function by identity: Numba, TorchScript, ``__array_ufunc__`` and
``__torch_function__``. So the object stays, and only the pointer through which Python calls it
(PEP 590) is changed.

A hook takes the call's arguments. It returns the result; or ``None`` to leave the call to the
framework; or ``False``, ``BRIEF`` or ``SHORT``, to leave the next calls like it as well; or a
``functools.partial``, to leave it and then be given the framework's result.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import sysconfig
from collections.abc import Callable, Iterable
from functools import cache, partial
from importlib.util import find_spec
from types import FunctionType
from typing import Any

from layoutbridge.core.memory import WORDS
from layoutbridge.errors import BackendError
from layoutbridge.integrations.accelerate.calls import Function
from layoutbridge.integrations.accelerate.gate_records import MEMO_WORDS, Record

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
    # A full collection would take longer than all the rest, once torch is loaded.
    collecting = gc.isenabled()
    gc.disable()
    try:
        from layoutbridge.integrations.accelerate import gate_code

        records = _lasting(_MOST_GATES * len(Record))
        return gate_code, records, gate_code.build(8 * records, 8 * _lasting(MEMO_WORDS))
    finally:
        if collecting:
            gc.enable()


def _lasting(words: int) -> int:
    """The index of the first of so many zeros, which stay until the process ends."""
    size = ctypes.c_size_t
    allocate = ctypes.PYFUNCTYPE(size, size, size)(("PyMem_RawCalloc", ctypes.pythonapi))
    if not (address := allocate(words, 8)):
        raise MemoryError
    return int(address) // 8


def _write(first: int, words: Iterable[int]) -> int:
    for index, word in enumerate(words, first):
        WORDS[index] = word
    return first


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

    def __init__(self, target: Any, hook: Hook, function: Function) -> None:
        self.hook, self._function, self._slot = hook, function, _slot_of(target)
        code, first, self._address = _native()
        self._original, self._reader = WORDS[self._slot], function.framework.reader
        # A function that takes its arguments in a tuple has an empty slot.
        self._self = target if self._original else target.__call__
        original = self._original or code.python_function("PyObject_Vectorcall")
        reader = self._reader and 8 * _write(_lasting(len(self._reader)), map(id, self._reader))
        words = id(target), id(hook), original, id(self._self), reader or 0
        self._record = _write(first + len(_gates) * len(Record), words)
        _gates.append(self)

    def open(self, sifts: bool, remembers: bool) -> None:
        """Unless it ``sifts``, the hook sees even the smallest calls."""
        WORDS[self._record + Record.LEAST] = self._function.least * sifts
        WORDS[self._record + Record.LARGE] = self._function.large * remembers
        WORDS[self._slot] = self._address

    def close(self) -> None:
        WORDS[self._slot] = self._original


def _forward(*arguments: Any, **keywords: Any) -> Any:
    gated: Any = "the gated function"
    return gated(*arguments, **keywords)


class CodeGate(Gate):
    """The same for a function in Python, whose code the interpreter runs without that pointer."""

    def __init__(self, target: Any, hook: Hook, function: Function) -> None:
        code = self._code = target.__code__
        twin = FunctionType(code, target.__globals__, None, target.__defaults__)
        twin.__kwdefaults__ = target.__kwdefaults__
        self._target, self._twin, gated = target, twin, partial(twin)
        super().__init__(gated, hook, function)
        constants = tuple(gated if isinstance(x, str) else x for x in _forward.__code__.co_consts)
        self._forwarding = _forward.__code__.replace(co_consts=constants, co_name=code.co_name)

    def open(self, sifts: bool, remembers: bool) -> None:
        super().open(sifts, remembers)
        # With this, inspect still finds the function's own signature and source.
        vars(self._target).setdefault("__wrapped__", self._twin)
        self._target.__code__ = self._forwarding

    def close(self) -> None:
        self._target.__code__ = self._code
        if vars(self._target).get("__wrapped__") is self._twin:
            del vars(self._target)["__wrapped__"]
        super().close()


class MethodGate(Gate):
    """The same for a method that a class in Python inherits from one in C."""

    def __init__(self, cls: type, name: str, hook: Hook, function: Function) -> None:
        gated = partial(getattr(cls, name))
        super().__init__(gated, hook, function)
        self._cls, self._name, self._method = cls, name, lambda *arguments: gated(*arguments)

    def open(self, sifts: bool, remembers: bool) -> None:
        super().open(sifts, remembers)
        if self._name not in vars(self._cls):
            setattr(self._cls, self._name, self._method)

    def close(self) -> None:
        if vars(self._cls).get(self._name) is self._method:
            delattr(self._cls, self._name)
        super().close()
