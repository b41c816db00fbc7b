"""Time every candidate route on random problems: how much does the chosen one lose to the best?"""

import time
from importlib import import_module
from math import inf
from statistics import mean

from benchmarks.race import IDLE_SECONDS
from benchmarks.regret_fit import refit
from benchmarks.regret_problems import random_contraction
from layoutbridge.calls.options import DEFAULTS
from layoutbridge.calls.reading import read
from layoutbridge.calls.tuning import candidates_of, measure

COSTS = {"cpu": "layoutbridge.engines.cpu.costs", "cuda": "layoutbridge.engines.gpu.costs"}
SHOWN = 10


def _spelled(plan, seconds):
    engines = " + ".join(
        step.engine.name + " (copies)" * bool(step.copied_bytes) for step in plan.steps
    )
    return f"{engines}: {1e6 * seconds:.0f} us, estimated {1e6 * plan.seconds:.0f}"


def _times(reading, plans, device):
    """A library's threads spin after its products, so plans that use none of them go first."""
    times = [inf] * len(plans)
    for compiled in (True, False):
        chosen = [
            i
            for i, plan in enumerate(plans)
            if all(step.engine.compiles for step in plan.steps) == compiled
        ]
        time.sleep(IDLE_SECONDS[device] * compiled)
        # The second round runs backwards, so that no candidate always follows the same other.
        order = chosen + chosen[::-1]
        for i, taken in zip(
            order, measure(reading, DEFAULTS, [plans[i] for i in order]), strict=True
        ):
            times[i] = min(times[i], taken)
    return times


def run(device, arguments):
    rows, measured = [], []
    for number in range(arguments.problems):
        subscripts, *operands = random_contraction(f"{arguments.random} {number}", device)
        if device == "cpu" and not arguments.torch:
            operands = [x.numpy() for x in operands]
        reading = read(subscripts, operands, None, DEFAULTS)
        candidates = candidates_of(reading.problem)
        plans = list(candidates.values())
        times = _times(reading, plans, device)
        measured.append((candidates, times))
        best = times.index(min(times))
        shapes = " ".join(str(tuple(x.shape)) for x in operands)
        rows.append({
            "name": f"{number}: {subscripts} {shapes} {str(operands[0].dtype).split('.')[-1]}",
            "loss": times[0] / times[best] - 1,
            "chosen": _spelled(plans[0], times[0]),
            "best": _spelled(plans[best], times[best]),
        })  # fmt: skip
    print(f"\n{device} regret: the problems on which the chosen route loses most\n")
    print("| problem | loss | chosen | best |\n|---|---|---|---|")
    for row in sorted(rows, key=lambda row: -row["loss"])[:SHOWN]:
        print(f"| {row['name']} | {row['loss']:.0%} | {row['chosen']} | {row['best']} |")
    losses = [row["loss"] for row in rows]
    print(f"\nloss over {len(rows)} problems: mean {mean(losses):.1%}, worst {max(losses):.0%}")
    if arguments.refit:
        costs = import_module(COSTS[device])
        print(f"\nrefitted constants of {costs.__name__} that moved by 3% or more\n", flush=True)
        for name, value in refit(costs, measured).items():
            if abs(value - (old := getattr(costs, name))) > 0.03 * abs(old):
                print(f"{name} = {value:#.3g}  # was {old:g}")
    return rows
