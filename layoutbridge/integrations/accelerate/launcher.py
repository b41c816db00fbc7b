"""``python -m layoutbridge run``: hand the process to a fresh interpreter that accelerates."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from layoutbridge.errors import OptionError


def run(program: Sequence[str], options: Sequence[str]) -> NoReturn:
    """Run ``python *program`` under ``accelerate``, with the named options set.

    The interpreter runs the program itself, so ``__main__``, ``sys.argv``, tracebacks, signals and
    the exit status are those of a plain run.
    """
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise OptionError(
            "run cannot work under Python's -E, -I or -S. Leave those out, or call "
            "lb.accelerate().start() in the program."
        )
    folders = [str(Path(__file__).with_name("startup"))]
    folders += [os.environ["PYTHONPATH"]] if "PYTHONPATH" in os.environ else []
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(folders),
        "LAYOUTBRIDGE_RUN": " ".join(["accelerate", *options]),
    }
    # The interpreter's own options stand before "-m layoutbridge" or "-mlayoutbridge".
    *flags, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    last = (flags.pop() if module == "layoutbridge" else module).removesuffix("layoutbridge")[:-1]
    command = [sys.executable, *flags, *[last] * (last != "-"), *program]
    if os.name != "posix":
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
