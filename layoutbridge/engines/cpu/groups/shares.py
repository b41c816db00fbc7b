"""Cut long sums with few results into shares, so that no two threads read the same terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from layoutbridge.core.memory import address_of
from layoutbridge.planning.groups import Pair

SHARE_TERMS = 1024
# A task with fewer results spends more time on fetching its operands than on multiplying them.
_TASK_RESULTS = 4096
# Fewer shares, or smaller ones, do not repay their summation.
FEWEST_SHARES, _SHARE_PRODUCTS = 4, 1 << 24
# Even few threads gain from shares whose terms fit the cache.
_FEWEST_TASKS = 64


def shares_of(table: Any, tasks: int) -> Any:
    """For each pair, how many shares it should have, or 0. Together they hold few results."""
    m, n, k = table[Pair.M : Pair.A_M].astype(float)
    results = np.maximum(m * n, 1)
    products = m * n * k
    spanned = products / max(products.sum() / max(tasks, _FEWEST_TASKS), _SHARE_PRODUCTS)
    wanted = spanned * np.minimum(_TASK_RESULTS / results, 1)
    shares = np.minimum(wanted, k // np.maximum(np.maximum(m, n), SHARE_TERMS)).astype(np.int64)
    return shares * ((shares >= FEWEST_SHARES) & (table[Pair.NUMBERS] == 0))


class Split:
    """The shares of some pairs. It serves any table whose extents and strides are the same."""

    def __init__(self, table: Any, shares: Any, dtype: Any) -> None:
        self.cut = shares > 0
        (numbers,), self._dtype = self.cut.nonzero(), dtype
        table, shares, triangle = table[:, numbers], shares[numbers], table[Pair.MIRROR, 0]
        self._shapes = [*zip(shares.tolist(), *table[Pair.M : Pair.K].tolist(), strict=True)]
        table[: Pair.M], table[Pair.MIRROR] = 0, 0
        table[Pair.OUT_M], table[Pair.OUT_N] = table[Pair.N] * dtype.itemsize, dtype.itemsize
        parts, count = table.repeat(shares, 1), shares.repeat(shares)
        number = np.arange(len(count)) - (shares.cumsum() - shares).repeat(shares)
        first, end = (parts[Pair.K] * (number + i) // count for i in (0, 1))
        parts[Pair.A], parts[Pair.B] = first * parts[Pair.A_K], first * parts[Pair.B_K]
        parts[Pair.OUT] = number * parts[Pair.M] * parts[Pair.OUT_M]
        parts[Pair.K] = end - first
        # The blocks of a triangle read the same terms, which should still be in the cache.
        order = first.argsort(kind="stable") if triangle else np.arange(len(first))
        self._parts = parts.take(order, 1)
        self._owners = np.arange(len(shares)).repeat(shares)[order]

    def totals(self, table: Any, multiply: Callable[[Any], None]) -> list[Any]:
        """The products of the pairs that are cut, for a function that writes plain products."""
        partials = [np.empty(shape, self._dtype) for shape in self._shapes]
        starts, parts = table[: Pair.M].copy(), self._parts.copy()
        starts[Pair.OUT] = [*map(address_of, partials)]
        parts[: Pair.M] += starts.take(self._owners, 1)
        multiply(parts)
        return [np.add.reduce(x, 0) for x in partials]
