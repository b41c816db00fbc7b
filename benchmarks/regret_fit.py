"""Refit a device's cost constants to measured times.

The logarithm of an estimate is taken to be linear in those of the constants. Only the differences
between one problem's candidates decide anything, so those count most.
"""

from types import ModuleType

import numpy as np

from layoutbridge.planning.schedule import schedule

NUDGE = 1.03
# How firmly a constant is held to its present value, and the weight of a problem's common error.
STIFFNESS = 1.0
COMMON_WEIGHT = 0.3


def _identity(plan):
    return tuple((step.engine.name, str(step)) for step in plan.steps)


def _estimates(candidates):
    """The present estimate of each candidate, or NaN if the planner no longer offers it."""
    first = next(iter(candidates.values()))
    plans = [schedule(first.problem, first.model, rank) for rank in candidates]
    seconds = {_identity(plan): plan.seconds for plan in plans}
    return np.log([seconds.get(_identity(plan), np.nan) for plan in candidates.values()])


def _constants_read(costs, action):
    names = set()

    class Watched(ModuleType):
        def __getattribute__(self, name):
            names.add(name)
            return super().__getattribute__(name)

    costs.__class__ = Watched
    try:
        action()
    finally:
        costs.__class__ = ModuleType
    return names


def _slopes(costs, names, candidates):
    base, slopes = _estimates(candidates), np.zeros((len(candidates), len(names)))
    read = _constants_read(costs, lambda: _estimates(candidates))
    for column, name in enumerate(names):
        if name in read:
            setattr(costs, name, (value := getattr(costs, name)) * NUDGE)
            try:
                slopes[:, column] = np.nan_to_num(_estimates(candidates) - base) / np.log(NUDGE)
            finally:
                setattr(costs, name, value)
    return base, slopes


def refit(costs, measured):
    """New values for the floats of a module, from pairs of candidates by rank and their times."""
    names = [name for name, value in vars(costs).items() if name.isupper() and type(value) is float]
    rows, errors = [STIFFNESS * np.eye(len(names))], [np.zeros(len(names))]
    for candidates, times in measured:
        # A candidate that is far behind need only stay there.
        close = {
            x: plan
            for (x, plan), t in zip(candidates.items(), times, strict=True)
            if t < 5 * min(times)
        }
        base, slopes = _slopes(costs, names, close)
        error = np.nan_to_num(np.log([t for t in times if t < 5 * min(times)]) - base)
        rows.append(slopes - (1 - COMMON_WEIGHT) * slopes.mean(0))
        errors.append(error - (1 - COMMON_WEIGHT) * error.mean())
    shifts = np.linalg.lstsq(np.concatenate(rows), np.concatenate(errors))[0]
    return {x: getattr(costs, x) * float(np.exp(s)) for x, s in zip(names, shifts, strict=True)}
