"""Each engine turns plan steps into launches, and decides nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from layoutbridge.core.imports import load
from layoutbridge.planning.step import Step

# Takes the address of every slot with the workspace's last, the call's scalars, and the stream.
Run = Callable[[list[int], tuple[complex, ...], int], None]


class Launch(NamedTuple):
    """A step that is ready to run.

    It needs ``workspace`` bytes on the device, and keeps tables of ``nbytes`` on the host.
    """

    run: Run
    workspace: int = 0
    nbytes: int = 0


class Unavailable(Exception):
    """A backend cannot run a step after all, so the call is planned again without it.

    If the cause is ``lasting``, so are all later calls. Unless it is ``quiet``, users are warned.
    """

    def __init__(
        self, backend: str, message: str, lasting: bool = False, quiet: bool = False
    ) -> None:
        super().__init__(message)
        self.backend, self.lasting, self.quiet = backend, lasting, quiet


def prepare(step: Step, index: int | None) -> Launch:
    """Make a step ready for the host, or for the CUDA device ``index``, which must be current."""
    launch: Launch = load(step.engine.launcher).prepare(step, index)
    return launch
