"""Bring native code into the process: from the disk cache, or else from the compiler."""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

from layoutbridge.core.imports import load
from layoutbridge.engines import kernel_cache
from layoutbridge.engines.cpu.simd.steps import Combiner, Module, Tile
from layoutbridge.engines.registry import Unavailable
from layoutbridge.problem import epilogue

_HERE = Path(__file__).parent
_OWN = "kernels", "records.py", "steps.py", "../machine.py"
_SOURCES = *[_HERE / name for name in _OWN], Path(epilogue.__file__)
# Linux's call arch_prctl, with the request for the matrix units' registers.
_UNITS_REQUEST = 158, 0x1023, 18
_using_llvm = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit a compiler that another thread is in the middle of using.
    os.register_at_fork(
        before=_using_llvm.acquire,
        after_in_parent=_using_llvm.release,
        after_in_child=_using_llvm._at_fork_reinit,  # type: ignore[attr-defined]
    )


@cache
def _processor() -> dict[str, str]:
    llvm = load("llvmlite.binding")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}


def _target(llvm: Any) -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(**_processor(), opt=2, jit=True)


def _ask_for_units() -> None:
    """Their registers enlarge every signal's frame, so a process must ask before it uses them."""
    if ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, _UNITS_REQUEST)):
        raise OSError(ctypes.get_errno(), "the system denies this process the matrix units")


def _link(spec: Tile | Combiner | Module | None, names: tuple[str, ...]) -> list[int]:
    llvm = load("llvmlite.binding")
    with _using_llvm:
        key = f"{kernel_cache.fingerprint('llvmlite', *_SOURCES)} {_processor()} {spec!r}"
    if isinstance(spec, Tile) and spec.units and "+amx-bf16" in _processor()["features"]:
        _ask_for_units()
    # An import waits for another thread, so it must not hold the lock that a fork takes.
    if (code := kernel_cache.stored(key)) is None:
        compiler = load(f"{__package__}.kernels.compiler")
        with _using_llvm:
            code = kernel_cache.cached(key, lambda: compiler.object_code(spec, _target(llvm)))
    with _using_llvm:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target(llvm))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        addresses = [engine.get_function_address(name) for name in names]
        # Helpers run this code for as long as the process lives.
        engine.detach()
    return addresses


@cache
def functions(spec: Tile | Combiner | Module | None, *names: str) -> list[int]:
    """The addresses of functions in a kernel, or for ``None`` in the code that runs kernels."""
    try:
        return _link(spec, names)
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        message = f"A CPU kernel cannot be built ({type(error).__name__}: {error})."
        raise Unavailable("kernel", message, lasting=spec is None) from error


def kernel(spec: Tile | Combiner) -> int:
    """There are few kernels, as none depends on a long extent or stride."""
    return functions(spec, "kernel")[0]
