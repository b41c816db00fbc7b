"""Operands and an output carved from one buffer, judged by listing their elements."""

from __future__ import annotations

import numpy as np
import torch

import layoutbridge as lb
from layoutbridge.core import dtypes
from layoutbridge.core.layout import TensorSpec
from stress.case import Case, refused
from stress.roles import on_device
from tests.cases import Sample, assert_right, positions_of, random_values
from tests.places import Foreign, fetch


def overlap(case: Case) -> None:
    rng, machine = case.rng, case.machine
    m, k, n = (int(x) for x in rng.integers(1, 5, 3))
    batch = case.pick([(), (), (2,)])
    dtype = dtypes.named(case.pick(["float32", "float64", "complex64"]))
    flat = random_values(rng, 400, dtype)
    base = on_device(case, flat)
    spread = case.pick([10, 60, 200])

    def carve(shape: tuple[int, ...]) -> Sample:
        strides = tuple(case.pick([1, 1, 2, 3, 4, 5, 8, 12, -1, -5, 0]) for _ in shape)
        offset = 50 + int(rng.integers(spread))
        if min(strides) >= 0 and case.chance(0.5):
            tensor = torch.as_strided(base, shape, strides, offset)
        else:
            spec = TensorSpec(shape, strides, dtype, machine.device)
            tensor = Foreign(lb.Tensor(spec, base.data_ptr() + offset * dtype.itemsize, base))
        positions = positions_of(shape, strides, offset)
        return Sample(tensor, flat[positions], base, flat, positions)

    a, b, out = carve((*batch, m, k)), carve((k, n)), carve((*batch, m, n))
    beta, allowed = case.pick([0, 2]), case.chance(0.8)
    cells = set(out.positions.flat)
    shared = len(cells) < out.positions.size or cells & {*a.positions.flat, *b.positions.flat}
    down, across = lb.inspect(out.tensor).strides[-2:]
    transposed = min(m, n) > 1 and abs(down) < abs(across) and not allowed
    options = {"out": out.tensor, "beta": beta, "allow_transposed_out": allowed}
    if shared or transposed:
        with refused(lb.OverlapError if shared else lb.TransposedOutputError):
            lb.matmul(a.tensor, b.tensor, **options)
        assert fetch(base).tobytes() == flat.tobytes(), "a refused call wrote"
        return
    case.ordered(lb.matmul)(a.tensor, b.tensor, **options)
    result = out.assert_surroundings_intact()
    assert_right(result, np.matmul, [a.values, b.values], dtype, 1, beta, out.values)
