"""einsum speaks all of NumPy's language, on any layout."""

from functools import partial

import numpy as np
import pytest

import layoutbridge as lb
from tests.cases import assert_right, random_values
from tests.places import CUPY, EXACT, FLOATS, GPU, HOST, NUMPY, TORCH, TORCH_GPU, each, fetch
from tests.products import check_einsums

RNG = np.random.default_rng(0)


@each(HOST + GPU)
@pytest.mark.parametrize("dtype", FLOATS)
def test_random_subscripts_and_layouts(place, dtype):
    check_einsums(FLOATS.index(dtype), 15 if place.framework == "jax" else 80, [place], [dtype])


@pytest.mark.parametrize("dtype", EXACT)
def test_random_integer_contractions_on_the_host(dtype):
    check_einsums(EXACT.index(dtype), 60, [NUMPY, TORCH], [dtype])


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ii", [(4, 4)]),
        ("ii->i", [(4, 4)]),
        ("ba", [(2, 3)]),
        ("aB", [(2, 3)]),
        ("ij->", [(2, 3)]),
        (" i j , j k -> k i ", [(2, 3), (3, 4)]),
        ("i,j", [(2,), (3,)]),
        ("ij,ij->ij", [(2, 3), (1, 3)]),
        ("ij,jk", [(2, 1), (3, 4)]),
        ("...ij,j...->...i", [(5, 1, 2, 3), (3, 4)]),
        ("i...i", [(3, 2, 3)]),
        (",->", [(), ()]),
        ("ab,bc,cd,de,ea", [(2, 3), (3, 4), (4, 5), (5, 6), (6, 2)]),
    ],
)
def test_numpys_language(subscripts, shapes):
    values = [random_values(RNG, shape, "f8") for shape in shapes]
    result = lb.einsum(subscripts, *values)
    assert_right(result, partial(np.einsum, subscripts), values, "f8")
    assert not any(np.shares_memory(result, x) for x in values)


def test_numpys_keywords():
    x = np.arange(4.0).reshape(2, 2)
    np.testing.assert_array_equal(lb.einsum("ij,jk", x, x, optimize="greedy"), x @ x)
    np.testing.assert_array_equal(lb.matmul(a=x, b=x.T), x @ x.T)
    np.testing.assert_array_equal(lb.tensordot(a=x, b=x, axes=1), x @ x)


def test_the_interleaved_form():
    a, b = random_values(RNG, (5, 2, 3), "f8"), random_values(RNG, (3, 4), "f8")
    for tail in ([], [[..., 0, 30]]):
        arguments = [a, [..., 30, 1], b, (1, 0), *tail]
        np.testing.assert_allclose(lb.einsum(*arguments), np.einsum(*arguments))
        np.testing.assert_allclose(lb.plan(*arguments)(a, b), np.einsum(*arguments))


@each([NUMPY, TORCH_GPU, CUPY])
def test_scalars_are_operands_on_any_device(place):
    x = place.put(np.arange(3, dtype="f4"))
    for scalar, dtype in ((2, "f8"), (2.0, "f8"), (np.float32(2), "f4"), (2 + 0j, "c16")):
        expected = np.array([0, 6, 12], dtype)
        np.testing.assert_array_equal(
            fetch(lb.einsum(",i->i", scalar, x, alpha=3)), expected, strict=True
        )
    np.testing.assert_array_equal(fetch(lb.plan("i,", x, 1.0)(x, 5.0)), [0, 5, 10])
    assert lb.einsum(",", 2, 3.5) == 7


@pytest.mark.parametrize("axes", [0, 1, 2, ([1, 0], [0, -1]), (-1, 0), [[], []]], ids=str)
def test_tensordot(axes):
    a, b = random_values(RNG, (2, 3, 3), "f8"), random_values(RNG, (3, 3, 2), "f8")
    np.testing.assert_allclose(lb.tensordot(a, b, axes), np.tensordot(a, b, axes))


@pytest.mark.parametrize(
    "axes", [4, -1, ([0], [0, 1]), ([0, 0], [0, 1]), (5, 0), "x", (0, 0)], ids=str
)
def test_tensordot_refuses_bad_axes_and_does_not_broadcast(axes):
    with pytest.raises(lb.ShapeError):
        lb.tensordot(np.ones((1, 3, 3)), np.ones((3, 3, 2)), axes)


@pytest.mark.parametrize(
    ("subscripts", "match"),
    [
        ("ij,j1", "'1'.* position 4"),
        ("ij, j.k", r"'\.'.* position 5"),
        ("ij,jk->i->k", "position 8"),
        ("ij,jk->ii", "second 'i' in the output at position 8"),
        ("ij,jk->iz", "'z', which is in no operand, at position 8"),
        ("...i...,jk", "position 4"),
        ("ij", "name 1 operand.*2 were passed"),
        ("ijk,jk", "operand 0 has 2 axes"),
        ("ij,kj", "'j' has extent 3 in operand 0 .* but 4 in operand 1"),
        ("ii,jk", "'i' has extent 2 in operand 0 .* but 3 in operand 0"),
        ("i" * 100 + ",jk", "limit of 64"),
        ("i," * 100_000, "limit is 65,536"),
    ],
    ids=lambda x: x[:12],
)
def test_bad_subscripts_name_their_fault(subscripts, match):
    with pytest.raises(lb.ShapeError, match=match):
        lb.einsum(subscripts, np.ones((2, 3)), np.ones((3, 4)))


def test_the_operand_limit():
    with pytest.raises(lb.ShapeError, match="limit is 256"):
        lb.einsum(",".join("i" * 257), *[np.ones(2)] * 257)


def test_a_hundred_operands_reuse_the_memory_of_intermediates():
    chain = [np.linalg.qr(RNG.standard_normal((32, 32)))[0] for _ in range(100)]
    arguments = [x for i, matrix in enumerate(chain) for x in (matrix, [i, i + 1])]
    np.testing.assert_allclose(lb.einsum(*arguments), np.linalg.multi_dot(chain), atol=1e-12)
    assert lb.plan(*arguments).scratch_bytes <= 52 * chain[0].nbytes


@each([NUMPY, TORCH_GPU])
def test_half_intermediates_do_not_overflow(place):
    big, small = (place.put(np.full((8, 8), x, "f2")) for x in (256, 2.0**-14))
    assert (fetch(lb.einsum("ij,jk,l->ik", big, big, small[0])) == 256).all()
    assert (fetch(lb.einsum("ij,jk,kl", big, big, small)) == 256).all()


@each([NUMPY, TORCH_GPU, CUPY])
def test_an_output_that_is_also_an_operand(place):
    values, b = random_values(RNG, (5, 4, 4, 4), "f8"), random_values(RNG, (4, 4, 4, 4), "f8")
    base, subscripts = place.put(values), "ijkp,pjkl->ijkl"
    for out in (base[:4], base[1:]):
        with pytest.raises(lb.OverlapError):
            lb.einsum(subscripts, base[:4], place.put(b), out=out, beta=1)
    np.testing.assert_array_equal(fetch(base), values)
    result = lb.einsum(subscripts, base[:4], place.put(b), out=place.put(b), c=base[:4], beta=1)
    assert_right(result, partial(np.einsum, subscripts), [values[:4], b], "f8", 1, 1, values[:4])


@each([NUMPY, TORCH_GPU])
@pytest.mark.parametrize("size", [5, 100])
def test_a_sum_over_a_middle_axis_copies_nothing(place, size):
    values = [
        random_values(RNG, shape, "f4") for shape in ((size, size + 1, size + 2), (size + 1, 24))
    ]
    operands = [place.put(x) for x in values]
    assert lb.plan("ikj,kl->ijl", *operands).copied_bytes == 0
    assert_right(
        lb.einsum("ikj,kl->ijl", *operands), partial(np.einsum, "ikj,kl->ijl"), values, "f4"
    )
