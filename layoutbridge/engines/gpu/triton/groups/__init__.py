"""Ragged, gathered and listed products, whose programs find their own group on the device."""

from layoutbridge.planning.step import Engine

UPLOAD = Engine("upload", "kernel", f"{__name__}.launch")
LISTED = Engine("triton", "kernel", f"{__name__}.launch", compiles=True)
