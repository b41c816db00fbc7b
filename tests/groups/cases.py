"""Random ragged, gathered and listed calls, each judged against the products that it stands for."""

import numpy as np

import layoutbridge as lb
from layoutbridge.core import dtypes
from layoutbridge.testing import assert_groups_close, assert_product_close
from tests.cases import pick, sample
from tests.places import fetch


def random_sizes(rng, total, count):
    """They may leave some of the total over."""
    total = int(rng.integers(total + 1)) if rng.random() < 0.3 else total
    return rng.multinomial(total, rng.dirichlet([pick(rng, [0.1, 1, 10])] * count))


def extent(rng, largest):
    return int(pick(rng, [rng.integers(4), *rng.integers(1, largest + 1, 5), largest // 16 * 16]))


def _integers(rng, places, values):
    if rng.random() < 0.3:
        return values.tolist()
    dtype = pick(
        rng, ["int32", "int64"] if values.max(initial=0) > 127 else ["int8", "uint8", "int32"]
    )
    place = pick(rng, places)
    if rng.random() < 0.3 and place.framework != "jax":
        return place.view(values.astype(dtype).repeat(2), values.shape, (2,), 0)[0]
    return place.put(values.astype(dtype))


def _scalars(rng, dtype):
    """Options that every grouped call takes."""
    chosen = {}
    if rng.random() < 0.25 and dtype.kind != "b":
        chosen["alpha"] = pick(rng, [2, -1, 0, *[0.5 - 2j] * (dtype.kind == "c")])
    if rng.random() < 0.15 and dtype.kind in "fi":
        chosen["activation"] = "relu"
    return chosen


def _output(rng, places, shape, dtype):
    writable = [place for place in places if place.framework != "jax"]
    return sample(rng, pick(rng, writable), shape, dtype, writable=True) if writable else None


def check_groups(rng, places, types, largest=40, call=lambda function: function, **options):
    form = pick(rng, ["rows", "terms", "index"])
    m, k, n = (extent(rng, largest) for _ in range(3))
    count = int(pick(rng, [1, 2, 5, 17]))
    a = sample(rng, pick(rng, places), (m, k), pick(rng, types))
    b_shape, shape = ((k, n), (count, m, n)) if form == "terms" else ((count, k, n), (m, n))
    b = sample(rng, pick(rng, places), b_shape, pick(rng, types))
    if form == "index":
        function, name, values = lb.gather_matmul, "index", rng.integers(count, size=m)
    else:
        function, name = lb.ragged_matmul, "sizes"
        values = random_sizes(rng, k if form == "terms" else m, count)
    dtype = dtypes.promote(*(dtypes.named(x.values.dtype.name) for x in (a, b)))
    judged = _scalars(rng, dtype)
    given, out = {**judged, **options, "dtype": dtype}, None
    if rng.random() < 0.3 and (out := _output(rng, places, shape, dtype)):
        given |= {"out": out.tensor, "allow_transposed_out": True}
        if rng.random() < 0.5:
            given["beta"] = judged["beta"] = 1
            judged["c"] = out.values
    elif rng.random() < 0.15:
        given["c"], judged["c"], *_ = sample(rng, pick(rng, places), shape, dtype)
        given["beta"] = judged["beta"] = 1
    if rng.random() < 0.15:
        given["bias"], judged["bias"], *_ = sample(rng, pick(rng, places), (n,), dtype)
    result = call(function)(a.tensor, b.tensor, _integers(rng, places, values), **given)
    result = out.assert_surroundings_intact() if out else fetch(result)
    assert result.dtype == dtypes.to_numpy(dtype)
    assert_groups_close(result, a.values, b.values, **{name: values}, **judged)


def check_lists(rng, places, types, largest=40, call=lambda function: function, **options):
    if rng.random() < 0.6:
        places, types = [pick(rng, places)], [pick(rng, types)]
    a, b, shapes = [], [], []
    for _ in range(int(pick(rng, [1, 2, 6, 20]))):
        m, k, n = (extent(rng, largest) for _ in range(3))
        batch = (2,) * (rng.random() < 0.03)
        a.append(sample(rng, pick(rng, places), (*batch, m, k), pick(rng, types)))
        b.append(sample(rng, pick(rng, places), (k, n), pick(rng, types)))
        shapes.append((*batch, m, n))
    dtype = dtypes.promote(*(dtypes.named(x.values.dtype.name) for x in a + b))
    judged = _scalars(rng, dtype)
    given, outs = {**judged, **options, "dtype": dtype}, []
    if rng.random() < 0.4 and all(outs := [_output(rng, places, x, dtype) for x in shapes]):
        given |= {"out": [x.tensor for x in outs], "allow_transposed_out": True}
        given["beta"] = judged["beta"] = pick(rng, [0, 1])
    results = call(lb.grouped_matmul)([x.tensor for x in a], [x.tensor for x in b], **given)
    assert len(results) == len(a)
    for i, result in enumerate(results):
        if "out" in given:
            assert result is outs[i].tensor
            result, judged["c"] = outs[i].assert_surroundings_intact(), outs[i].values
        assert_product_close(fetch(result), a[i].values, b[i].values, dtype=dtype, **judged)


def check_symmetric(rng, places, types, largest=40, call=lambda function: function, **options):
    """``x @ x.T`` or ``x @ x.mH`` on the host, in one of its spellings."""
    subscripts = pick(
        rng, [None, None, "ki,kj->ji", "bik,bjk->ibj", "aik,ajk->ij", "iak,jbk->iajb"]
    )
    term = subscripts.partition(",")[0] if subscripts else pick(rng, ["ik", "bik"])
    shape = [int(rng.integers(1, 4 if label in "ab" else largest + 1)) for label in term]
    place = pick(rng, places)
    x, values, *_ = sample(rng, place, shape, pick(rng, types))
    hermitian = place.framework == "torch" and rng.random() < 0.5
    y, other = (x.conj(), values.conj()) if hermitian else (x, values)
    judged = {"alpha": -0.3} if rng.random() < 0.3 else {}
    if subscripts:
        result = fetch(call(lb.einsum)(subscripts, x, y, **judged, **options))
        assert_product_close(result, subscripts, values, other, **judged)
        image = result.transpose((2, 3, 0, 1) if result.ndim == 4 else range(result.ndim)[::-1])
    else:
        given = {**judged, **options}
        if rng.random() < 0.3:
            out = sample(rng, place, (*shape[:-1], shape[-2]), values.dtype, writable=True)
            given |= {"out": out.tensor, "allow_transposed_out": True}
        result = fetch(call(lb.matmul)(x, y.mT, **given))
        assert_product_close(result, values, other.mT, **judged)
        image = result.mT
    assert (result == (image.conj() if hermitian else image)).all(), "it is not exactly symmetric"


def check_bad_groups(place):
    """What a GPU makes of sizes and indices that no host has looked at."""
    for dtype, spoiled in (("float32", np.nan), ("int32", 0)):
        a, b = place.put(np.ones((20, 3), dtype)), place.put(np.ones((10, 3, 2), dtype))
        for position, size in [(9, -1), (0, 21), (3, 15), (2, 2**63 - 1), (8, -(2**63))]:
            sizes = np.full(10, 2)
            sizes[position] = size
            out = sample(np.random.default_rng(0), place, (20, 2), dtype, writable=True)
            lb.ragged_matmul(a, b, place.put(sizes), out.tensor, allow_transposed_out=True)
            wanted = np.where(np.arange(20) < 2 * position, 3, spoiled)
            np.testing.assert_array_equal(out.assert_surroundings_intact().T, [wanted] * 2)
            stack = fetch(lb.ragged_matmul(a.T, a, place.put(sizes)))
            np.testing.assert_array_equal(
                stack[:, 1, 2], np.where(np.arange(10) < position, 2, spoiled)
            )
        index = np.array([0, -1, 9, 10, 2**40] * 4)
        result = fetch(lb.gather_matmul(a, b, place.put(index)))
        np.testing.assert_array_equal(result.T, [[3, spoiled, 3, spoiled, spoiled] * 4] * 2)
