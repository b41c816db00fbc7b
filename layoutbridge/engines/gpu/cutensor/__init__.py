"""Contractions, sums and elementwise operations by cuTENSOR."""

from layoutbridge.planning.step import Engine

CUTENSOR = Engine("cutensor", "cutensor", f"{__name__}.launch")
