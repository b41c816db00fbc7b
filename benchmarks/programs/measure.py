"""Time one program in this process, and print the times as JSON.

``plain`` and ``accelerated`` time a first run, the latter from the import of layoutbridge on.
``race`` times warm runs of both kinds in turn. ``report`` prints a warm run's report.
"""

import json
import sys
from contextlib import nullcontext
from math import hypot
from pkgutil import resolve_name
from statistics import mean, median, stdev
from time import perf_counter

import numpy as np

WARMING_SECONDS, RACING_SECONDS, TURN_SECONDS, LEAST_ROUNDS = 2, 3, 0.1, 4
# A race goes on until its ratio is known this well, or for so long.
ERROR, MOST_SECONDS = 0.03, 15


def accelerated(**options):
    import layoutbridge as lb

    return lb.accelerate(**options)


def fetched(result):
    """This also waits for a GPU."""
    if hasattr(result, "detach"):
        return result.detach().double().cpu().numpy()
    return result.get() if hasattr(result, "get") else np.array(result)


def timed(program, session, least=0):
    """A session lasts longer than one short run, so it is repeated for the ``least`` seconds."""
    with session():
        start, runs = perf_counter(), 0
        while not runs or perf_counter() - start < least:
            values, runs = fetched(result := program()), runs + 1
        seconds = (perf_counter() - start) / runs
    return seconds, (values, getattr(result, "itemsize", 8) == 2)


def error_of(*series):
    """The standard error of the ratio of two series' times, as a share of it."""
    return hypot(*(stdev(times) / mean(times) / len(times) ** 0.5 for times in series))


def is_settled(plain, ours):
    spent = sum(max(seconds, TURN_SECONDS) for seconds in (*plain, *ours))
    if len(ours) < LEAST_ROUNDS or spent < RACING_SECONDS:
        return False
    return error_of(plain, ours) < ERROR or spent > MOST_SECONDS


def main(setup, device, job):
    program = resolve_name(f"{__package__}.{setup}")(device)
    if job in ("plain", "accelerated"):
        start = perf_counter()
        timed(program, nullcontext if job == "plain" else accelerated)
        return perf_counter() - start
    # This fills the cache of kernels, as earlier runs would have. No choice carries over from it.
    timed(program, lambda: accelerated(everything=True))
    warming = 0
    while warming < WARMING_SECONDS:
        warming += timed(program, accelerated)[0]
    if job == "report":
        return timed(program, lambda: accelerated(report=True))[0]
    times, results = {nullcontext: [], accelerated: []}, {}
    while not is_settled(*times.values()):
        for session in [*times][:: (-1) ** len(times[accelerated])]:
            seconds, results[session] = timed(program, session, TURN_SECONDS)
            times[session].append(seconds)
    plain, ours = map(median, times.values())
    theirs, half = results[nullcontext]
    difference = float(np.abs(results[accelerated][0] - theirs).max() / np.abs(theirs).max())
    row = {"plain": plain, "accelerated": ours, "ratio": plain / ours}
    return row | {"error": error_of(*times.values()), "difference": difference, "half": half}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
