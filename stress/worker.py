"""One process of the campaign: its threads run their shares of the cases."""

from __future__ import annotations

import faulthandler
import os
import sys
import threading
import time
import traceback
from bisect import bisect
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from itertools import accumulate
from typing import Any

import numpy as np

from layoutbridge.engines import registry as backends
from stress.case import Case
from stress.kinds import ALONE, FEW_KERNELS, KINDS, LEFT_OUT
from stress.machine import Machine
from stress.settings import Settings
from stress.supervisor import Board


class _WouldCompile(BaseException):
    """Not an ``Exception``, so that the library does not take it for a failure of its own."""


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._machine = settings, Machine(settings)
        left_out = LEFT_OUT[settings.device]
        weights = (KINDS[name][1] * (name not in left_out) for name in settings.kinds)
        self._thresholds = list(accumulate(weights))
        self._door, self._seats = threading.Lock(), threading.Semaphore(settings.threads)
        self._functions = {
            name: getattr(import_module(f"stress.kinds.{KINDS[name][0]}"), name)
            for name in settings.kinds
        }
        self._current = threading.local()

    def ration_compilation(self) -> None:
        """Abandon a case outside the compiling share as soon as its plan needs a kernel."""
        prepare = backends.prepare

        def rationed(step: Any, index: int | None) -> backends.Launch:
            if step.engine.backend == "kernel" and not getattr(self._current, "compiles", True):
                raise _WouldCompile
            return prepare(step, index)

        backends.prepare = rationed

    def run_case(self, number: int) -> str:
        """Run the case that the seed and this number fix, and name its kind."""
        rng = np.random.default_rng([self._settings.seed, number])
        name = self._settings.kinds[bisect(self._thresholds, rng.random() * self._thresholds[-1])]
        compiles = rng.random() < self._settings.compile_share
        self._current.compiles = compiles or name in FEW_KERNELS
        with self._turn(name in ALONE), self._machine.on_streams(int(rng.integers(1 << 30))):
            self._functions[name](Case(rng, self._machine, compiles))
        return name

    @contextmanager
    def _turn(self, alone: bool) -> Iterator[None]:
        """There is a seat for each thread, and a case that runs alone takes them all."""
        seats = self._settings.threads if alone else 1
        with self._door:
            for _ in range(seats):
                self._seats.acquire()
        try:
            yield
        finally:
            self._seats.release(seats)

    def run_lane(self, lanes: np.ndarray[Any, Any], index: int, deadline: float) -> None:
        lane, order = lanes[index], list(KINDS)
        quota = len(range(index, self._settings.cases, len(lanes)))
        left = quota - lane["passed"].sum() - lane["failed"]
        while left > 0 and time.time() < deadline:
            number, lane["began"] = int(lane["case"]), time.time()
            try:
                lane["passed"][order.index(self.run_case(number))] += 1
                left -= 1
            except _WouldCompile:
                lane["skipped"] += 1
            except Exception:
                sys.stdout.write(
                    f"FAILED: {self._settings.command(number)}\n{traceback.format_exc()}\n"
                )
                sys.stdout.flush()
                self._require_device()
                lane["failed"] += 1
                left -= 1
            lane["began"] = 0
            lane["case"] += len(lanes)

    def _require_device(self) -> None:
        """After an illegal access, CUDA fails every call until the process is replaced."""
        try:
            self._machine.wait()
        except RuntimeError:
            os._exit(1)


def main(settings: Settings, board: Board, process: int, deadline: float) -> None:
    faulthandler.enable()
    worker = Worker(settings)
    worker.ration_compilation()
    lanes = range(process * settings.threads, (process + 1) * settings.threads)
    with ThreadPoolExecutor(settings.threads) as pool:
        list(pool.map(lambda index: worker.run_lane(board.lanes, index, deadline), lanes))


def run_alone(settings: Settings, number: int) -> str:
    return Worker(settings).run_case(number)
