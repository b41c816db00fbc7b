"""ragged_matmul and gather_matmul on memory: values, guards and limits."""

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.planning.groups import MOST_GROUPS
from layoutbridge.testing import assert_groups_close
from tests.cases import random_values
from tests.described import planning_for
from tests.groups.cases import check_groups, random_sizes
from tests.places import EXACT, FLOATS, FOREIGN, GPU, HOST, NUMPY, TORCH, TORCH_GPU, each, fetch

each_backend = pytest.mark.parametrize("backend", ["blas", "kernel"])


def test_any_type_layout_and_framework_without_a_compiler():
    with planning_for(HostModel(Machine(has_compiler=False))):
        for seed in range(150):
            types = [FLOATS, [EXACT[seed % len(EXACT)]]][seed % 4 == 0]
            check_groups(np.random.default_rng(seed), HOST, types)


@pytest.mark.parametrize(
    ("dtype", "largest"), [("float32", 600), ("bfloat16", 40), ("complex64", 40)]
)
def test_the_kernels(dtype, largest):
    for seed in range(6):
        check_groups(
            np.random.default_rng(seed), [NUMPY, TORCH], [dtype], largest, backend="kernel"
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [*FLOATS, "int32"])
def test_on_a_gpu(dtype):
    for seed in range(20):
        check_groups(np.random.default_rng(seed), GPU, [dtype], 200)


@pytest.mark.parametrize("turned", [False, True])
def test_groups_of_every_height_in_one_call(turned):
    rng, sizes = np.random.default_rng(0), [1, 0, 2, 3, 4, 5, 16, 17, 97, 400]
    a, b = random_values(rng, (550, 530), "float32"), random_values(rng, (10, 530, 70), "float32")
    b = b.mT.copy().mT if turned else b
    assert_groups_close(lb.ragged_matmul(a, b, sizes), a, b, sizes)
    index = rng.permutation(np.arange(10).repeat(sizes))
    assert_groups_close(lb.gather_matmul(a[:545], b, index), a[:545], b, index=index)


@each([NUMPY, TORCH_GPU])
def test_a_hundred_thousand_groups(place):
    rng, count = np.random.default_rng(0), 100_000
    a, b = (rng.integers(-9, 9, x).astype("float32") for x in ((count, 3), (count, 3, 2)))
    sizes = random_sizes(rng, count, count)
    index = np.arange(count).repeat(sizes)
    wanted, x, y = np.einsum("mk,mkn->mn", a[: len(index)], b[index]), place.put(a), place.put(b)
    result = fetch(lb.ragged_matmul(x, y, place.put(sizes)))
    assert (result[: len(index)] == wanted).all() and not result[len(index) :].any()
    index = rng.integers(count, size=count)
    result = fetch(lb.gather_matmul(x, y, place.put(index)))
    assert (result == np.einsum("mk,mkn->mn", a, b[index])).all()


def test_more_groups_than_the_limit_are_refused():
    b = np.broadcast_to(np.ones((2, 2)), (MOST_GROUPS + 1, 2, 2))
    with pytest.raises(lb.ShapeError, match="limit is 16,777,216"):
        lb.gather_matmul(np.ones((1, 2)), b, [0])


@each_backend
def test_what_is_in_no_group_is_not_read(backend):
    a, b = np.ones((5, 3), "float32"), np.ones((3, 3, 4), "float32")
    a[3:] = b[1] = np.nan
    result = lb.ragged_matmul(a, b, [1, 0, 2], backend=backend)
    assert result.tolist() == [[3] * 4] * 3 + [[0] * 4] * 2
    stack = lb.ragged_matmul(a.T, a, [1, 0, 2], backend=backend)
    assert (stack == np.reshape([1, 0, 2], (3, 1, 1))).all()


@each_backend
def test_a_long_sum_keeps_its_digits(backend):
    a = np.full((1, 1 << 21), 0.1, "float32")
    result = lb.ragged_matmul(a, np.ones((a.size, 1), "float32"), [a.size], backend=backend)
    assert result.item() == pytest.approx(0.1 * a.size, rel=1e-4)


@pytest.mark.parametrize(
    ("function", "groups", "error", "message"),
    [
        (lb.ragged_matmul, [2, -1, 1], lb.ShapeError, r"sizes\[1\] is -1"),
        (lb.ragged_matmul, [2, 2, 1], lb.ShapeError, "adds up to 5, but a has only 4 rows"),
        (lb.ragged_matmul, np.array([2**63, 2**63, 1], "uint64"), lb.ShapeError, "adds up"),
        (lb.ragged_matmul, [2, 2], lb.ShapeError, "one for each matrix of b"),
        (lb.ragged_matmul, 4, lb.ShapeError, "must be a vector"),
        (lb.ragged_matmul, [1.0, 1.0, 1.0], lb.DTypeError, "sizes is float64"),
        (lb.ragged_matmul, torch.ones(3, dtype=torch.bool), lb.DTypeError, "sizes is bool"),
        (lb.gather_matmul, [0, 1, 3, 0], lb.ShapeError, r"index\[2\] is 3"),
        (lb.gather_matmul, torch.tensor([0, -1, 0, 0]), lb.ShapeError, r"index\[1\] is -1"),
        (lb.gather_matmul, [0, 1], lb.ShapeError, "one for each row of a"),
    ],
)
def test_bad_groups_leave_out_untouched(function, groups, error, message):
    out = np.full((4, 5), 7.0)
    with pytest.raises(error, match=message):
        function(np.ones((4, 2)), np.ones((3, 2, 5)), groups, out)
    assert (out == 7).all()


def test_the_guards_of_out_run_on_every_call():
    memory, b = np.ones((8, 4)), np.ones((2, 4, 4))
    lb.ragged_matmul(memory[:4], b, [2, 2], memory[4:])
    with pytest.raises(lb.OverlapError, match="with a"):
        lb.ragged_matmul(memory[:4], b, [2, 2], memory[2:6])
    with pytest.raises(lb.OverlapError, match="with b"):
        lb.gather_matmul(memory[:4], b, [0] * 4, b[1])
    with pytest.raises(lb.TransposedOutputError):
        lb.ragged_matmul(memory[:4], b, [2, 2], memory[4:].T)
    with pytest.raises(lb.ReadOnlyError):
        lb.ragged_matmul(memory[:4], b, [2, 2], np.broadcast_to(np.ones(4), (4, 4)))
    with pytest.raises(lb.ShapeError, match="out has shape"):
        lb.ragged_matmul(memory[:4], b, [2, 2], np.ones((2, 4, 4)))


def test_options_and_traces():
    rng = np.random.default_rng(0)
    a, b = random_values(rng, (9, 8), "float16"), random_values(rng, (2, 8, 6), "float32")
    scales = {"scale_a": rng.random((9, 1), "float32"), "scale_b": rng.random((1, 6), "float32")}
    assert_groups_close(lb.ragged_matmul(a, b, [4, 5], **scales), a, b, [4, 5], **scales)
    with lb.options(like="torch"), lb.trace(quiet=True) as calls:
        result = lb.ragged_matmul(a.astype("f4"), b[:, :, ::2], (4, 5), copy=False)
        lb.gather_matmul(a, b, [0] * 9, copy=False)
    assert isinstance(result, torch.Tensor) and len(calls) == 2 and not calls.copied_bytes
    assert "in 2 groups by sizes" in str(calls[0].plan) and __file__ in str(calls)
    with pytest.raises(lb.CopyRequiredError):
        lb.ragged_matmul(a, b, [4, 5], copy=False, backend="blas")


def test_the_sizes_do_not_choose_the_framework():
    a, b = FOREIGN.put(np.ones((2, 2))), FOREIGN.put(np.ones((1, 2, 2)))
    for sizes in ([2], torch.tensor([2])):
        assert type(lb.ragged_matmul(a, b, sizes)) is type(lb.matmul(a, b))


def test_a_limit_on_memory_is_kept():
    a, b, bias = np.ones((4, 2), "float16"), np.ones((2, 2, 300), "float16"), np.ones(1, "float16")
    with pytest.raises(lb.OutOfMemoryError, match="memory_limit=") as refusal:
        lb.ragged_matmul(a, b, [2, 2], bias=bias, memory_limit=100)
    least = int(str(refusal.value).rpartition("=")[2].rstrip("."))
    assert (lb.ragged_matmul(a, b, [2, 2], bias=bias, memory_limit=least) == 3).all()


def test_a_wrong_group_is_named():
    a, b = np.ones((4, 2)), np.arange(12.0).reshape(2, 2, 3)
    with pytest.raises(AssertionError, match="In group 1"):
        assert_groups_close(lb.ragged_matmul(a, b, [3, 1]), a, b, [2, 2])
    with pytest.raises(AssertionError, match="after the last group"):
        assert_groups_close(lb.ragged_matmul(a, b, [2, 2]), a, b, [2, 1])
