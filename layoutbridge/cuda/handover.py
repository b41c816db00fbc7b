"""Lend device memory from one stream to another, with no wait on the host.

These run on every conversion, so they call the driver without the slower context managers.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

from layoutbridge.cuda import streams
from layoutbridge.cuda.driver import check, context, cu

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def _is_busy(stream: int) -> bool:
    """Whether queued work is unfinished. Work being captured has not been queued."""
    if streams.is_capturing(stream):
        return False
    # In the default mode, a query would invalidate a capture on any other stream.
    mode = check(cu.cuThreadExchangeStreamCaptureMode(_RELAXED))
    try:
        return bool(cu.cuStreamQuery(stream)[0] == cu.CUresult.CUDA_ERROR_NOT_READY)
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)


def order(first: int, then: int, index: int) -> None:
    """Make later work on ``then`` wait for ``first``, whichever device is current."""
    check(cu.cuCtxPushCurrent(context(index)))
    try:
        streams.order(first, then)
    finally:
        cu.cuCtxPopCurrent()


class Loan:
    """Keeps ``owner`` until the borrower's last view is gone and its stream has finished with it.

    An allocator reuses memory in the order of its own stream, blind to the borrower's.
    """

    __slots__ = ("_index", "_owner", "_stream")

    def __init__(self, owner: object, index: int, stream: Callable[[], int | None]) -> None:
        self._owner, self._index, self._stream = owner, index, stream

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        stream = self._stream() or 0
        check(cu.cuCtxPushCurrent(context(self._index)))
        try:
            if _is_busy(stream):
                streams.hold(self._owner, stream)
        finally:
            cu.cuCtxPopCurrent()
