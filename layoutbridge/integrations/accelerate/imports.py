"""Hear when a framework has been imported, without importing it.

This file is also run by its path, before layoutbridge is loaded, so it needs only the standard
library.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from typing import Any

FRAMEWORKS = ("numpy", "torch", "cupy", "pyscf")


class ImportWatcher:
    """Calls ``tell`` after the import of one of ``names``, unless it is part of another's."""

    def __init__(self, names: Collection[str], tell: Callable[[], None]) -> None:
        self._names, self._tell = names, tell
        self._importing: list[Any] = []

    def is_importing(self, module: Any) -> bool:
        return module in self._importing

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]

    def stop(self) -> None:
        # Another thread may be going through the list.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        finders = sys.meta_path
        if name not in self._names or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "__dict__"):
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_tell(module: Any) -> None:
            vars(loader).pop("exec_module", None)
            self._importing.append(module)
            try:
                execute(module)
            finally:
                self._importing.remove(module)
            if not self._importing:
                self._tell()

        loader.exec_module = execute_and_tell
