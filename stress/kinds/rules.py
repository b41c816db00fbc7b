"""Each framework's own rules: where its function takes a call, ours gives the same."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np

import layoutbridge as lb
from stress.case import Case
from tests.cases import einsum_case, matmul_shapes
from tests.places import fetch

_TYPES = ["bool", "int8", "uint8", "int32", "int64", "float32", "float64", "complex64"]


def small_integers(case: Case, shape: Any, dtype: str = "float64") -> np.ndarray[Any, Any]:
    """Values whose sums are exact, so that results can be compared for equality."""
    return case.rng.integers(0, 3, shape).astype(dtype)


def framework_rules(case: Case) -> None:
    # CuPy and JAX compile for each new call, and CuPy's rules are NumPy's.
    names = ["jax"] if case.chance(0.03) else ["numpy", "torch"]
    place = case.pick([x for x in case.machine.places if x.framework in names])
    xp = import_module("jax.numpy" if place.framework == "jax" else place.framework)
    if case.chance(0.3):
        name, first, shapes = "matmul", [], matmul_shapes(case.rng, 8)
    else:
        subscripts, shapes = einsum_case(case.rng, case.pick([1, 1, 2, 2, 3]))
        terms, arrow, output = subscripts.partition("->")
        output = output.replace("...", "") if case.chance(0.3) else output
        name, first = "einsum", [terms + arrow + output]
    common = case.pick(_TYPES)
    operands: list[Any] = [
        case.pick([2, 300, -1, 0.5, True])
        if not shape and number and case.chance(0.5)
        else place.put(small_integers(case, shape, case.pick([common] * 4 + [case.pick(_TYPES)])))
        for number, shape in enumerate(shapes)
    ]
    try:
        theirs = getattr(xp, name)(*first, *operands)
        if place.framework == "torch" and 0 in sum(shapes, ()):
            # torch refuses mixed types, also those that its own sums of integers make, but forgets
            # to check them in some empty products.
            getattr(xp, name)(*first, *(_filled(x) for x in operands))
    except (TypeError, ValueError, RuntimeError, OverflowError, AssertionError):
        return
    ours = getattr(lb, name)(*first, *operands)
    story = f"{place} {first} of {[getattr(x, 'dtype', x) for x in operands]}, shapes {shapes}"
    assert type(ours) is type(theirs), story
    if (
        place.framework == "torch"
        and len(operands) > 2
        and len({getattr(x, "dtype", None) for x in operands}) > 1
    ):
        # torch may wrap a product of narrow integers round before it meets a wider operand.
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), story
        return
    np.testing.assert_allclose(fetch(ours), fetch(theirs), 1e-5, err_msg=story, strict=True)


def _filled(x: Any) -> Any:
    return x.new_ones([n or 2 for n in x.shape]) if hasattr(x, "shape") else x


def edge(case: Case) -> None:
    """Scales at the ends of the range, results of one element, and empty chunks."""
    case.pick([_extreme_scales, _one_element, _empty_chunks])(case)


def _extreme_scales(case: Case) -> None:
    place, power = case.pick(case.places()), int(case.rng.integers(15, 19)) * case.pick([1, -1])
    x, scale = place.put(np.full((2, 2), 10.0**power, "float32")), 10.0 ** (-1.4 * power)
    result = fetch(lb.matmul(x, x, scale_a=scale, scale_b=scale))
    np.testing.assert_allclose(result, 2 * (10.0**power * scale) ** 2, 1e-5)


def _one_element(case: Case) -> None:
    place, dtype = case.pick(case.places()), case.pick(["int8", "int16", "int64"])
    a, b = (case.rng.integers(-300, 300, shape, "int32") for shape in ((1, 3), (3, 1)))
    result = lb.matmul(place.put(a), place.put(b), dtype=dtype, activation="relu")
    assert fetch(result) == np.maximum((a @ b).astype(dtype), 0)


def _empty_chunks(case: Case) -> None:
    if case.machine.is_gpu:
        return _one_element(case)
    import dask.array

    def chunked(x: Any) -> Any:
        cuts = (np.sort(case.rng.integers(0, extent + 1, 2)) for extent in x.shape)
        sizes = (np.diff([0, *at, n]).tolist() for at, n in zip(cuts, x.shape, strict=True))
        return dask.array.from_array(x, tuple(map(tuple, sizes)))

    a, b = small_integers(case, (3, 4)), small_integers(case, (4, 2))
    result = lb.matmul(chunked(a), chunked(b)).compute(scheduler="synchronous")
    np.testing.assert_array_equal(result, a @ b)


def long_sum(case: Case) -> None:
    """A million equal float32 terms, which lose a hundredth if they are added one by one."""
    place, width = case.pick(case.places()), case.pick([1, 2, 3])
    length = int(case.rng.integers(800_000, 1_200_000))
    subscripts = case.pick(["ij->j", "ji->j", "ij->", "ij,ij->j", "ij,i->j", "ji,ji->j"])
    shapes = [
        [{"i": length, "j": width}[x] for x in term] for term in subscripts.split("-")[0].split(",")
    ]
    operands = [place.put(np.full(x, 1 if i else 0.1, "float32")) for i, x in enumerate(shapes)]
    exact = 0.1 * length * (width if subscripts.endswith(">") else 1)
    np.testing.assert_allclose(
        fetch(lb.einsum(subscripts, *operands)), exact, 2e-3, err_msg=subscripts
    )


def network(case: Case) -> None:
    """A shuffled ladder of tensors, whose intermediates are small only in a good order."""
    rungs, bond = int(case.rng.integers(2, 14)), int(case.rng.integers(2, 5))
    terms = [
        [3 * rung + side, 3 * rung + 2, 3 * rung + 3 + side]
        for rung in range(rungs)
        for side in (0, 1)
    ]
    values = [case.rng.random((bond,) * 3) for _ in terms]
    state = np.ones((bond, bond))
    for top, bottom in zip(values[::2], values[1::2], strict=True):
        state = np.einsum("ab,arc,brd->cd", state, top, bottom)
    place, order = case.pick(case.places()), case.rng.permutation(len(terms))
    arguments = [x for i in order for x in (place.put(values[i]), terms[i])]
    options = {}
    if rungs < 4 and case.chance(0.5):
        options["optimize"] = [case.rng.permutation(n)[:2] for n in range(len(terms), 1, -1)]
    else:
        assert lb.plan(*arguments, []).scratch_bytes < 1 << 20
    np.testing.assert_allclose(fetch(lb.einsum(*arguments, [], **options)), state.sum(), 1e-10)
