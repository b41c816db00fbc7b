"""Our own GPU kernels, one to a folder."""

from layoutbridge.planning.step import Engine

TRITON = Engine("triton", "kernel", f"{__name__}.launch", compiles=True)
