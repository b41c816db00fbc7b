"""Make a step of many pairs ready to run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from layoutbridge.core.imports import load
from layoutbridge.engines.cpu.groups import ways
from layoutbridge.engines.cpu.groups.library import Loop, suits_matrix_units
from layoutbridge.engines.cpu.groups.tables import Tabulator
from layoutbridge.engines.registry import Launch, Unavailable
from layoutbridge.errors import BackendError
from layoutbridge.planning.groups import Grouped, Listed, Pair, Pairs, table_at

# Takes a table of pairs, and the call's scalars.
Multiply = Callable[[Any, tuple[complex, ...]], None]
# The matrix units repay a call of torch, and the search for tiny numbers, from these sizes on.
_UNIT_ROWS, _UNIT_PRODUCTS = {"tiles": 32, "dots": 96}, 1 << 24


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
    """``widths`` are the values of n and ``terms`` is the largest k, as far as they are known."""
    machine = step.model.machine
    loop = Loop(step, machine, bool(mirror))
    if not step.engine.compiles:
        return loop
    kind = ways.kind_of(step, machine, widths, terms)._replace(mirror=mirror)
    kernels = load(f"{__package__}.kernels").Kernels(step, kind)
    units = mirror is None and step.packs and suits_matrix_units(step, machine)

    def multiply(table: Any, scalars: tuple[complex, ...]) -> None:
        nonlocal kernels
        if units:
            m, n, k = table[Pair.M : Pair.A_M]
            large = (m >= _UNIT_ROWS[machine.bfloat16_units]) & (m * n * k >= _UNIT_PRODUCTS)
            if large.any():
                loop(table[:, large], scalars)
                table = table.compress(~large, 1)
        try:
            kernels(table, scalars)
        except Unavailable as error:
            if step.settings.backend:
                raise BackendError(str(error)) from error
            kernels = loop
            warnings.warn(f"{error} A library does this work instead.", RuntimeWarning, 2)
            loop(table, scalars)

    return multiply
