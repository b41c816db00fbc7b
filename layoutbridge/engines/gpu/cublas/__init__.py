"""GEMMs and copies by cuBLASLt."""

from layoutbridge.planning.step import Engine

CUBLAS = Engine("cublas", "cublas", f"{__name__}.launch")
