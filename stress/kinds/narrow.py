"""8-bit products into wider results, with the scales and the bias that go with them."""

from __future__ import annotations

from typing import Any

import layoutbridge as lb
from layoutbridge.testing import assert_product_close
from stress.case import Case
from tests.cases import sample
from tests.places import fetch


def narrow(case: Case) -> None:
    rng = case.rng
    place = case.pick([x for x in case.machine.places if x.framework in ("numpy", "torch")])
    # Tensor cores take only multiples of 16 as they are.
    m, k, n = (int(x) for x in rng.integers(1, 5, 3) * case.pick([1, 3, 16, 16]))
    exact = case.chance(0.3)
    types = ["int8"] if exact else ["float8_e4m3fn", "float8_e5m2"]
    a, b = (sample(rng, place, shape, case.pick(types)) for shape in ((m, k), (k, n)))
    dtype = "int32" if exact else case.pick(["float16", "bfloat16", "float32"])
    tensors, values = dict[str, Any](dtype=dtype), dict[str, Any](dtype=dtype)
    for name in () if exact else ("scale_a", "scale_b"):
        if case.chance(0.5):
            tensors[name], values[name], *_ = sample(rng, place, case.pick([(), (1,)]), "float32")
        elif case.chance(0.5):
            tensors[name] = values[name] = rng.random()
    if case.chance(0.3):
        tensors["bias"], values["bias"], *_ = sample(rng, place, (n,), dtype)
    result = fetch(lb.matmul(a.tensor, b.tensor, **tensors))
    assert_product_close(result, a.values, b.values, **values)
