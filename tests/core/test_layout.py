"""Stride arithmetic, against brute force."""

from itertools import product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from layoutbridge.core import dtypes
from layoutbridge.core.layout import Layout, TensorSpec, leading_dimension
from layoutbridge.core.overlap import overlap, self_overlap


@st.composite
def specs(draw, ranks=(0, 4), smallest=0):
    shape = tuple(draw(st.lists(st.integers(smallest, 4), min_size=ranks[0], max_size=ranks[1])))
    strides = tuple(draw(st.integers(-6, 13)) for _ in shape)
    return TensorSpec(shape, strides, dtypes.named(draw(st.sampled_from(["int8", "int32"]))), "cpu")


def bytes_of(spec, start=0):
    return [
        start + int(np.dot(index, spec.byte_layout.strides)) + byte
        for index in np.ndindex(spec.shape)
        for byte in range(spec.dtype.itemsize)
    ]


@settings(max_examples=500)
@given(specs(ranks=(2, 2), smallest=1))
def test_blas_reads_exactly_the_elements_of_the_view(spec):
    (rows, columns), (down, across) = spec.layout
    cells = list(product(range(rows), range(columns)))
    valid = [
        ld
        for ld in range(rows, max(rows, across) + 1)
        if all(i + j * ld == i * down + j * across for i, j in cells)
    ]
    assert leading_dimension(spec.layout) == min(valid, default=None)


@settings(max_examples=1000)
@given(specs(), specs(), st.integers(-40, 40))
def test_overlap_is_exact(x, y, distance):
    assert overlap(x, y, distance) == bool(set(bytes_of(x)) & set(bytes_of(y, distance)))


@settings(max_examples=1000)
@given(specs())
def test_self_overlap_span_and_contiguity_are_exact(spec):
    cells = bytes_of(spec)
    assert self_overlap(spec) == (len(set(cells)) < len(cells))
    assert spec.span == ((min(cells), max(cells) + 1) if cells else (0, 0))
    assert spec.layout.is_contiguous == (sorted(cells) == list(range(*spec.span)))


def test_an_intricate_overlap_is_left_undecided():
    rng = np.random.default_rng(0)
    x, y = (
        TensorSpec((2,) * 30, tuple(map(int, rng.integers(2**54, 2**55, 30))), dtypes.INT8, "cpu")
        for _ in range(2)
    )
    assert overlap(x, y, 12345) is None
    assert Layout(x.shape, x.strides).is_contiguous is False
