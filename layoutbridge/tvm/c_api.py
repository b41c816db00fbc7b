"""GEMM as a C function pointer, for a host that shares its process with Python."""

from __future__ import annotations

import ctypes
from ctypes import c_double, c_int, c_void_p
from threading import get_ident
from typing import Any

from layoutbridge.core.layout import CPU
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange import dlpack
from layoutbridge.exchange.tensor import Tensor
from layoutbridge.tvm.gemm import call_gemm

SUCCESS, FAILURE = 0, 1

# By thread. A threading.local would not do: a C thread gets a fresh Python state at each call.
_messages: dict[int, ctypes.Array[ctypes.c_char]] = {}
_NO_MESSAGE = ctypes.create_string_buffer(1)


def _borrow(name: str, pointer: int | None) -> Tensor:
    try:
        return Tensor(*dlpack.read_tensor(pointer or 0), None)
    except ExchangeError as error:
        raise ExchangeError(f"Cannot use {name}: {error}") from None


def _gemm(
    a: int, b: int, c: int, transa: int, transb: int, alpha: float, beta: float, stream: int | None
) -> int:
    try:
        _messages.pop(get_ident(), None)
        x, y, out = _borrow("a", a), _borrow("b", b), _borrow("c", c)
        stream = None if out.device == CPU else stream or 0
        call_gemm(x, y, out, transa != 0, transb != 0, alpha, beta, stream=stream)
    except BaseException as error:
        try:
            text = f"{type(error).__name__}: {error}".encode(errors="replace")
            _messages[get_ident()] = ctypes.create_string_buffer(text)
        except BaseException:
            return FAILURE
        return FAILURE
    return SUCCESS


def _last_error() -> int:
    try:
        return ctypes.addressof(_messages.get(get_ident(), _NO_MESSAGE))
    except BaseException:
        return ctypes.addressof(_NO_MESSAGE)


def _c_function(function: Any, *types: Any) -> Any:
    """Wrap a function whose body is one ``try``, and stretch that back over its entry.

    A Ctrl-C that arrives while the host runs is raised as the next Python function is entered,
    before its first statement. ctypes would then return an arbitrary value, often zero.
    """
    code = function.__code__
    # An entry opens with its start and its length, six bits to a byte, and 0x80 marks the first.
    marked_start, *rest = code.co_exceptiontable
    more = rest[0] & 0x40
    length = ((rest[0] & 0x3F) << 6 | rest[1] if more else rest[0]) + (marked_start & 0x3F)
    entry = 0x80, 0x40 | length >> 6, length & 0x3F
    function.__code__ = code.replace(co_exceptiontable=bytes([*entry, *rest[2 if more else 1 :]]))
    return ctypes.CFUNCTYPE(*types)(function)


_C_GEMM = _c_function(_gemm, c_int, *[c_void_p] * 3, c_int, c_int, c_double, c_double, c_void_p)
_C_LAST_ERROR = _c_function(_last_error, c_void_p)


def gemm_pointer() -> int:
    """The address of a C function that does what ``call_gemm`` does, and returns 0 on success.

    ``int gemm(const DLTensor* a, const DLTensor* b, DLTensor* c, int transa, int transb,
    double alpha, double beta, void* stream)``
    """
    return ctypes.cast(_C_GEMM, c_void_p).value or 0


def last_error_pointer() -> int:
    """The address of ``const char* last_error(void)``, which is ``last_error`` for C."""
    return ctypes.cast(_C_LAST_ERROR, c_void_p).value or 0


def last_error() -> str:
    """Why this thread's latest call through ``gemm_pointer`` failed; empty if it succeeded."""
    return _messages.get(get_ident(), _NO_MESSAGE).value.decode()
