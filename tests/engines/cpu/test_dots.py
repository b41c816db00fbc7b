"""The kernels that hold two terms of a sum in each lane."""

from itertools import product

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.engines.cpu.simd import routes as kernel_routes
from layoutbridge.engines.cpu.simd import tiles
from tests.cases import pick
from tests.places import NUMPY, TORCH
from tests.products import check_product


@pytest.fixture
def dots(plan_for, small_blocks, monkeypatch):
    """Runs a product as dot products wherever they apply, and lists the kernels that did."""
    monkeypatch.setattr(
        kernel_routes,
        "_shapes",
        lambda p, machine: [*tiles.dot_shapes(p, machine)] or [*tiles.shapes_of(p, machine)],
    )

    def run(*arguments, **options):
        steps = lb.plan(*arguments, **options)._schedule.steps
        run.packs += [x for step in steps for x in getattr(step, "packs", ()) if x]
        run.tiles += [step.tile for step in steps if hasattr(step, "tile")]
        return lb.einsum(*arguments, **options)

    run.packs, run.tiles = [], []
    return run


@pytest.mark.parametrize("types", [["bfloat16"], ["int8", "uint8", "int16"]], ids=str)
@pytest.mark.parametrize("instructions", ["avx512", "avx2"])
def test_two_terms_share_a_lane(plan_for, dots, instructions, types):
    plan_for(cores=3, instructions=instructions, bfloat16_units="dots")
    for case in range(25):
        rng = np.random.default_rng([len(instructions), case])
        extents = dict(zip("bijkl", rng.choice([2, 3, 5, 8, 17, 33, 36], 5), strict=True))
        a, b, out = (
            "".join(rng.permutation([*x])) for x in (pick(rng, ["ikl", "bikl"]), "bjkl", "bij")
        )
        shapes = [tuple(int(extents[label]) for label in term) for term in (a, b)]
        options = {"backend": "kernel", "epilogue": case % 4 == 0}
        check_product(rng, [NUMPY, TORCH], types, f"{a},{b}->{out}", shapes, dots, **options)
    kernels = [pack.kernel for pack in dots.packs if pack.kernel.twins]
    assert {x.sources[0].dtype.itemsize // x.twins.itemsize for x in kernels} == {1, 2}


@pytest.mark.parametrize(
    ("types", "facts"),
    [
        (["bfloat16"], {"bfloat16_units": "tiles"}),
        (["int8", "uint8"], {"bfloat16_units": "tiles"}),
        (["int8", "uint8"], {"byte_dots": True}),
    ],
    ids=str,
)
def test_matrix_units_and_bytes_in_any_layout(plan_for, dots, types, facts):
    plan_for(cores=3, instructions="avx512", cache_bytes=1 << 15, **facts)
    for case in range(12):
        rng = np.random.default_rng(case)
        extents = dict(zip("bijk", [2, *rng.choice([9, 16, 33, 50, 70, 131], 3)], strict=True))
        a, b = ("".join(rng.permutation([*x])) for x in (pick(rng, ["ik", "bik"]), "bjk"))
        shapes = [tuple(int(extents[label]) for label in term) for term in (a, b)]
        options = {"backend": "kernel", "epilogue": case % 4 == 0}
        check_product(rng, [NUMPY, TORCH], types, f"{a},{b}->bij", shapes, dots, **options)
    assert any(tile.units or tile.fours for tile in dots.tiles)


@pytest.mark.parametrize("types", [*product(["int8", "uint8"], repeat=2)], ids=str)
@pytest.mark.parametrize("facts", [{"bfloat16_units": "tiles"}, {"byte_dots": True}], ids=str)
def test_four_bytes_of_either_sign_share_a_lane(plan_for, dots, facts, types):
    plan_for(cores=2, instructions="avx512", **facts)
    rng = np.random.default_rng(0)
    for k in (9, 66, 131, 256):
        a, b = (rng.integers(256, size=(37, k)).astype(x) for x in types)
        result = dots("ik,jk->ij", a, b, dtype="int32", backend="kernel")
        np.testing.assert_array_equal(result, np.matmul(a, b.T, dtype="int32"), strict=True)
    assert all(tile.fours for tile in dots.tiles)


@pytest.mark.parametrize("unit", ["dots", "tiles"])
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ki,jk->ij"])
@pytest.mark.parametrize("exponents", [(-130, 100), (100, -130), (-70, -70), (-57, -56)])
def test_dot_products_take_no_number_for_zero(plan_for, dots, subscripts, exponents, unit):
    plan_for(cores=2, instructions="avx512", bfloat16_units=unit)
    for i, j, k in [*np.random.default_rng(0).integers(41, size=(10, 3)), (0, 0, 40)]:
        a, b = np.zeros((2, 41, 41), "bfloat16")
        a[i, k], b[k, j] = (-(2.0**exponent) for exponent in exponents)
        operands = (a, b) if subscripts[0] == "i" else (a.T.copy(), b.T.copy())
        result = dots(subscripts, *operands, dtype="float32", backend="kernel")
        np.testing.assert_array_equal(result, a.astype("f8") @ b.astype("f8"))
    assert all(pack.kernel.twins for pack in dots.packs)


def test_dot_products_of_the_largest_integers_wrap(plan_for, dots):
    plan_for(cores=1, instructions="avx2")
    a = np.random.default_rng(0).choice([-(2**15), 2**15 - 1], (2, 20, 20)).astype("int16")
    result = dots("ik,kj->ij", *a, dtype="int32", backend="kernel")
    np.testing.assert_array_equal(result, np.matmul(*a, dtype="int32"), strict=True)
    assert dots.packs[0].kernel.twins
