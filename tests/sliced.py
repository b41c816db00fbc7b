"""Random calls under limits on memory that they do not meet whole."""

import re

import numpy as np

import layoutbridge as lb
from tests.cases import einsum_case, matmul_shapes, pick
from tests.products import check_product


def least_limit(*arguments, **options):
    try:
        return lb.plan(*arguments, memory_limit=0, **options).scratch_bytes
    except lb.OutOfMemoryError as error:
        return int(re.search(r"memory_limit=(\d+)", str(error))[1])


def check_sliced(seed, count, places, type_names, **options):
    """Returns how many of the calls were sliced."""
    sliced = []
    for case in range(count):
        rng = np.random.default_rng([seed, case])

        def run(*arguments, rng=rng, **given):
            least, whole = least_limit(*arguments, **given), lb.plan(*arguments, **given)
            limit = least + pick(rng, [0.02, 0.2, 0.7]) * max(whole.scratch_bytes - least, 0)
            plan = lb.plan(*arguments, memory_limit=limit, **given)
            assert plan.scratch_bytes <= limit
            sliced.append("slices" in str(plan))
            function = lb.einsum if isinstance(arguments[0], str) else lb.matmul
            return function(*arguments, memory_limit=limit, **given)

        if rng.random() < 0.3:
            form = None, matmul_shapes(rng)
        else:
            subscripts, shapes = einsum_case(rng, pick(rng, [1, 2, 3, 3, 4, 5]))
            form = subscripts, [tuple({2: 6, 4: 11}.get(n, n) for n in shape) for shape in shapes]
        check_product(rng, places, type_names, *form, run, epilogue=True, **options)
    return sum(sliced)
