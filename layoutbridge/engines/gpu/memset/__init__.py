"""Fills by the driver's memset."""

from layoutbridge.planning.step import Engine

MEMSET = Engine("driver", "cublas", f"{__name__}.launch")
