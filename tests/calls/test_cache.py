"""The cache of prepared calls keeps within its bytes, and has no cliff."""

import tracemalloc

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.calls import cache


@pytest.fixture(autouse=True)
def empty():
    cache.clear()
    yield
    cache.clear()


def test_a_cycle_slightly_too_long_still_mostly_hits():
    count, misses = 1050, 0
    for visit in range(5):
        for key in range(count):
            if key not in cache.PREPARED:
                misses += visit > 0
                cache.remember(key, None, cache.BUDGET_BYTES // 1000)
    assert len(cache.PREPARED) == 1000
    assert misses < 0.15 * 4 * count


@pytest.mark.parametrize("dtype", ["float64", "int32"], ids=["by rule", "planned"])
def test_entries_take_no_more_than_they_are_charged(dtype):
    x = np.ones((6, 6, 60), dtype)

    def meet(lengths):
        for i, n in np.ndindex(4, len(lengths)):
            lb.einsum("ijk,ljk->il", x[: i + 2, :, : lengths[n]], x[:, :, : lengths[n]])

    meet(range(2, 60))
    cache.clear()
    tracemalloc.start()
    try:
        meet(range(2, 60))
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert taken < 1.3 * cache._bytes
