"""Wall-clock time of a call, allocation included."""

import statistics
import time


def seconds_per_call(call, finish, budget, rounds=5):
    """The median over ``rounds`` loops that together take about ``budget`` seconds.

    ``finish`` takes the last result and waits until the device has computed it.
    """

    def loop(count):
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        finish(call())
        return (time.perf_counter() - start) / count

    estimate = loop(1)
    if estimate > budget:
        return min(estimate, loop(1))
    estimate = loop(3) if estimate < 1e-3 else estimate
    return statistics.median(loop(max(int(budget / rounds / estimate), 1)) for _ in range(rounds))


def finish_on(device):
    def finish(result):
        if hasattr(result, "block_until_ready"):
            result.block_until_ready()
        elif device == "cuda":
            import torch

            torch.cuda.synchronize()

    return finish
