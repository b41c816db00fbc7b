"""Passes over tensors whose lanes lie a few elements apart, as the channels of an image do."""

from functools import partial

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.engines.cpu.simd import passes
from layoutbridge.engines.cpu.simd.steps import Access
from tests.cases import assert_right, pick, random_values

INSTRUCTIONS = pytest.mark.parametrize("instructions", ["avx512", "avx2", "neon"])


@pytest.fixture
def kernels(monkeypatch, small_blocks):
    """The woven kernels that were planned."""
    found, woven = [], passes.woven

    def listed(*arguments):
        pack = woven(*arguments)
        found.extend([pack.kernel] if pack else [])
        return pack

    monkeypatch.setattr(passes, "woven", listed)
    return found


def pixels(rng, shape, dtype):
    """Interleaved channels, of which some may be left out, in either order."""
    *plane, channels = shape
    spare, width = pick(rng, [0, 0, 1]), plane[1] + pick(rng, [0, 3])
    whole = random_values(rng, (plane[0], width, channels + spare), dtype)
    view = whole[:, : plane[1], spare:]
    return view[:, :: pick(rng, [1, 1, -1]), :: pick(rng, [1, 1, -1])]


@INSTRUCTIONS
def test_channels_are_parted_and_joined(plan_for, kernels, instructions):
    plan_for(cores=3, instructions=instructions)
    types = ["bool", "uint8", "bfloat16", "float32", "int64", "complex128"]
    for channels in range(2, 14):
        rng = np.random.default_rng([len(instructions), channels])
        shape = (pick(rng, [1, 9]), pick(rng, [5, 64, 67, 300]), channels)
        image = pixels(rng, shape, types[channels % len(types)])
        planes, again = np.empty((channels, *shape[:2]), image.dtype), np.empty(shape, image.dtype)
        lb.einsum("hwc->chw", image, out=planes, backend="kernel")
        np.testing.assert_array_equal(planes, image.transpose(2, 0, 1))
        lb.einsum("chw->hwc", planes, out=again, backend="kernel")
        np.testing.assert_array_equal(again, image)
    assert {x.target.access for x in kernels} == {Access.ADJACENT, Access.WOVEN}
    assert any(use.step < 0 for x in kernels for use in x.sources)


@INSTRUCTIONS
def test_channels_are_cast_and_scaled_on_the_way(plan_for, kernels, instructions):
    plan_for(cores=2, instructions=instructions)
    casts = [("uint8", "float32"), ("float32", "float16"), ("int16", "int64"), ("f4", "c8")]
    for case, (source, target) in enumerate(casts * 2):
        rng = np.random.default_rng([len(instructions), case])
        image = pixels(rng, (5, 70, 3), source)
        output = pick(rng, ["chw", "hwc"])
        compute = partial(np.einsum, f"hwc->{output}")
        out = np.empty(compute(image).shape, target)
        lb.einsum(f"hwc->{output}", image, out=out, dtype=target, alpha=3, backend="kernel")
        assert_right(out, compute, [image], target, 3)
    assert any(x.scaled == (True,) for x in kernels)


@pytest.mark.parametrize("output", ["chw", "hwc"])
def test_planes_pixels_and_a_number_for_each_channel_are_combined(plan_for, kernels, output):
    plan_for(cores=2, instructions="avx2")
    rng = np.random.default_rng(0)
    image, planes = pixels(rng, (6, 45, 3), "uint8"), random_values(rng, (3, 6, 45), "int16")
    means = random_values(rng, (3,), "int32")
    expected = np.einsum(
        f"hwc->{output}", image + 2 * planes.astype("i4").transpose(1, 2, 0) - means
    )
    out, options = np.empty(expected.shape, "int32"), {"scales": [1, 2, -1], "backend": "kernel"}
    lb.elementwise(f"hwc,chw,c->{output}", image, planes, means, out=out, **options)
    np.testing.assert_array_equal(out, expected)
    assert any(len(x.sources) == 3 for x in kernels)


@pytest.mark.parametrize("shape", [(50, 3), (3, 50)])
@pytest.mark.parametrize("side", ["source", "out"])
def test_woven_conjugates(plan_for, kernels, shape, side):
    plan_for(cores=1, instructions="avx512")
    x = torch.from_numpy(random_values(np.random.default_rng(0), shape, "complex64"))
    out = torch.empty(shape[::-1], dtype=x.dtype)
    x, out = (x.conj(), out) if side == "source" else (x, out.conj())
    lb.einsum("ij->ji", x, out=out, backend="kernel")
    assert torch.equal(out, x.T)
    assert kernels


@pytest.mark.parametrize("shape", [(67, 3), (3, 67)])
def test_no_element_is_added_to_twice_at_an_edge(plan_for, small_blocks, shape):
    plan_for(cores=2, instructions="avx512")
    x, out = np.ones(shape, "float32"), np.ones(shape[::-1], "float32")
    lb.einsum("ij->ji", x, out=out, beta=1, backend="kernel")
    lb.elementwise("ij,ji->ji", x, out, out=out, backend="kernel")
    np.testing.assert_array_equal(out, 3)
