"""Plan for a described GPU from layouts alone, and steer calls to the kernels' rarer routes."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

from layoutbridge.calls.dispatch import _cache
from layoutbridge.core import dtypes
from layoutbridge.core.layout import TensorSpec, compact_strides
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.model import CudaModel
from layoutbridge.engines.gpu.triton import routes as kernel_routes
from layoutbridge.engines.gpu.triton.short_k.plan import add_short_k
from layoutbridge.planning.modes import group
from layoutbridge.planning.schedule import schedule
from layoutbridge.problem.problem import Settings, pose
from tests.products import check_product

PACKINGS = [(0,), (1,), (0, 1)]


def spec(shape, dtype, strides=None, **fields):
    strides = compact_strides(shape) if strides is None else strides
    return TensorSpec(shape, strides, dtypes.named(dtype), "cuda:0", **fields)


def schedule_on(form, *operands, settings=None, **device):
    problem = pose(form, operands, {}, settings or Settings())
    return schedule(problem, CudaModel(CudaDevice(**device)))


@contextmanager
def favouring(route):
    """Have small products take a route that only large ones would: "short_k" or "packed"."""
    taken = []

    def routes(builder, contraction, device):
        if route == "packed":
            groups, positions = (
                group(contraction.a, contraction.b, contraction.out.strides),
                PACKINGS[len(taken) % 3],
            )
            add = partial(kernel_routes.after_packing, groups=groups, positions=positions)
        else:
            add = partial(kernel_routes.through_kernel, kernel=add_short_k)
        taken.append(add)
        # A device this small makes the sweeps long.
        yield partial(add, contraction=contraction, device=replace(device, multiprocessors=1))

    with (
        patch("layoutbridge.engines.gpu.model.kernel_routes", routes),
        patch.dict(_cache, clear=True),
    ):
        yield
    assert taken


def check_short_sums(route, count, places):
    """Random layouts, options and types on shapes with several partial tiles."""
    with favouring(route):
        for case in range(count):
            rng, dtype = np.random.default_rng(case), ["float32", "float64"][case % 2]
            m, n = (int(x) for x in rng.choice([33, 64, 100, 127, 200, 256], 2))
            k = int(rng.choice([2, 7, 16, 24, 29, 32, 44 if dtype == "float32" else 20]))
            subscripts, shapes = [
                (None, [(m, k), (k, n)]),
                (None, [(2, 1, m, k), (2, 2, k, n)]),
                ("akbl,lckd->dbca", [(m // 8, k // 2, 6, 2), (2, 12, k // 2, n // 8)]),
            ][case // 2 % 3]
            check_product(rng, places, [dtype], subscripts, shapes, backend="kernel")
