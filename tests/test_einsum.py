"""einsum speaks all of NumPy's language, on any layout."""

import pytest

from tests.places import EXACT, FLOATS, GPU, HOST, NUMPY, TORCH, each
from tests.products import check_einsums


@each(HOST + GPU)
@pytest.mark.parametrize("dtype", FLOATS)
def test_random_subscripts_and_layouts(place, dtype):
    check_einsums(FLOATS.index(dtype), 15 if place.framework == "jax" else 80, [place], [dtype])


@pytest.mark.parametrize("dtype", EXACT)
def test_random_integer_contractions_on_the_host(dtype):
    check_einsums(EXACT.index(dtype), 60, [NUMPY, TORCH], [dtype])
