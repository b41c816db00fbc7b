"""Compile kernels through Numba, which keeps them on disk."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from layoutbridge.engines.cpu.simd.kernels import copy, tile
from layoutbridge.engines.cpu.steps import Mover, Tile

_WORD = numba.int64
# A kernel takes the addresses of its header, of x, y and out, and of a frame.
KERNEL = numba.void(_WORD, _WORD, _WORD, _WORD, _WORD)

_by_name: dict[str, Tile | Mover] = {}

if hasattr(os, "register_at_fork"):
    # A child must not inherit a compiler that another thread is in the middle of using.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


@cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def compiled(decorator: Callable[..., Any], function: Any, variant: str, **options: Any) -> Any:
    """Compile a function, or load it. Each variant has cache files of its own.

    Numba notices edits only to the function's own file, and processes that add different
    variants to one index at once can mix them up.
    """
    function.__qualname__ = "k" + hashlib.sha256(_sources() + variant.encode()).hexdigest()[:24]
    try:
        return decorator(cache=True, **options)(function)
    except (OSError, RuntimeError):
        # No directory can be written, so every process compiles for itself.
        return decorator(**options)(function)


@intrinsic(prefer_literal=True)
def _body(context: Any, name: Any, header: Any, x: Any, y: Any, out: Any, frame: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        spec: Any = _by_name[name.literal_value]
        (tile if isinstance(spec, Tile) else copy).emit(builder, spec, *arguments[1:])

    return numba.void(name, *KERNEL.args), generate


@cache
def kernel(spec: Tile | Mover) -> Any:
    """The native function for a spec. There are few, as none depends on an extent or a stride."""
    name = repr(spec)
    _by_name[name] = spec

    def run(header: int, x: int, y: int, out: int, frame: int) -> None:
        _body(name, header, x, y, out, frame)

    return compiled(partial(numba.cfunc, KERNEL), run, name)
