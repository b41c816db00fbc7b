"""Make a step of many pairs ready to run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from layoutbridge.core import dtypes
from layoutbridge.core.imports import load
from layoutbridge.engines.cpu.groups import shares, ways
from layoutbridge.engines.cpu.groups.library import Loop
from layoutbridge.engines.cpu.groups.tables import Tabulator
from layoutbridge.engines.registry import Launch, Unavailable
from layoutbridge.errors import BackendError
from layoutbridge.planning.groups import Grouped, Listed, Pair, Pairs, table_at

# Takes a table of pairs, and the call's scalars.
Multiply = Callable[[Any, tuple[complex, ...]], None]


def prepare(step: Grouped | Listed, index: None) -> Launch:
    if isinstance(step, Listed):
        multiply = multiplier(step, (), 0)

        def run_listed(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
            multiply(table_at(*pointers), scalars)

        return Launch(run_listed)
    _, _, n, k = step.product.sizes
    multiply, tabulate = multiplier(step, [n], k), Tabulator(step)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        table, _numbers = tabulate(pointers)
        multiply(table, scalars)

    return Launch(run)


def multiplier(
    step: Pairs, widths: Sequence[int], terms: int, mirror: bool | None = None
) -> Multiply:
    """``widths`` are the values of n and ``terms`` is the largest k, or 0 if they are not known."""
    machine = step.model.machine
    loop = Loop(step, machine, bool(mirror))
    if not step.engine.compiles:
        return loop
    kind = ways.kind_of(step, machine, widths, terms)._replace(mirror=mirror)
    kernels = load(f"{__package__}.kernels")
    whole, wide = kernels.Kernels(step, kind), step.product.work.accumulator
    longest = shares.FEWEST_SHARES * shares.SHARE_TERMS
    may_share = not (wide.is_exact or 0 < terms < longest)
    bare = kind._replace(out=wide, scaled=False, adds=False, activation=None)
    plain, failed = cache(partial(kernels.Kernels, step, bare)), False
    kept: shares.Split | None = None

    def split_of(table: Any) -> shares.Split | None:
        counts = shares.shares_of(table, kernels.tasks_for(machine.cores))
        return shares.Split(table, counts, dtypes.to_numpy(wide)) if counts.any() else None

    def by_kernels(table: Any, scalars: tuple[complex, ...]) -> None:
        nonlocal kept
        if not may_share or table[Pair.K].max(initial=0) < longest:
            return whole(table, scalars)
        if (split := kept or split_of(table)) is None:
            return whole(table, scalars)
        # Only a triangle has the same pairs in each call.
        kept = None if mirror is None else split
        pairs = table.compress(split.cut, 1)
        totals = split.totals(pairs, partial(plain(), scalars=()))
        if pairs.shape != table.shape:
            whole(table.compress(~split.cut, 1), scalars)
        loop.write(pairs, totals, scalars)

    def multiply(table: Any, scalars: tuple[complex, ...]) -> None:
        nonlocal failed
        if failed:
            return loop(table, scalars)
        try:
            by_kernels(table, scalars)
        except Unavailable as error:
            if step.settings.backend:
                raise BackendError(str(error)) from error
            failed = True
            warnings.warn(f"{error} A library does this work instead.", RuntimeWarning, 2)
            loop(table, scalars)

    return multiply
