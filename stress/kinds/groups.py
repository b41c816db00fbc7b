"""Ragged, gathered, listed and symmetric products."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from stress.case import Case
from stress.kinds.products import draw_placement, relenting
from tests.groups.cases import check_groups, check_lists, check_symmetric
from tests.places import FLOATS, NUMPY, TORCH


def ragged(case: Case) -> None:
    _check(case, check_groups)


def listed(case: Case) -> None:
    _check(case, check_lists)


def symmetric(case: Case) -> None:
    """On the host alone, where results are exactly symmetric."""
    types = [case.pick(FLOATS)]
    options = {x: value for x, value in draw_placement(case, types).items() if x != "like"}
    largest = case.pick([12, 40, 500 if case.compiles else 100])
    check_symmetric(case.rng, [NUMPY, TORCH], types, largest, partial(relenting, case), **options)


def _check(case: Case, check: Callable[..., None]) -> None:
    def call(function: Callable[..., Any]) -> Callable[..., Any]:
        return case.ordered(relenting(case, function))

    types, largest = case.types(), case.pick([6, 40, 300 if case.compiles else 40])
    check(case.rng, case.places(), types, largest, call, **draw_placement(case, types))
