"""Each GPU backend, forced, has the properties that the default choice has."""

from functools import partial

import numpy as np
import pytest

import layoutbridge as lb
from tests.cases import assert_right, random_values
from tests.places import EXACT, FLOATS, FOREIGN_GPU, TORCH_GPU
from tests.products import check_einsums, check_matmuls

pytestmark = pytest.mark.gpu
PLACES = [TORCH_GPU, FOREIGN_GPU]


@pytest.mark.parametrize("backend", ["cublas", "cutensor"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("check", [check_matmuls, check_einsums])
def test_libraries(backend, dtype, check):
    check(100 + FLOATS.index(dtype), 80, PLACES, [dtype], backend=backend)


@pytest.mark.parametrize("dtype", FLOATS + EXACT)
@pytest.mark.parametrize("check", [check_matmuls, check_einsums])
def test_kernels(dtype, check):
    # Nearly every case compiles a kernel.
    count = 12 if dtype in FLOATS else 4
    check(200 + (FLOATS + EXACT).index(dtype), count, PLACES, [dtype], backend="kernel")


# Sizes at which tiles are partial and k is shared out, for each way that a tile can lie.
LARGER = {
    "ik,kj->ij": [(300, 70), (70, 150)],
    "ki,jk->ji": [(72, 304), (152, 72)],
    "ki,kj->ij": [(20_001, 7), (20_001, 5)],
    "adb,cd->cba": [(37, 40, 52), (24, 40)],
    "aged,cbfg->fedcba": [(12, 24, 5, 7), (4, 5, 6, 24)],
    "bik,bkj->bij": [(5001, 3, 3), (5001, 3, 3)],
    "ik,k->i": [(33, 5000), (5000,)],
    "ki->i": [(5000, 33)],
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int8", "int64"])
@pytest.mark.parametrize("subscripts", LARGER)
def test_kernels_on_larger_shapes(subscripts, dtype):
    rng = np.random.default_rng(0)
    values = [random_values(rng, shape, dtype) for shape in LARGER[subscripts]]
    result = lb.einsum(subscripts, *map(TORCH_GPU.put, values), backend="kernel")
    assert_right(result, partial(np.einsum, subscripts), values, dtype)
