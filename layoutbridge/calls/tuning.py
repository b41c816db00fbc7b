"""Choose among a problem's routes by timing them, on memory of our own."""

from __future__ import annotations

import time
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any

from layoutbridge.calls.options import Request
from layoutbridge.calls.reading import Reading
from layoutbridge.calls.runners import make_runner
from layoutbridge.calls.running import reraise
from layoutbridge.core.dtypes import INT8
from layoutbridge.core.layout import PLAN_ALIGNMENT, TensorSpec, cuda_index
from layoutbridge.engines import models
from layoutbridge.engines.limits import plan_within
from layoutbridge.engines.registry import Unavailable
from layoutbridge.exchange import tensor
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.schedule import Schedule
from layoutbridge.problem.problem import Problem

_CANDIDATES = 8
_ROUNDS = 3
_ROUND_SECONDS = 2e-3


class _StandIn(Adapter):
    """Serves the stand-in for ``out``: as the real one's framework would, unnoticed by it."""

    def __init__(self, real: Adapter) -> None:
        self._real = real

    def current_stream(self, index: int) -> int:
        return self._real.current_stream(index) or 0

    def scratch(self, size: int, index: int, stream: int) -> tuple[Any, int]:
        return self._real.scratch(size, index, stream)


def candidates_of(problem: Problem) -> dict[int, Schedule]:
    """The distinct schedules of a problem, by their rank in the cost model's estimate."""
    problem = problem._replace(settings=problem.settings._replace(reused=True))
    model, found = models.model_of(problem.out.device), dict[Any, tuple[int, Schedule]]()
    for rank in range(_CANDIDATES):
        candidate = plan_within(problem, model, rank)
        found.setdefault(candidate.steps, (rank, candidate))
    return dict(found.values())


def fastest(reading: Reading, request: Request) -> tuple[Schedule, int]:
    """The schedule that ran fastest, and its rank."""
    ranked = candidates_of(reading.problem)
    if len(ranked) == 1:
        return ranked[0], 0
    times = dict(zip(ranked, measure(reading, request, [*ranked.values()]), strict=True))
    order = sorted(times, key=times.__getitem__)
    measured = ", ".join(f"{ranked[i].backend} {times[i] * 1e6:,.0f} us" for i in order)
    note = f"chose the fastest of these as measured: {measured}"
    return ranked[order[0]]._replace(notes=(note,)), order[0]


def measure(reading: Reading, request: Request, candidates: list[Schedule]) -> list[float]:
    """The seconds that each takes. The caller's ``out`` is neither read nor written."""
    try:
        return _measure(reading, request, candidates)
    except Exception as error:
        reraise(error)


def _measure(reading: Reading, request: Request, candidates: list[Schedule]) -> list[float]:
    out, stand_in = reading.problem.out, _StandIn(reading.result)
    index, (low, high) = cuda_index(out.device), out.span
    inputs = len(reading.problem.operands) - 1
    device: Any = nullcontext()
    wait: Any = int
    if index is not None:
        from layoutbridge.cuda import driver

        device, wait = driver.entered(index), lambda: driver.check(driver.cu.cuCtxSynchronize())
    with device:
        block = tensor.empty(TensorSpec((high - low + 2 * PLAN_ALIGNMENT,), (1,), INT8, out.device))
        wait()
        address = block.address - low + (out.alignment + low) % PLAN_ALIGNMENT
        tensors, addresses = (
            (*reading.tensors[:inputs], block),
            [*reading.addresses[:inputs], address],
        )

        held = [*reading.keepalive[:inputs], None]

        def seconds(run: Any, count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                run(tensors, addresses.copy(), held, request.scalars, None)
            wait()
            return (time.perf_counter() - start) / count

        times = []
        for candidate in candidates:
            given_out = candidate._replace(problem=candidate.problem._replace(out_is_new=False))
            try:
                run, _ = make_runner(given_out, [*reading.adapters[:inputs], stand_in], stand_in)
            except Unavailable:
                times.append(inf)
                continue
            timed = partial(seconds, run)
            timed(1)
            count = max(int(_ROUND_SECONDS / timed(1)), 1)
            times.append(min(timed(count) for _ in range(_ROUNDS)))
        return times
