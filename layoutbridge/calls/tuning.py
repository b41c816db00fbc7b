"""Choose among a problem's routes by timing them, on memory of our own."""

from __future__ import annotations

import time
from contextlib import nullcontext
from functools import partial
from typing import Any

from layoutbridge.calls import dispatch
from layoutbridge.calls.options import Request
from layoutbridge.calls.runners import make_runner, reraise
from layoutbridge.core.dtypes import INT8
from layoutbridge.core.layout import PLAN_ALIGNMENT, TensorSpec, cuda_index
from layoutbridge.engines.models import model_of
from layoutbridge.exchange import tensor
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.schedule import Schedule, schedule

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


def fastest(reading: dispatch.Reading, request: Request) -> Schedule:
    """The schedule that ran fastest. The caller's ``out`` is neither read nor written."""
    problem = reading.problem._replace(settings=reading.problem.settings._replace(reused=True))
    model = model_of(problem.out.device)
    ranked = [dispatch.schedule_for(reading)]
    ranked += [schedule(problem, model, rank) for rank in range(_CANDIDATES)]
    candidates = list({candidate.steps: candidate for candidate in reversed(ranked)}.values())
    if len(candidates) == 1:
        return ranked[0]
    try:
        times = _measure(reading, request, candidates)
    except Exception as error:
        reraise(error)
    best = candidates[times.index(min(times))]
    measured = ", ".join(
        f"{candidate.backend} {seconds * 1e6:,.0f} us"
        for seconds, candidate in sorted(zip(times, candidates, strict=True), key=lambda x: x[0])
    )
    return best._replace(notes=(f"chose the fastest of these as measured: {measured}",))


def _measure(
    reading: dispatch.Reading, request: Request, candidates: list[Schedule]
) -> list[float]:
    out, stand_in = reading.problem.out, _StandIn(reading.result_adapter)
    index, (low, high) = cuda_index(out.device), out.span
    inputs = len(reading.problem.tensors) - 1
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

        def seconds(run: Any, count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                run(tensors, addresses.copy(), reading.keepalive, request.scalars, None)
            wait()
            return (time.perf_counter() - start) / count

        times = []
        for candidate in candidates:
            run = make_runner(candidate, [*reading.adapters[:inputs], stand_in], stand_in, True)
            timed = partial(seconds, run)
            timed(1)
            count = max(int(_ROUND_SECONDS / timed(1)), 1)
            times.append(min(timed(count) for _ in range(_ROUNDS)))
        return times
