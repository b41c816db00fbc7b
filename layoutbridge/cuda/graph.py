"""One kernel launch as a CUDA graph, which the driver queues in two thirds of the time."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from layoutbridge.cuda.driver import check, cu, entered, outside_capture

_GEOMETRY = (*(f"{x}Dim{axis}" for x in ("grid", "block") for axis in "XYZ"), "sharedMemBytes")


class Graph:
    """Launch ``handle`` while holding ``lock``, as graphs are not safe between threads.

    It is built, not captured: a capture fails any thread that synchronises the device meanwhile.
    """

    def __init__(self, index: int, function: Any, config: Any, parameters: int) -> None:
        node = cu.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = function, parameters
        for field in _GEOMETRY:
            setattr(node, field, getattr(config, field))
        graph = check(cu.cuGraphCreate(0))
        try:
            check(cu.cuGraphAddKernelNode(graph, None, 0, node))
            self.handle = check(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)
        self.lock = threading.Lock()
        weakref.finalize(self, _destroy, self.handle, index).atexit = False


def _destroy(handle: Any, index: int) -> None:
    """The driver lets a launch that is still queued finish first."""
    with entered(index), outside_capture():
        cu.cuGraphExecDestroy(handle)
