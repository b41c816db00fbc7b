"""Our own vector kernels."""

from layoutbridge.planning.step import Engine

SIMD = Engine("simd", "kernel", f"{__name__}.launch", compiles=True)
