"""Each backend turns plan steps into launches, and decides nothing."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from layoutbridge.planning.steps import Step

# Takes the address of every slot with the workspace's last, the call's scalars, and the stream.
Run = Callable[[list[int], tuple[complex, ...], int], None]


class Launch(NamedTuple):
    """A step that is ready to run, and the bytes of device workspace that it needs."""

    run: Run
    workspace: int = 0


def prepare(step: Step, index: int | None) -> Launch:
    """Make a step ready for the host, or for the CUDA device ``index``, which must be current."""
    launch: Launch = import_module(f"{__name__}.{step.engine}").prepare(step, index)
    return launch
