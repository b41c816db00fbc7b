"""Each hand-inlined path gives the very bits of the general one."""

from unittest.mock import patch

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.calls import cache, fast
from layoutbridge.calls.entry import route
from layoutbridge.calls.spellings import tensordot_form
from tests.cases import matmul_shapes, pick, sample
from tests.places import CUPY, NUMPY, TORCH, TORCH_GPU, each, fetch

PLACES = [NUMPY, TORCH, TORCH_GPU, CUPY]


def operands(place, count=60):
    for case in range(count):
        rng = np.random.default_rng(case)
        dtype = pick(rng, ["float16", "float32", "complex128", "int32"])
        yield [sample(rng, place, shape, dtype).tensor for shape in matmul_shapes(rng)]


def bits(x):
    x = np.asarray(fetch(x))
    return x.dtype, x.shape, x.tobytes()


@each(PLACES)
def test_a_pair_and_a_lone_launch(place):
    for a, b in operands(place):
        cache.clear()
        with patch.object(fast, "shortened", lambda run, *_: run):
            general = route(None, (a, b), None, {})
        cache.clear()
        route(None, (a, b), None, {})
        assert len(cache.PREPARED) == 1
        with patch.dict(fast.SHORTCUTS, {type(a): None}):
            assert bits(fast.pair(None, a, b)) == bits(general)
        assert len(cache.PREPARED) == 1


@each(PLACES)
def test_a_layer(place):
    for a, b in operands(place, 20):
        like = np.asarray(fetch(lb.matmul(a, b)))
        bias = place.put(np.ones(like.shape[-1:], like.dtype))
        general = route(None, (a, b), None, {"bias": bias})
        assert bits(fast.layer(a, b, bias)) == bits(general)


@each(PLACES)
@pytest.mark.parametrize("backend", [None, "kernel"])
def test_fixed_tensors(place, backend):
    for a, b in operands(place, 12):
        like = fetch(lb.matmul(a, b))
        if np.ndim(like):
            first, second = (place.put(np.ones_like(like)) for _ in range(2))
            plan = lb.plan(a, b, out=first, backend=backend)
            with patch.object(fast, "fixed", lambda *_: None):
                general = plan.bind(a, b, out=first)
            assert bits(plan.bind(a, b, out=second)()) == bits(general())


@each([NUMPY, TORCH])
@pytest.mark.parametrize(
    "axes", [0, 1, 2, (1, 0), ([0], [1]), [(0, 1), (1, 0)], ([-1], [0]), ([], [])]
)
def test_tensordots_axes(place, axes):
    x = place.put(np.ones((2, 2, 2)))
    for arguments in ((axes, None), (2, axes)) * 2:
        assert fast.remembered_tensordot_form(x, x, *arguments) == tensordot_form(x, x, *arguments)
    with pytest.raises(lb.OptionError):
        fast.remembered_tensordot_form(x, x, 1, axes)
