"""Each GPU backend, forced, has the properties that the default choice has."""

from functools import partial

import numpy as np
import pytest
import torch

import layoutbridge as lb
from benchmarks.cases import tccg_cases
from layoutbridge.core import dtypes
from tests import gpu_plans
from tests.cases import assert_right, pick, random_values
from tests.gpu_plans import CHAINS, KERNEL_NAMES, check_chains, check_kernel, check_triangles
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


@pytest.mark.parametrize("route", KERNEL_NAMES)
def test_each_kernel_of_the_registry(route):
    check_kernel(route, 24, PLACES)


@pytest.mark.parametrize("kernel", CHAINS)
def test_each_kernel_of_several_pairs(kernel):
    check_chains(kernel, 28, PLACES)


def test_complex_products_as_real_ones():
    gpu_plans.check_real_parts(18, PLACES)


@pytest.mark.parametrize("dtype", [torch.half, torch.float32, torch.complex64])
@pytest.mark.parametrize("k", [17, 24, 53, 64, 85, 255])
def test_dot_products_of_short_rows(dtype, k):
    a, b = (torch.randint(-2, 3, (30_001, k), device="cuda").to(dtype) for _ in "ab")
    with gpu_plans.favouring("direct") as taken:
        assert torch.equal(lb.einsum("nd,nd->n", a, b, backend="kernel"), (a * b).sum(1))
    assert taken


def test_products_with_no_sum():
    gpu_plans.check_elementwise(36, PLACES)


def test_other_orders_and_layouts():
    gpu_plans.check_orders(30, PLACES)


def test_whole_vectors_and_interleaved_channels():
    gpu_plans.check_compact_work(TORCH_GPU)


def test_odd_rows_of_halves():
    gpu_plans.check_odd_rows(TORCH_GPU, 1024, 1504, 136)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_default_route_is_exactly_symmetric(dtype):
    for shape in [(7, 9000), (100, 100), (3, 65, 301), (200, 3000), (600, 700), (1101, 256)]:
        x = torch.randn(shape, device="cuda").to(dtype)
        for result in (lb.matmul(x, x.mT), lb.matmul(y := x.mT.contiguous().mT, y.mT)):
            assert torch.equal(result, result.mT), shape


def test_symmetric_results():
    check_triangles(30, [TORCH_GPU], FLOATS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("number", range(48))
def test_tccg_contractions_at_uneven_extents(number, dtype):
    case = tccg_cases(dtype, seed=1, shrink=2)[number]
    # Sums of small integers are exact in any order.
    a, b = (torch.randint(-3, 4, x.base, device="cuda").double() for x in (case.a, case.b))
    result = lb.einsum(case.subscripts, *(x.to(getattr(torch, dtype)) for x in (a, b)))
    assert torch.equal(result.double(), torch.einsum(case.subscripts, a, b))


@pytest.mark.parametrize(("dtype", "k"), [(torch.float32, 8), (torch.float32, 72), (torch.half, 9)])
def test_kernels_write_more_than_two_to_the_31_elements(dtype, k):
    a, b = (torch.randint(-3, 4, s, device="cuda").to(dtype) for s in ((65541, k), (k, 32771)))
    result = lb.matmul(a, b, backend="kernel")
    for rows in (slice(100), slice(32700, 32800), slice(-100, None)):
        assert torch.equal(result[rows], a[rows] @ b)


# Sizes at which tiles are partial and k is shared out, for each way that a tile can lie.
LARGER = {
    "ik,kj->ij": [(300, 70), (70, 150)],
    "ki,jk->ji": [(72, 304), (152, 72)],
    "ki,kj->ij": [(20_001, 7), (20_001, 5)],
    "adb,cd->cba": [(37, 40, 52), (24, 40)],
    "aged,cbfg->fedcba": [(12, 24, 5, 7), (4, 5, 6, 24)],
    "age,cbfg->fecba": [(23, 19, 13), (9, 7, 11, 19)],
    "bik,bkj->bij": [(5001, 3, 3), (5001, 3, 3)],
    "ik,k->i": [(33, 5000), (5000,)],
    "ki->i": [(5000, 33)],
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int8", "int64"])
@pytest.mark.parametrize("subscripts", LARGER)
def test_kernels_on_larger_shapes(subscripts, dtype):
    rng = np.random.default_rng(0)
    values = [random_values(rng, shape, dtype) for shape in LARGER[subscripts]]
    result = lb.einsum(subscripts, *map(TORCH_GPU.put, values), backend="kernel", dtype=dtype)
    assert_right(result, partial(np.einsum, subscripts), values, dtype)


@pytest.mark.parametrize(
    "types",
    [
        *[("float16", "float64"), ("bfloat16", "float32"), ("float16", "bfloat16")],
        *[("int8", "float16"), ("bool", "float32"), ("int32", "float32"), ("uint8", "float64")],
        *[("uint8", "int8"), ("int16", "complex64")],
    ],
    ids="-".join,
)
def test_kernels_cast_as_they_read(types):
    rng, dtype = np.random.default_rng(0), dtypes.promote(*map(dtypes.named, types))
    for shapes in ([(304, 80), (80, 160)], [(304, 80), (80, 8)], [(5000, 4, 8), (5000, 8, 4)]):
        values = [random_values(rng, *pair) for pair in zip(shapes, types, strict=True)]
        operands = [TORCH_GPU.put(x) for x in values]
        assert lb.plan(*operands, backend="kernel", copy=False).copied_bytes == 0
        assert_right(lb.matmul(*operands, backend="kernel", copy=False), np.matmul, values, dtype)


@pytest.mark.parametrize("shape", [(1, 1), (70, 90)])
def test_integers_wrap_round_before_their_activation(shape):
    a = torch.full((shape[0], 2), 10, device="cuda", dtype=torch.int32)
    b = torch.full((2, shape[1]), 10, device="cuda", dtype=torch.int32)
    assert not lb.matmul(a, b, dtype="int8", activation="relu").any()


@pytest.mark.parametrize("given_out", [False, True])
def test_tuning_times_every_backend(given_out):
    x = torch.ones(300, 2, 40, 24, device="cuda").transpose(1, 2)
    out = torch.empty(300, 40, 2, 2, device="cuda") if given_out else None
    plan = lb.plan(x, x.mT, out=out, tune=True)
    assert all(backend in str(plan) for backend in ("cublas", "kernel"))
    assert (plan(x, x.mT, out=out) == 24).all()


@pytest.mark.parametrize("backend", [None, "cublas"])
@pytest.mark.parametrize(("m", "n"), [(1, 5), (16, 1024), (512, 768), (1024, 1024)])
@pytest.mark.parametrize("k", [20_001, 20_224, 53_760])
def test_long_half_sums(backend, m, n, k):
    # Sums of small integers are exact in any order.
    a, b = (torch.randint(-1, 2, (k, x), device="cuda").half() for x in (m, n))
    expected = a.T.double() @ b.double()
    for dtype in ("float16", "float32"):
        assert torch.equal(lb.matmul(a.T, b, backend=backend, dtype=dtype).double(), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("k", [2, 7, 70_001])
def test_sums_as_products_with_ones(dtype, k):
    x = torch.randint(-1, 2, (k, 3), device="cuda").to(getattr(torch, dtype))
    result = lb.einsum("ki->i", x, backend="cublas")
    assert torch.equal(result, x.cdouble().sum(0).real.to(x.dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("k", "n", "step"), [(1, 1, 1), (6, 1, 1), (6, 1, 55), (6, 54, 1)])
def test_half_vectors_are_summed_in_float32(dtype, k, n, step):
    # Each product is exact in float32, and none is in a half type.
    a = torch.full((k * step,), 1 + 2**-7, device="cuda", dtype=getattr(torch, dtype))[::step]
    result = lb.matmul(a, a[:, None].repeat(1, n), backend="cublas", dtype="float32")
    assert (result == k * (1 + 2**-7) ** 2).all()


@pytest.mark.parametrize("backend", [None, "cublas"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_a_half_product_is_finished_before_it_is_rounded(backend, dtype, activation):
    # Rounded to a half type, the one term would cancel the bias.
    entry, expected = 1 + 2**-7, 2**-15 if activation == "gelu" else 2**-14
    for case in range(80):
        rng = np.random.default_rng(case)
        m, n, k = (int(2 ** rng.uniform(0, most)) for most in (9, 6, 13))
        n, k = 8 * n, k * pick(rng, [1, 1, 8])
        a, b = (
            torch.zeros(shape, device="cuda", dtype=dtype)
            if rng.random() < 0.5
            else torch.zeros(shape[::-1], device="cuda", dtype=dtype).T
            for shape in ((m, k), (k, n))
        )
        a[:, -1] = b[-1] = entry
        bias = torch.full_like(b[0], -1 - 2**-6, memory_format=torch.contiguous_format)
        result = lb.matmul(a, b, bias=bias, activation=activation, backend=backend)
        assert ((result.float() / expected - 1).abs() < 0.01).all(), (m, n, k)
        # Unscaled, this product would overflow float16.
        a[:, -1] = b[-1] = 512
        result = lb.matmul(a, b, alpha=2**-10, activation=activation, backend=backend)
        assert (result == 256).all(), (m, n, k)


@pytest.mark.parametrize("backend", ["cublas", "cutensor", "kernel"])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("wide", [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize("subscripts", ["abcde->abcde", "abcde->eabcd", "abcde->edcba"])
def test_a_scaled_copy_is_rounded_once(backend, half, wide, subscripts):
    source, target = (torch.float32 if x else half for x in wide)
    # Only the scaled values are sure to fit in float16.
    largest = 1e6 if source == torch.float32 else 6e4
    x = torch.linspace(1e3, largest, 7**5, device="cuda").view([7] * 5).to(source)
    out = torch.empty_like(x, dtype=target)
    lb.einsum(subscripts, x, out=out, alpha=3e-3, backend=backend, casting="same_kind")
    assert torch.equal(out, torch.einsum(subscripts, x.float() * 3e-3).to(target))
