"""The method that fits the cost constants."""

import pytest

from benchmarks.regret_fit import refit
from benchmarks.regret_problems import random_contraction
from layoutbridge.calls.options import DEFAULTS
from layoutbridge.calls.reading import read
from layoutbridge.calls.tuning import candidates_of
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from tests.described import planning_for


def test_a_refit_moves_only_what_the_times_contradict():
    with planning_for(HostModel(Machine(4))):
        calls = (random_contraction(seed, "cpu") for seed in range(2))
        found = [candidates_of(read(form, x, None, DEFAULTS).problem) for form, *x in calls]

    def refitted(slowdown):
        def seconds(plan):
            return sum(x.seconds * (slowdown if x.engine.compiles else 1) for x in plan.steps)

        return refit(costs, [(plans, [*map(seconds, plans.values())]) for plans in found])

    same, slower = refitted(1), refitted(2)
    assert same == pytest.approx({name: getattr(costs, name) for name in same})
    assert slower["KERNEL_SECONDS"] > costs.KERNEL_SECONDS
    assert slower["KERNEL_MOVING"] > costs.KERNEL_MOVING
