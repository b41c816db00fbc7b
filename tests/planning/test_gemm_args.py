"""gemm_args, judged by passing its values to a real column-major BLAS."""

import ctypes
from dataclasses import asdict

import numpy as np
import pytest
import torch
from scipy.linalg import cython_blas

import layoutbridge as lb
from tests.cases import assert_right, matmul_shapes, pick, sample
from tests.places import NUMPY, TORCH, fetch

LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


def fortran_gemm(dtype):
    capsule = ctypes.py_object(cython_blas.__pyx_capi__[f"{LETTERS[dtype]}gemm"])
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(pointer(capsule, name(capsule)))


def run_blas(g, a, b, out, dtype):
    first, second, result = (
        lb.inspect(x).address for x in ((b, a, out) if g.swapped else (a, b, out))
    )
    one, zero = np.ones(1, dtype), np.zeros(1, dtype)
    m, n, k, lda, ldb, ldc = (
        ctypes.byref(ctypes.c_int(x)) for x in (g.m, g.n, g.k, g.lda, g.ldb, g.ldc)
    )
    assert g.lda >= max(1, g.m if g.transa == "N" else g.k)
    assert g.ldb >= max(1, g.k if g.transb == "N" else g.n)
    assert g.ldc >= max(1, g.m)
    for step in range(0, g.batch * one.itemsize, one.itemsize):
        fortran_gemm(dtype)(
            *(g.transa.encode(), g.transb.encode(), m, n, k, one.ctypes.data),
            *(first + step * g.stride_a, lda, second + step * g.stride_b, ldb),
            *(zero.ctypes.data, result + step * g.stride_c, ldc),
        )


def test_a_real_blas_computes_the_product_from_the_arguments():
    accepted = 0
    for seed in range(1500):
        rng = np.random.default_rng(seed)
        dtype, place = pick(rng, list(LETTERS)), pick(rng, [NUMPY, TORCH])
        a, b = (sample(rng, place, shape, dtype) for shape in matmul_shapes(rng, 8))
        out = sample(rng, NUMPY, np.shape(a.values @ b.values), dtype, writable=True)
        try:
            g = lb.gemm_args(a.tensor, b.tensor, out.tensor, allow_transposed_out=True)
        except lb.CopyRequiredError:
            infos = [lb.inspect(x.tensor) for x in (a, b, out)]
            assert any(
                len(x.shape) != 2 or x.order == "strided" or x.conjugated or x.negated
                for x in infos
            )
            continue
        accepted += 1
        run_blas(g, a.tensor, b.tensor, out.tensor, dtype)
        assert_right(fetch(out.tensor), np.matmul, [a.values, b.values], dtype)
        out.assert_surroundings_intact()
    assert accepted > 400


def test_row_major_times_column_major():
    g = lb.gemm_args(np.ones((2, 3)), np.ones((3, 4), order="F"))
    assert asdict(g) == {
        **{"swapped": True, "transa": "T", "transb": "N", "m": 4, "n": 2, "k": 3},
        **{"lda": 3, "ldb": 3, "ldc": 4, "batch": 1, "stride_a": 0, "stride_b": 0, "stride_c": 0},
    }


def test_a_conjugate_transpose_is_a_flag():
    z = torch.ones(3, 2, dtype=torch.complex64)
    assert lb.gemm_args(z.mH, z).transb == "C"


@pytest.mark.parametrize(
    ("a", "b", "match"),
    [
        (np.ones((4, 6))[::2, ::2], np.ones((3, 4)), r"use a \(shape \(2, 3\)"),
        (np.ones((2, 3), "f4"), np.ones((3, 4)), "it is float32"),
        (np.ones((2, 1, 3, 4)).swapaxes(2, 3), np.ones((5, 3, 2)), "do not fold"),
    ],
)
def test_where_no_single_call_will_do_the_reason_is_given(a, b, match):
    with pytest.raises(lb.CopyRequiredError, match=match):
        lb.gemm_args(a, b)


def test_the_output_is_guarded():
    with pytest.raises(lb.TransposedOutputError):
        lb.gemm_args(np.ones((2, 3)), np.ones((3, 4)), np.ones((4, 2)).T)
