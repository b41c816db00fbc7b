"""grouped_matmul on memory: values, and the guards of many outputs."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.calls import cache
from layoutbridge.groups import separation
from layoutbridge.testing import assert_product_close
from tests.cases import pick, positions_of
from tests.groups.cases import check_lists
from tests.places import EXACT, FLOATS, GPU, HOST, NUMPY, TORCH


def test_any_type_layout_and_framework():
    for seed in range(40):
        types = [FLOATS, [EXACT[seed % len(EXACT)]]][seed % 4 == 0]
        check_lists(np.random.default_rng(seed), HOST, types, backend="blas")


def test_the_kernels():
    for seed in range(5):
        check_lists(np.random.default_rng(seed), [NUMPY, TORCH], ["float64"], 150, backend="kernel")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [*FLOATS, "int32"])
def test_on_a_gpu(dtype):
    for seed in range(20):
        backend = "kernel" if seed % 2 else None
        check_lists(np.random.default_rng(seed), GPU, [dtype], 200, backend=backend)


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_unusual_tensor_among_torchs(device, count):
    x = torch.randn(8, 8, dtype=torch.complex64, device=device)
    freed, usual = x.clone()[4:], [x] * (count - 1)
    freed.untyped_storage().resize_(0)
    for odd in (x.mH, torch._neg_view(x), x.real, x[0], x[None], x[:0], x[:1].expand(5, 8), x[::2]):
        *_, before, result = lb.grouped_matmul([*usual, odd], [*usual, x])
        assert_product_close(before, x, x)
        assert_product_close(result, odd, x)
    for bad in (
        freed,
        x.to_sparse(),
        x.to("meta"),
        torch._efficientzerotensor(8, 8, dtype=x.dtype),
    ):
        with pytest.raises(lb.ExchangeError, match=rf"(a_list\[|In pair ){count - 1}"):
            lb.grouped_matmul([*usual, bad], [*usual, x])


def test_many_shapes_share_one_plan():
    rng = np.random.default_rng(0)
    shapes = rng.integers(1, 30, (300, 3))
    a, b = ([rng.random(shape[i : i + 2]) for shape in shapes] for i in (0, 1))
    cache.clear()
    with lb.trace(quiet=True) as calls:
        results = lb.grouped_matmul(iter(a), tuple(b))
    assert len(calls) == len(cache.PREPARED) == 1
    for result, x, y in zip(results, a, b, strict=True):
        np.testing.assert_allclose(result, x @ y)


def test_each_pair_has_its_own_type_framework_and_rank():
    x = np.arange(6.0).reshape(2, 3)
    packed = np.zeros((2, 3), "i1,f8")["f1"]
    packed[:] = x
    a = [x, x.astype(">f4"), torch.tensor(x), x.tolist(), x[0], np.stack([x, x]), packed, x[:0]]
    results = lb.grouped_matmul(a, [x.T] * len(a))
    for result, operand in zip(results, a, strict=True):
        assert type(result) is type(lb.matmul(operand, x.T))
        assert_product_close(result, operand, x.T)
    assert lb.grouped_matmul([], []) == []


def test_errors_name_the_pair():
    x, y = np.ones((2, 3)), torch.ones(3, 3)
    freed = torch.ones(4, 3)[1:]
    freed.untyped_storage().resize_(0)
    for a, b, out, error, message in [
        ([x, x], [x.T], None, lb.ShapeError, "a_list has 2 tensors but b_list has 1"),
        ([x, x], [x.T, x], None, lb.ShapeError, "In pair 1: a .* has 3 columns"),
        ([x, x], [x.T] * 2, [np.ones((2, 2)), x], lb.ShapeError, "In pair 1: out has shape"),
        ([x, np.ma.masked_equal(x, 1)], [x.T] * 2, None, lb.ExchangeError, r"a_list\[1\]"),
        ([y, y], [y, freed], None, lb.ExchangeError, r"b_list\[1\]"),
        ([y, y], [y, y.to_sparse()], None, lb.ExchangeError, r"b_list\[1\]"),
        ([x, x.astype(object)], [x.T] * 2, None, lb.DTypeError, "In pair 1"),
        ([x], [x.T], [np.broadcast_to(x[0, :2], (2, 2))], lb.ReadOnlyError, r"out\[0\]"),
        ([x], [x.T], [np.ones((2, 2)).T], lb.TransposedOutputError, r"out\[0\]"),
    ]:
        with pytest.raises(error, match=message):
            lb.grouped_matmul(a, b, out)
    with pytest.raises(lb.OptionError, match="no bias="):
        lb.grouped_matmul([x], [x.T], bias=x[0, :2])


@pytest.mark.parametrize("runs_per_question", [0, 10**9], ids=["asking", "sweeping"])
def test_overlap_is_exact(runs_per_question):
    refused = 0
    for seed in range(250):
        rng, memory, cells = np.random.default_rng(seed), np.ones(500), []

        def carve(shape, rng=rng, memory=memory, cells=cells):
            strides = [pick(rng, [1, 1, 2, 3, 7, 16, 16, 40, -1, -9, 0]) for _ in shape]
            start = int(rng.integers(30, 250))
            cells.append(positions_of(shape, strides, start).ravel().tolist())
            return np.ndarray(shape, float, memory, 8 * start, [8 * s for s in strides])

        sizes = [((2,) * (rng.random() < 0.1), *rng.integers(1, 4, 3)) for _ in range(2)]
        outs = [carve((*batch, m, n)) for batch, m, _, n in sizes]
        a = [carve((*batch, m, k)) for batch, m, k, _ in sizes]
        b = [carve((k, n)) for *_, k, n in sizes]
        written, read = sum(cells[:2], []), sum(cells[2:], [])  # noqa: RUF017
        with patch.object(separation, "_RUNS_PER_QUESTION", runs_per_question):
            if len({*written}) < len(written) or {*written} & {*read}:
                refused += 1
                with pytest.raises(lb.OverlapError):
                    lb.grouped_matmul(a, b, outs, allow_transposed_out=True)
                assert (memory == 1).all()
            else:
                lb.grouped_matmul(a, b, outs, allow_transposed_out=True)
                assert all((out == x.shape[-1]).all() for out, x in zip(outs, a, strict=True))
    assert 50 < refused < 200


def test_interleaved_outputs_are_not_compared_in_pairs():
    count, x = 3000, np.ones((4, 2))
    whole = np.zeros((4, 2 * count))
    outs = np.split(whole, count, 1)
    with patch.object(separation, "overlap", None):
        lb.grouped_matmul([x] * count, [x[:2]] * count, outs)
        assert (whole == 2).all()
        with pytest.raises(lb.OverlapError, match=r"out\[\d+\] .* with out\[2999\]"):
            lb.grouped_matmul([x] * count, [x[:2]] * count, [*outs[:-1], whole[:, 11:13]])
