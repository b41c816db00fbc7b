"""GEMM as a C function pointer, for a host that shares its process with Python."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from cffi import FFI

from layoutbridge.core.layout import CPU
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange import dlpack
from layoutbridge.exchange.tensor import Tensor
from layoutbridge.tvm.gemm import call_gemm

SUCCESS, FAILURE = 0, 1

_ffi = FFI()
_GEMM_TYPE = "int(uintptr_t, uintptr_t, uintptr_t, int, int, double, double, uintptr_t)"
# By thread. A threading.local would not do: a C thread may get a fresh Python state at each call.
_messages: dict[int, bytes] = {}
_NO_MESSAGE = b""


def _borrow(name: str, pointer: int) -> Tensor:
    try:
        return Tensor(*dlpack.read_tensor(pointer), None)
    except ExchangeError as error:
        raise ExchangeError(f"Cannot use {name}: {error}") from None


def _gemm(
    a: int, b: int, c: int, transa: int, transb: int, alpha: float, beta: float, stream: int
) -> int:
    _messages.pop(get_ident(), None)
    x, y, out = _borrow("a", a), _borrow("b", b), _borrow("c", c)
    on = None if out.device == CPU else stream
    call_gemm(x, y, out, transa != 0, transb != 0, alpha, beta, stream=on)
    return SUCCESS


def _keep_message(kind: type, error: BaseException, traceback: Any) -> None:
    _messages[get_ident()] = f"{kind.__name__}: {error}".encode(errors="replace")


def _last_error() -> Any:
    # The bytes of a Python object end with a zero, and these live until the thread's next call.
    return _ffi.from_buffer(_messages.get(get_ident(), _NO_MESSAGE))


# On any exception cffi returns ``error``, where ctypes would return an arbitrary value. No ``try``
# could do that: a Ctrl-C that arrives while the host runs is raised before the first statement.
_C_GEMM = _ffi.callback(_GEMM_TYPE, _gemm, error=FAILURE, onerror=_keep_message)
_C_LAST_ERROR = _ffi.callback("char *(void)", _last_error, error=_ffi.from_buffer(_NO_MESSAGE))


def gemm_pointer() -> int:
    """The address of a C function that does what ``call_gemm`` does, and returns 0 on success.

    ``int gemm(const DLTensor* a, const DLTensor* b, DLTensor* c, int transa, int transb,
    double alpha, double beta, void* stream)``
    """
    return int(_ffi.cast("uintptr_t", _C_GEMM))


def last_error_pointer() -> int:
    """The address of ``const char* last_error(void)``, which is ``last_error`` for C."""
    return int(_ffi.cast("uintptr_t", _C_LAST_ERROR))


def last_error() -> str:
    """Why this thread's latest call through ``gemm_pointer`` failed; empty if it succeeded."""
    return _messages.get(get_ident(), _NO_MESSAGE).decode()
