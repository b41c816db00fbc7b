"""Python runs this before a program that ``python -m layoutbridge run`` has started.

Nothing is loaded until the program imports a framework. Many programs first set the variables
from which NumPy's BLAS takes its number of threads.
"""

import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from types import ModuleType


def _watch(folder: str, options: list[str]) -> None:
    imports = ModuleType("layoutbridge's import watcher")
    path = os.path.join(os.path.dirname(folder), "imports.py")
    SourceFileLoader(imports.__name__, path).exec_module(imports)

    def start() -> None:
        watcher.stop()
        from layoutbridge.integrations.accelerate.session import accelerate

        accelerate(**dict.fromkeys(options, True)).start()

    watcher = imports.ImportWatcher((*imports.FRAMEWORKS, "layoutbridge"), start)
    if "numpy" in sys.modules:
        start()
    else:
        watcher.start()


def _leave_no_trace(folder: str) -> None:
    """Restore the path, and run the module of this name that Python would otherwise have found."""
    sys.path.remove(folder)
    _, had_one, path = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if had_one:
        os.environ["PYTHONPATH"] = path
    own = sys.modules.pop(__name__)
    if find_spec(__name__):
        __import__(__name__)
    else:
        sys.modules[__name__] = own


if "LAYOUTBRIDGE_RUN" in os.environ:
    _watch(os.path.dirname(__file__), os.environ.pop("LAYOUTBRIDGE_RUN").split()[1:])
    _leave_no_trace(os.path.dirname(__file__))
