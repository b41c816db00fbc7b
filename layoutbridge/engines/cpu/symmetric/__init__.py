"""Symmetric and Hermitian results: one triangle, and its mirror image."""

from layoutbridge.planning.step import Engine

KERNELS = Engine("simd", "kernel", f"{__name__}.launch", compiles=True)
LIBRARY = Engine("numpy", "blas", f"{__name__}.launch")
