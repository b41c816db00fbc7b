"""How many threads the process's other libraries are allowed at this moment."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


@cache
def libraries() -> list[Any]:
    """The BLAS and OpenMP libraries that were loaded before the first call on the host."""
    found = ThreadpoolController().lib_controllers
    # One that was built without threads, as PySCF's is, says nothing of what the user allows.
    return [x for x in found if getattr(x, "threading_layer", None) != "disabled"]


def thread_limit(wanted: int) -> int:
    """``wanted``, or fewer if BLAS, OpenMP or torch is limited to fewer."""
    limits = [library.get_num_threads() for library in libraries()]
    if torch_limit := getattr(sys.modules.get("torch"), "get_num_threads", None):
        limits.append(torch_limit())
    if not limits:
        asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
        limits = [int(asked)] if asked.isdecimal() else []
    return min([wanted, *filter(None, limits)])
