"""Many products of different sizes in one job, by the vector kernels or by a loop over BLAS."""

from layoutbridge.planning.step import Engine

KERNELS = Engine("simd", "kernel", f"{__name__}.launch", compiles=True)
LIBRARY = Engine("numpy", "blas", f"{__name__}.launch")
