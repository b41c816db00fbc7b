"""What the command line asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stress.kinds import KINDS


class Settings(NamedTuple):
    device: str = "cpu"
    cases: int = 20_000
    seed: int = 0
    processes: int = 1
    threads: int = 1
    streams: int = 1
    seconds: float = float("inf")
    patience: float = 300
    compile_share: float = 0.01
    kinds: Sequence[str] = ()
    huge: bool = False
    shapes: int = 0

    def command(self, case: int) -> str:
        """The command that draws and runs one case again."""
        kinds = "" if list(self.kinds) == list(KINDS) else f" --kinds {' '.join(self.kinds)}"
        return (
            f"python -m stress --device {self.device} --seed {self.seed} --streams {self.streams} "
            f"--compile-share {self.compile_share}{kinds} --only {case}"
        )
