"""Time one program in this process, and print the times as JSON.

``plain`` and ``accelerated`` time a first run, the latter from the import of layoutbridge on.
``race`` times warm runs of both kinds in turn. ``report`` prints a warm run's report.
"""

import json
import sys
from contextlib import nullcontext
from pkgutil import resolve_name
from statistics import median
from time import perf_counter

import numpy as np

WARMING_SECONDS, RACING_SECONDS, LEAST_ROUNDS = 2, 4, 5


def accelerated(**options):
    import layoutbridge as lb

    return lb.accelerate(**options)


def timed(program, session):
    start = perf_counter()
    with session():
        result = program()
        # Fetching the result also waits for a GPU.
        result = np.array(result.detach().cpu().numpy() if hasattr(result, "detach") else result)
    return perf_counter() - start, result


def main(setup, device, job):
    program = resolve_name(f"{__package__}.{setup}")(device)
    first, _ = timed(program, nullcontext if job == "plain" else accelerated)
    if job in ("plain", "accelerated"):
        return first
    warming = 0
    while warming < WARMING_SECONDS:
        warming += timed(program, accelerated)[0]
    if job == "report":
        return timed(program, lambda: accelerated(report=True))[0]
    times, results = {nullcontext: [], accelerated: []}, {}
    while len(times[accelerated]) < LEAST_ROUNDS or sum(map(sum, times.values())) < RACING_SECONDS:
        for session in [*times][:: (-1) ** len(times[accelerated])]:
            seconds, results[session] = timed(program, session)
            times[session].append(seconds)
    plain, ours = map(median, times.values())
    theirs = results[nullcontext]
    difference = float(np.abs(results[accelerated] - theirs).max() / np.abs(theirs).max())
    return {"plain": plain, "accelerated": ours, "ratio": plain / ours, "difference": difference}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
