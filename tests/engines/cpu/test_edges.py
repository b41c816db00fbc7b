"""Kernels touch nothing outside their tensors, however a vector is cut short."""

import ctypes
import mmap
import sys
from functools import cache

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.engines.cpu.simd import native
from layoutbridge.engines.cpu.simd.kernels import partial_vectors
from tests.cases import random_values

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
RNG = np.random.default_rng(0)


def guarded(values, before=False):
    """A copy after whose last byte any access faults, or else ``before`` its first."""
    page = mmap.PAGESIZE
    size = values.nbytes + -values.nbytes % page
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * page), "u1")
    for offset in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + offset), page, 0) == 0
    start = page if before else page + size - values.nbytes
    copy = pages[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.fixture
def without_masks(plan_for, monkeypatch, tmp_path):
    """Compile kernels afresh, as for a processor that cannot mask a load or a store."""
    monkeypatch.setenv("LAYOUTBRIDGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(native, "functions", cache(native.functions.__wrapped__))
    asked = []
    monkeypatch.setattr(partial_vectors, "has_feature", lambda name: bool(asked.append(name)))
    plan_for(cores=1, instructions="avx2")
    yield
    assert asked


def check_sum(subscripts, extents, dtype):
    *operands, out = (
        guarded(RNG.integers(4, size=[extents["ijk".index(x)] for x in term]).astype(dtype))
        for term in subscripts.replace("->", ",").split(",")
    )
    expected = np.einsum(subscripts, *operands) + out
    lb.einsum(subscripts, *operands, out=out, beta=1, backend="kernel")
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "subscripts", ["ik,kj->ij", "ik,jk->ij", "ki,jk->ji", "kj,kj->j", "ij->ji"]
)
@pytest.mark.parametrize("extents", [(3, 3, 3), (300, 37, 21)])
def test_kernels_stay_within_their_tensors(subscripts, extents):
    check_sum(subscripts, extents, "int32")


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex64", "complex128"])
def test_a_vector_of_every_length_moves_in_pieces(without_masks, dtype):
    for length in range(1, 18):
        check_sum("ij,ij->ij", (1, length), dtype)
        check_sum("ik,ik->i", (2, 0, length), dtype)
    for length in range(1024, 1033):
        check_sum("ik,kj->ji", (3, length, 5), dtype)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize(
    ("op", "ufunc"), [("add", np.add), ("multiply", np.multiply), ("max", np.maximum)]
)
def test_narrow_integers_fill_a_vector_and_wrap(plan_for, dtype, op, ufunc):
    plan_for(cores=1, instructions="avx512")
    for length in (31, 63, 64, 65, 200):
        x, y, out = (
            guarded(RNG.integers(1 << 16, size=shape).astype(dtype))
            for shape in ((3, length), (3, 1), (3, length))
        )
        lb.elementwise("ab,a->ab", x, y[:, 0], op=op, scales=[3, 1], out=out, backend="kernel")
        np.testing.assert_array_equal(out, ufunc(3 * x, y))


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("pixels", [4, 65, 127])
def test_woven_channels_stay_within_their_tensors(pixels, dtype, before):
    image = guarded(random_values(RNG, (pixels, 3), dtype), before)
    planes = guarded(np.zeros((3, pixels), dtype), before)
    for view in (image, image[:, ::-1], image[::-1]):
        lb.einsum("pc->cp", view, out=planes, backend="kernel")
        np.testing.assert_array_equal(planes, view.T)
    lb.einsum("cp->pc", planes, out=image, backend="kernel")
    np.testing.assert_array_equal(image, planes.T)
