"""Compiled kernels on disk. The cache is disposable: a damaged or missing entry is built again."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_may_compile: ContextVar[Callable[[], bool] | None] = ContextVar("may compile", default=None)


class NotCompiled(BaseException):
    """A kernel is missing where none may be compiled. No engine must take that for a failure."""


@contextmanager
def compiling_only_if(condition: Callable[[], bool]) -> Iterator[None]:
    """In this block, a missing kernel raises ``NotCompiled`` unless the condition holds."""
    token = _may_compile.set(condition)
    try:
        yield
    finally:
        _may_compile.reset(token)


def _path(key: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    named = os.environ.get("LAYOUTBRIDGE_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR")
    folder = named or os.path.join(home, "layoutbridge")
    return Path(folder, hashlib.sha256(key.encode()).hexdigest())


@cache
def fingerprint(compiler: str, *sources: Path) -> str:
    """Changes with the installed compiler, which is not imported, and with any of the sources."""
    spec = find_spec(compiler)
    installed = os.stat(spec.origin) if spec and spec.origin else None
    digest = hashlib.sha256(repr(installed and (installed.st_mtime_ns, installed.st_size)).encode())
    for source in sources:
        for path in sorted(source.rglob("*.py")) if source.is_dir() else [source]:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def stored(key: str) -> bytes | None:
    try:
        entry = _path(key).read_bytes()
    except OSError:
        entry = b""
    checksum, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if checksum == hashlib.sha256(key.encode() + code).digest():
        return code
    if (condition := _may_compile.get()) is not None and not condition():
        raise NotCompiled
    return None


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What ``build`` gives. ``key`` must hold everything that this depends on."""
    if (code := stored(key)) is not None:
        return code
    code, path = build(), _path(key)
    draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
    # If nothing can be written, every process compiles for itself.
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(key.encode() + code).digest() + code)
        draft.replace(path)
    return code
