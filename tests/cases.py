"""Random tensors in random layouts, and a judge of their products in higher precision."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.testing.model import Product
from layoutbridge.testing.values import type_of
from layoutbridge.testing.verdicts import judge
from tests.places import fetch


def random_values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.3)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        return rng.integers(info.min, info.max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    return np.asarray(
        values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values
    ).astype(dtype)


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_strides(rng, shape, *, negative=True, zero=True):
    """Strides, the offset of the first element, and the size of a buffer that holds them."""
    wildness = pick(rng, [0, 0.1, 0.4])
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else range(len(shape))[::-1]
    steps = [2, 3] + [-1, -2] * negative + [0] * zero
    strides, size = [0] * len(shape), 1
    for axis in order:
        step = pick(rng, steps) if rng.random() < wildness else 1
        strides[axis] = size * step
        size *= max(shape[axis] * abs(step), 1)
        size += int(rng.integers(1, 9)) if rng.random() < wildness and size > 1 else 0
        if shape[axis] == 1:
            strides[axis] = int(rng.integers(-3 * negative, 100))
    margin = pick(rng, [0, 0, 1, 3, 16])
    below = sum((n - 1) * -s for n, s in zip(shape, strides, strict=True) if s < 0 and n)
    return tuple(strides), below + margin, size + 2 * margin


class Sample(NamedTuple):
    tensor: Any
    values: np.ndarray
    base: Any = None
    flat: Any = None
    positions: Any = None

    def assert_surroundings_intact(self):
        """Returns the tensor's present values, which reading its base gives at no more cost."""
        after = fetch(self.base).view(self.flat.dtype).copy()
        values = np.asarray(after[self.positions])
        after[self.positions] = self.flat[self.positions]
        assert after.tobytes() == self.flat.tobytes(), "memory round the tensor was written"
        return values


def positions_of(shape, strides, offset):
    """Where in its buffer each element of a view lies."""
    positions = np.array(offset)
    for extent, stride in zip(shape, strides, strict=True):
        positions = positions[..., None] + np.arange(extent) * stride
    return positions


def sample(rng, place, shape, dtype, *, writable=False, fill=None):
    """``fill(shape, dtype)`` gives the values, if ``rng`` is to draw only the layout."""
    fill = fill or partial(random_values, rng)
    if place.framework == "jax":
        values = fill(shape, dtype)
        return Sample(place.put(values), values)
    strides, offset, size = random_strides(
        rng, shape, negative=place.framework != "torch", zero=not writable
    )
    flat, positions = fill(size, dtype), positions_of(shape, strides, offset)
    tensor, base = place.view(flat, shape, strides, offset)
    values = np.asarray(flat[positions])
    if place.framework == "torch" and not writable and rng.random() < 0.25:
        if flat.dtype.kind == "c":
            tensor, values = tensor.conj(), values.conj()
        elif flat.dtype.kind not in "biu":
            tensor, values = tensor._neg_view(), -values
    return Sample(tensor, values, base, flat, positions)


def random_extent(rng, largest=40):
    return int(
        pick(rng, [1, 1, 2, 3, 5, 8, 16, rng.integers(1, largest), rng.integers(0, largest)])
    )


def matmul_shapes(rng, largest=40):
    m, n, k = (random_extent(rng, largest) for _ in range(3))
    batch = [
        int(pick(rng, [1, 2, 2, 3, 3, 4, 5, 0] if rng.random() < 0.1 else [1, 2, 3]))
        for _ in range(pick(rng, [0, 0, 1, 2, 3]))
    ]
    a, b = (
        [1 if rng.random() < 0.25 else x for x in batch[pick(rng, [0, 0, 0, 1]) :]] for _ in "ab"
    )
    return (
        (k,) if rng.random() < 0.1 else (*a, m, k),
        (k,) if rng.random() < 0.1 else (*b, k, n),
    )


def einsum_case(rng, count=None):
    """Random subscripts, and shapes to go with them."""
    letters = list("abcXYZ"[: rng.integers(2, 7)])
    extents = {x: int(pick(rng, [1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9])) for x in letters}
    if rng.random() < 0.03:
        extents[letters[0]] = 0
    spare = [2, 3] if rng.random() < 0.2 else None
    terms, shapes = [], []
    for _ in range(count or pick(rng, [1, 2, 2, 2, 2, 3, 4])):
        rank = rng.integers(0, min(5, len(letters) + 1))
        labels = list(rng.choice(letters, rank, replace=rng.random() < 0.15))
        own = {x: 1 if rng.random() < 0.07 else extents[x] for x in labels}
        shape = [own[x] for x in labels]
        if spare and rng.random() < 0.7:
            at = rng.integers(len(labels) + 1)
            labels.insert(at, "...")
            shape[at:at] = spare[rng.integers(3) :]
        terms.append(labels)
        shapes.append(tuple(shape))
    subscripts = pick(rng, [",", " , "]).join(map("".join, terms))
    if rng.random() < 0.8:
        used = dict.fromkeys(x for term in terms for x in term)
        kept = [x for x in used if x == "..." or rng.random() < 0.6]
        subscripts += "->" + "".join(rng.permutation(kept))
    return subscripts, shapes


def assert_right(result, compute, values, dtype, alpha=1, beta=0, c=None, *, bias=None, **model):
    """Judge ``alpha * compute(*values) + beta * c``: exactly, or within the rounding bound.

    ``compute`` is NumPy's own function, so the package's reading of subscripts is judged too.
    ``model`` may hold ``activation`` and ``precision``.
    """
    got = fetch(result)
    assert got.dtype == np.dtype(dtype)
    counts = np.asarray(compute(*(np.ones(x.shape) for x in values)))
    dtype = type_of(got.dtype)
    addends = [(beta, c)] * bool(beta) + [(1, bias)] * (bias is not None)
    product = Product(
        compute,
        values,
        counts.shape,
        terms=int(counts.max(initial=0)),
        dtype=dtype,
        work=dtypes.promote(dtype, *(type_of(x.dtype) for x in values)),
        reordered=compute is not np.matmul,
        factors=[alpha] * (alpha != 1),
        addends=addends,
        **model,
    )
    judge(got, product)
