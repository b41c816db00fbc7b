"""What an adapter says about its framework's CUDA streams and device memory."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from layoutbridge.core.dtypes import DType
from layoutbridge.exchange import dlpack

# Takes what keeps a tensor's memory valid, and a stream that has been given work on it.
Keeper = Callable[[Any, int], None]


class StreamRules:
    # Whether its programs capture CUDA graphs, with memory that a graph may keep using.
    can_capture = False
    # If it has a quick one: its own compact copy of a tensor with the axes in an order, made on its
    # current stream, and the address of that.
    permuted: Callable[[Any, tuple[int, ...]], tuple[Any, int]] | None = None

    def quick_allocator(self, dtype: DType, device: str) -> Callable[..., tuple[Any, int]] | None:
        """Like ``allocator``, for any shape: it takes a shape, strides and the stream."""
        return None

    def current_stream(self, index: int) -> int | None:
        """The stream on which the framework orders its work and its frees, if it has one."""
        return None

    def is_ready(self, x: Any) -> bool:
        """Whether the values of ``x`` are known to be final, so that no stream need wait."""
        return False

    def precede(self, x: Any, stream: int) -> None:
        """Make ``stream`` wait for the values of ``x``. Used if there is no current stream."""
        if hasattr(x, "__dlpack__"):
            dlpack.request(x, stream)
        else:
            from layoutbridge.exchange import array_interface

            array_interface.precede(x, stream)

    def using_stream(self, stream: int, index: int) -> AbstractContextManager[Any]:
        """A context in which the framework allocates for ``stream``."""
        return nullcontext()

    def scratch(self, size: int, index: int, stream: int) -> tuple[Any, int]:
        """Device memory for one call and its address. Dropping it frees it in stream order."""
        from layoutbridge.cuda.pool import Scratch

        block = Scratch(size, index, stream)
        return block, block.address

    def keeper(self, index: int) -> Keeper:
        """A way to stop the framework reusing memory before another stream has finished with it."""
        from layoutbridge.cuda.keepalive import hold

        return hold

    def lasting_memory(self, size: int, index: int, stream: int) -> tuple[Any, int]:
        """With ``can_capture``: memory for a result of the current capture, and its address."""
        return self.scratch(size, index, stream)
