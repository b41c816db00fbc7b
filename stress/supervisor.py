"""Start the workers, show progress, and report and replace those that crash or hang."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from stress.kinds import KINDS
from stress.settings import Settings

_SPAWN = multiprocessing.get_context("spawn")
_PROGRESS_SECONDS = 10
_LANE = np.dtype(
    [
        ("case", np.int64),
        ("began", np.float64),
        ("passed", np.int64, len(KINDS)),
        ("failed", np.int64),
        ("skipped", np.int64),
    ]
)


class Board:
    """One row of shared memory for each thread. It outlives a worker and needs no lock.

    ``case`` is the case that the thread is running, since ``began``, or else its next one.
    """

    def __init__(self, lanes: int) -> None:
        self._memory = _SPAWN.RawArray("b", lanes * _LANE.itemsize)
        self.lanes["case"] = range(lanes)

    @property
    def lanes(self) -> np.ndarray[Any, Any]:
        return np.frombuffer(self._memory, _LANE)

    def __str__(self) -> str:
        passed, failed, skipped = (self.lanes[x].sum() for x in ("passed", "failed", "skipped"))
        return f"{passed:,} passed, {failed:,} failed, {skipped:,} more skipped to spare a compiler"


def _enter(module: str, *arguments: Any) -> None:
    import_module(f"stress.{module}").main(*arguments)


def _start(module: str, *arguments: Any) -> Any:
    """Only the child imports the module, so the supervisor loads no framework."""
    process = _SPAWN.Process(target=_enter, args=(module, *arguments), daemon=True)
    process.start()
    return process


def run_campaign(settings: Settings) -> int:
    began = time.monotonic()

    def say(text: str) -> None:
        print(f"[{time.monotonic() - began:5.0f} s] {text}", flush=True)

    # Each library would otherwise start a thread for every core in every process.
    if settings.processes > 1:
        share = max((os.cpu_count() or 1) // settings.processes, 2)
        os.environ.setdefault("OMP_NUM_THREADS", str(share))
    verdicts = [_run_cases(settings, say)] if settings.cases else []
    for module in ["huge"] * settings.huge + ["flat_memory"] * bool(settings.shapes):
        process = _start(module, settings)
        process.join()
        verdicts.append(process.exitcode == 0)
        say(f"{module} {'passed' if verdicts[-1] else f'FAILED with status {process.exitcode}'}")
    say("all passed" if all(verdicts) else "FAILED")
    return 0 if all(verdicts) else 1


def _run_cases(settings: Settings, say: Callable[[str], None]) -> bool:
    board = Board(settings.processes * settings.threads)
    deadline, shown, sound = time.time() + settings.seconds, time.monotonic(), True
    workers = {i: _start("worker", settings, board, i, deadline) for i in range(settings.processes)}
    while workers:
        wait([process.sentinel for process in workers.values()], timeout=1)
        for i, process in list(workers.items()):
            lanes = board.lanes[i * settings.threads : (i + 1) * settings.threads]
            began = lanes["began"].copy()
            hung = (began > 0) & (time.time() - began > settings.patience)
            if hung.any():
                process.kill()
                process.join()
            if process.is_alive():
                continue
            del workers[i]
            if process.exitcode == 0:
                continue
            sound = False
            suspects = hung if hung.any() else lanes["began"] > 0
            say(f"FAILED: a worker {'hung' if hung.any() else f'died ({process.exitcode})'} in")
            print("\n".join(map(settings.command, lanes["case"][suspects])) or "no case")
            lanes["failed"] += suspects
            lanes["case"] += suspects * len(board.lanes)
            lanes["began"] = 0
            # One that fails outside every case would only fail again.
            if suspects.any():
                workers[i] = _start("worker", settings, board, i, deadline)
        if time.monotonic() - shown > _PROGRESS_SECONDS:
            shown = time.monotonic()
            say(str(board))
    counts = board.lanes["passed"].sum(axis=0)
    say(f"{board}: {', '.join(f'{x} {n:,}' for x, n in zip(KINDS, counts, strict=True) if n)}")
    if (left := settings.cases - counts.sum() - board.lanes["failed"].sum()) > 0:
        say(f"{left:,} cases were not run")
    return sound and bool(counts.any()) and not board.lanes["failed"].any()
