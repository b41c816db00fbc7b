"""matmul gives numpy.matmul's values on any layout, and copies only what it must."""

import ml_dtypes
import numpy as np
import pytest
import torch

import layoutbridge as lb
from tests.cases import assert_right, random_values
from tests.places import (
    CUPY,
    EXACT,
    FLOATS,
    GPU,
    HOST,
    JAX,
    JAX_GPU,
    NUMPY,
    TORCH,
    TORCH_GPU,
    WRITABLE,
    Place,
    each,
    each_device,
    fetch,
)
from tests.products import check_matmuls

RNG = np.random.default_rng(0)


def randn(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(1)).to(device)


def assert_matmul(a, b, **options):
    result = lb.matmul(a, b, **options)
    assert_right(result, np.matmul, [fetch(a), fetch(b)], fetch(result).dtype)
    return result


@each(HOST + GPU)
@pytest.mark.parametrize("dtype", FLOATS)
def test_random_layouts(place, dtype):
    check_matmuls(FLOATS.index(dtype), 20 if place.framework == "jax" else 100, [place], [dtype])


@each_device
@pytest.mark.parametrize("seed", range(4))
def test_random_mixtures_of_frameworks_and_types(device, seed):
    check_matmuls(seed, 80, GPU if device == "cuda" else HOST, FLOATS, largest=100)


@pytest.mark.parametrize(
    "types", [*([dtype] for dtype in EXACT), EXACT[:-1], ["int8", *FLOATS]], ids=str
)
def test_random_integer_products_on_the_host(types):
    check_matmuls(len(types), 60, [NUMPY, TORCH], types)


@each(HOST + GPU)
def test_the_result_is_compact_and_in_the_first_operands_framework(place):
    a, b = place.put(np.ones((2, 3, 4), "f4")), place.put(np.ones((4, 5), "f4"))
    info = lb.inspect(lb.matmul(a, b))
    assert (info.framework, info.shape, info.strides) == (place.framework, (2, 3, 5), (15, 5, 1))


@each(HOST[:3] + GPU[:3])
def test_like_names_the_framework_in_any_case_or_by_example(place):
    x = Place("torch", place.device).put(np.eye(3, dtype="f4"))
    for like in (place.framework.upper(), place.put(np.zeros(1, "f4"))):
        result = lb.matmul(x, x, like=like)
        assert lb.inspect(result).framework == place.framework
        np.testing.assert_array_equal(fetch(result), np.eye(3))


def test_two_vectors_give_a_scalar():
    result = lb.matmul(np.arange(3.0), np.arange(3.0))
    assert (type(result), result) == (np.float64, 5)


IN_PLACE = {
    "column-major": lambda r: (r(3, 2).T, r(3, 4)),
    "padded": lambda r: (r(5, 9)[:, 2:8], r(7, 8)[:6, :4]),
    "both transposed": lambda r: (r(6, 5).T, r(4, 6).T),
    "broadcast batch": lambda r: (r(4, 5, 6), r(1, 6, 7)),
    "expanded batch": lambda r: (r(5, 6).expand(3, 5, 6), r(3, 6, 7)),
    "middle broadcast": lambda r: (r(64, 8, 1, 50), r(8, 50, 50)),
    "outer broadcast": lambda r: (r(3, 1, 5, 6), r(1, 4, 6, 7)),
    "heads": lambda r: (r(2, 5, 3, 8).transpose(1, 2), r(2, 7, 3, 8).permute(0, 2, 3, 1)),
    "grouped query": lambda r: (r(2, 3, 4, 1, 8), r(2, 3, 1, 9, 8).mT),
    "stepped vector": lambda r: (r(12)[::2], r(6, 4)),
    "row (1, 1)": lambda r: (r(4).as_strided((1, 4), (1, 1)), r(4, 3)),
    "row (0, 1)": lambda r: (r(4).as_strided((1, 4), (0, 1)), r(4, 3)),
    "row (99, 1)": lambda r: (r(4).as_strided((1, 4), (99, 1)), r(4, 3)),
    "column (1, 0)": lambda r: (r(3, 4), r(4).as_strided((4, 1), (1, 0))),
}


@each_device
@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_layouts_that_blas_reads_are_not_copied(device, name, dtype):
    a, b = IN_PLACE[name](lambda *shape: randn(*shape, device=device, dtype=dtype))
    assert lb.plan(a, b).copied_bytes == 0
    assert_matmul(a, b)
    assert_matmul(a, b, copy=False)


@each([NUMPY, CUPY])
@pytest.mark.parametrize(
    "index", [np.s_[::2, ::2], np.s_[::-2, :4], np.s_[:3, ::-2], np.s_[::-2, ::-2]], ids=str
)
def test_unreadable_layouts_are_repacked_visibly(place, index):
    a, b = (
        place.put(random_values(RNG, (6, 8), "f8"))[index],
        place.put(random_values(RNG, (4, 5), "f8")),
    )
    blas = "cublas" if place.is_gpu else "blas"
    plan = lb.plan(a, b, backend=blas)
    assert plan.copied_bytes == 3 * 4 * 8
    assert "copy a to a', 96 bytes" in str(plan)
    assert_matmul(a, b)
    with pytest.raises(lb.CopyRequiredError, match="copy a to"):
        lb.matmul(a, b, copy=False, backend=blas)


@each_device
def test_lazy_conjugation_and_negation_keep_their_sign(device):
    z, w = (randn(5, n, device=device, dtype=torch.complex64) for n in (3, 4))
    library = {"copy": False, "backend": "blas" if device == "cpu" else "cublas"}
    assert_matmul(z.mH, w, **library)
    assert_matmul(w.T, z.T.contiguous().mH, **library)
    assert_matmul(z.T.contiguous().conj(), w)
    assert_matmul(z.conj().imag.T, w.real)
    for out in (z.new_empty(3, 4).conj(), z.new_empty(3, 4)._neg_view()):
        assert_matmul(z.mH, w, out=out)


def test_byte_swapped_and_packed_arrays_go_through_a_reported_copy():
    values, b = random_values(RNG, (3, 4), "f4"), random_values(RNG, (4, 5), "f4")
    records = np.zeros((3, 4), [("tag", "u1"), ("value", "f4")])
    records["value"] = values
    unaligned = np.frombuffer(b"\0" + values.tobytes(), "f4", offset=1).reshape(3, 4)
    for a in (values.astype(">f4"), records["value"], unaligned):
        assert lb.plan(a, b).copied_bytes == values.nbytes
        assert_right(lb.matmul(a, b), np.matmul, [values, b], "f4")
    out = lb.matmul(values, b, out=np.ones((3, 5), ">f4"), beta=2)
    assert_right(out.astype("f4"), np.matmul, [values, b], "f4", 1, 2, np.ones(1))


@each([NUMPY, TORCH_GPU, CUPY])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_misaligned_view_after_an_aligned_call(place, dtype):
    flat, b = (place.put(random_values(RNG, shape, dtype)) for shape in (64 * 32 + 8, (32, 48)))
    plan = lb.plan(flat[: 64 * 32].reshape(64, 32), b)
    for start in (0, 1, 2, 4, 8):
        a = flat[start : start + 64 * 32].reshape(64, 32)
        np.testing.assert_array_equal(fetch(plan(a, b)), fetch(assert_matmul(a, b)))


@each_device
def test_every_matrix_of_a_batch_past_65535_is_right(device):
    assert_matmul(
        *(randn(65_537, m, n, device=device, dtype=torch.float16) for m, n in ((2, 3), (3, 4)))
    )


@each(WRITABLE)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [3, 130])
def test_what_a_zero_scales_is_not_read(place, dtype, size):
    def full(value, m, n):
        return place.put(np.full((m, n), value, dtype))

    nan_a, a, b = full(np.nan, size, 4), full(1, size, 4), full(1, 4, 5)
    for expected, result in (
        (6, lb.matmul(nan_a, b, out=full(3, size, 5), alpha=0, beta=2)),
        (0, lb.matmul(nan_a, b, out=full(np.nan, size, 5), alpha=0)),
        (4, lb.matmul(a, b, out=full(np.nan, size, 5), beta=0)),
        (4, lb.matmul(a, b, c=full(np.nan, size, 5), beta=0)),
        (6, lb.matmul(full(1, size, 0), full(1, 0, 5), out=full(3, size, 5), beta=2)),
        (0, lb.matmul(full(1, size, 0), full(1, 0, 5), out=full(np.nan, size, 5))),
    ):
        np.testing.assert_array_equal(fetch(result), np.full((size, 5), expected, dtype))


@each([NUMPY, TORCH_GPU])
@pytest.mark.parametrize("dtype", FLOATS[:4])
def test_nan_and_infinity_propagate(place, dtype):
    a = np.array([[np.inf, 1], [np.inf, -np.inf], [np.nan, 1], [1, 2]], dtype)
    result = lb.matmul(place.put(a), place.put(np.array([[1, 0, -1], [1, 1, 1]], dtype)))
    expected = [[np.inf, np.nan, -np.inf], [np.nan, np.nan, -np.inf], [np.nan] * 3, [3, 2, 1]]
    np.testing.assert_array_equal(fetch(result).astype("f8"), expected)


@each([NUMPY, TORCH, TORCH_GPU, CUPY, JAX_GPU])
def test_float32_is_never_rounded_to_tf32(place):
    a = np.full((256, 256), 1 + 2**-12, "f4")
    np.testing.assert_array_equal(
        fetch(lb.matmul(place.put(a), place.put(np.eye(256, dtype="f4")))), a
    )


@each([NUMPY, TORCH_GPU])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 16384), (8, 16, 16384), (64, 64, 16384), (64, 64, 16400)]
)
def test_float16_partial_sums_do_not_overflow(place, m, n, k):
    a = np.repeat(np.float16([[200, -200]] * m), k // 2, axis=1)
    result = lb.matmul(place.put(a), place.put(np.full((k, n), 200, "f2")))
    np.testing.assert_array_equal(fetch(result), np.zeros((m, n)))


@each([NUMPY, TORCH_GPU])
def test_the_result_is_rounded_once(place):
    a, b = place.put(np.full((4, 8), 200, "f2")), place.put(np.full((8, 8), 200, "f2"))
    assert (fetch(lb.matmul(a, b, dtype="float32")) == 320_000).all()
    assert (fetch(lb.matmul(a, b, alpha=2**-10)) == 312.5).all()
    c = place.put(np.full(8, -319_999, "f4"))
    assert (fetch(lb.matmul(a, b, c=c, beta=1)) == 1).all()


@each([NUMPY, TORCH_GPU])
@pytest.mark.parametrize("size", [1, 8, 256, 2048])
def test_c_is_added_before_rounding(place, size):
    a = np.zeros((size, 64), "f2")
    a[:, 0], a[:, -1] = 2048, 1
    out = place.put(np.full((size, size), -2048, "f2"))
    lb.matmul(place.put(a), place.put(np.ones((64, size), "f2")), out=out, beta=1)
    assert (fetch(out) == 1).all()


def test_integers_wrap_only_in_the_result_type():
    a = np.full((2, 3), 100, "i1")
    assert (lb.matmul(a, a.T, dtype="int32") == 30_000).all()
    np.testing.assert_array_equal(lb.matmul(a, a.T), a @ a.T, strict=True)
    big = np.array([[2**63 + 1]], "u8")
    assert lb.matmul(big, big, dtype="int64") == 1


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        ("bfloat16", "int8", "bfloat16"),
        ("bfloat16", "float16", "float32"),
        ("int32", "float32", "float64"),
    ],
)
def test_promotion(a, b, result):
    assert lb.matmul(np.ones((2, 2), a), np.ones((2, 2), b)).dtype == result


@pytest.mark.parametrize(
    "dtype", ["BFloat16", torch.bfloat16, ml_dtypes.bfloat16, np.dtype("bfloat16")]
)
def test_dtype_may_be_spelled_as_any_framework_does(dtype):
    assert lb.matmul(torch.ones(2, 2), torch.ones(2, 2), dtype=dtype).dtype == torch.bfloat16


@each([JAX, JAX_GPU])
def test_jax_never_narrows_a_result(place):
    import jax

    x = place.put(np.ones((2, 2), "f4"))
    assert lb.matmul(x, x, dtype="float64").dtype == "float64"
    with jax.enable_x64(False), pytest.raises(lb.DTypeError, match="jax_enable_x64"):
        lb.matmul(x, x, dtype="float64")
