"""Without cuTENSOR, small copies and sums fall to cuBLAS, which otherwise seldom gets them."""

from functools import partial

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.engines.models import model_of
from tests.cases import assert_right, positions_of, random_values
from tests.described import planning_for
from tests.places import FLOATS, FOREIGN_GPU, TORCH_GPU, fetch
from tests.products import check_einsums, check_matmuls

pytestmark = pytest.mark.gpu
COMPLEX = ["complex64", "complex128"]


@pytest.fixture(autouse=True)
def without_cutensor():
    with planning_for(model_of("cuda:0").without("cutensor", "It is switched off."), "cuda:0"):
        yield


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("check", [check_matmuls, check_einsums])
def test_random_products(dtype, check):
    check(300 + FLOATS.index(dtype), 80, [TORCH_GPU, FOREIGN_GPU], [dtype], backend="cublas")


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("result", ["ybcz", "ycbz", "zcby", "bz"])
def test_a_conjugated_view_is_copied_or_summed(dtype, result):
    values = random_values(np.random.default_rng(0), (7, 2, 4, 5), dtype)
    subscripts = f"ybcz->{result}"
    found = lb.einsum(subscripts, TORCH_GPU.put(values).conj(), order="C")
    assert_right(found, partial(np.einsum, subscripts), [values.conj()], dtype)


@pytest.mark.parametrize(
    ("source", "target"),
    [*zip(FLOATS, FLOATS, strict=True), ("float16", "float32"), ("float32", "bfloat16")],
)
@pytest.mark.parametrize("part", [np.s_[::2, :3, :2], np.s_[:, :3, ::2], np.s_[:, 0, ::2]])
def test_a_copy_between_equal_layouts_writes_every_matrix(source, target, part):
    values = np.arange(1, 121).reshape(6, 4, 5)
    x, whole = TORCH_GPU.put(values.astype(source)), TORCH_GPU.put(0 * values.astype(target))
    lb.einsum("...->...", x[part], out=whole[part], backend="cublas")
    expected = np.zeros_like(values)
    expected[part] = values[part]
    assert (fetch(whole) == expected).all()


@pytest.mark.parametrize("dtype", ["float32", *COMPLEX])
@pytest.mark.parametrize("backend", [None, "cublas"])
@pytest.mark.parametrize(("count", "side"), [(3, 2), (4, 3), (50, 40)])
def test_stacks_of_sliding_windows(dtype, backend, count, side):
    flat = random_values(np.random.default_rng(0), side * (side + count), dtype)
    layouts = [((count, side, side), x, 0) for x in ((1, side + count, 1), (1, 1, side + 1))]
    a, b = (TORCH_GPU.put(flat).as_strided(*x) for x in layouts)
    values = [flat[positions_of(*x)] for x in layouts]
    assert_right(lb.matmul(a, b, backend=backend), np.matmul, values, dtype)


def reversed_view(rng, dtype):
    flat, layout = random_values(rng, 9, dtype), ((5, 1, 1), (-2, 53, 10), 8)
    return FOREIGN_GPU.view(flat, *layout)[0], flat[positions_of(*layout)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_reversed_view_is_copied(dtype):
    view, values = reversed_view(np.random.default_rng(0), dtype)
    assert (fetch(lb.einsum("zyc->zyc", view, order="C")) == values).all()


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("conjugated", [False, True])
def test_a_chain_of_a_reversed_view_a_scalar_and_a_sum(dtype, conjugated):
    rng, subscripts = np.random.default_rng(0), "zyc,,ybcz->b"
    view, first = reversed_view(rng, dtype)
    scalar, last = (random_values(rng, shape, dtype) for shape in ((), (7, 2, 4, 5)))
    summed = TORCH_GPU.put(last.conj()).conj() if conjugated else TORCH_GPU.put(last)
    found = lb.einsum(subscripts, view, FOREIGN_GPU.put(scalar), summed)
    assert_right(found, partial(np.einsum, subscripts), [first, scalar, last], dtype)
