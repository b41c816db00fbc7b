"""What only some processors' plans do: many threads, shares of long sums, and bfloat16's units."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.engines.cpu.describe import this_machine
from layoutbridge.engines.cpu.groups import shares
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.testing import assert_groups_close, assert_product_close
from tests.cases import random_values
from tests.described import planning_for
from tests.places import TORCH

each_unit = pytest.mark.parametrize("unit", ["tiles", "dots"])


def sixteen_cores(unit=None):
    return planning_for(HostModel(replace(this_machine(), cores=16, bfloat16_units=unit)))


def halves(*shape):
    return TORCH.put(random_values(np.random.default_rng(shape), shape, "bfloat16"))


def test_sixteen_threads_cover_every_result():
    rng, sizes = np.random.default_rng(0), [700, 0, 3, 90, 207]
    a, b = (rng.integers(-9, 9, x).astype("float32") for x in ((1000, 300), (5, 300, 530)))
    with sixteen_cores():
        assert_groups_close(lb.ragged_matmul(a, b, sizes), a, b, sizes)
        assert (lb.matmul(a, a.T) == a @ a.T).all()


def test_long_sums_with_few_results_are_shared():
    rng, sizes = np.random.default_rng(0), [40_001, 5, 0, 19_000]
    x, out = rng.integers(-9, 9, (60_000, 130)).astype("float32"), np.ones((4, 60, 70), "float32")
    a, b = x[:, :60].T, x[:, 60:]
    with sixteen_cores(), patch.object(shares, "Split", wraps=shares.Split) as split:
        lb.ragged_matmul(a, b, sizes, out, alpha=2, beta=3)
        for y in (x, x[::-1].copy() + 1):
            assert (lb.matmul(y.T, y) == y.T @ y).all()
    assert split.call_count == 2
    for result, start, size in zip(out, np.cumsum([0, *sizes]), sizes, strict=False):
        assert (result == 2 * a[:, start : start + size] @ b[start : start + size] + 3).all()


@each_unit
def test_bfloat16_in_any_order_and_with_odd_sums(unit):
    sizes, a, b = [300, 1, 40, 250], halves(600, 301), halves(4, 301, 290)
    index = np.random.default_rng(0).permutation(np.arange(4).repeat([300, 1, 40, 259]))
    with sixteen_cores(unit):
        for x, y in ((a, b), (a.T.contiguous().T, b.mT.contiguous().mT)):
            assert_groups_close(lb.ragged_matmul(x, y, sizes), x, y, sizes)
        assert_groups_close(lb.gather_matmul(a, b, index), a, b, index=index)
        x = halves(700, 2001)
        result = lb.matmul(x, x.T)
    assert torch.equal(result, result.T)
    assert_product_close(result, x, x.T)


@each_unit
def test_bfloat16_sums_of_every_short_length(unit):
    sizes = [0, 1, 2, 3, 31, 32, 33, 513, 1025]
    a, b = halves(sum(sizes), 45).T, halves(sum(sizes), 70)
    with sixteen_cores(unit):
        for x, y in ((a, b), (a.contiguous(), b.T.contiguous().T)):
            assert_groups_close(lb.ragged_matmul(x, y, sizes), x, y, sizes)


@each_unit
@pytest.mark.parametrize("term", [0, 299, 300])
def test_one_tiny_bfloat16_number_is_not_flushed(unit, term):
    lone, large = (torch.zeros(300, 301, dtype=torch.bfloat16) for _ in range(2))
    lone[-1, term], large[:, term] = 2.0**-130, 2.0**100
    x = torch.cat([large[:1], halves(300, 301), lone[-1:]])
    with sixteen_cores(unit):
        assert (lb.ragged_matmul(lone, large.T[None], [300])[-1] == 2.0**-30).all()
        assert (lb.ragged_matmul(large, lone.T[None], [300])[:, -1] == 2.0**-30).all()
        result = lb.matmul(x, x.T)
    assert result[0, -1] == 2.0**-30 and torch.equal(result, result.T)
