"""Run the GPU's grouped kernels in Triton's interpreter, on host memory. See simulated_gpu."""

import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

import layoutbridge as lb
from layoutbridge.core import memory
from layoutbridge.engines import registry
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton import call as arguments
from layoutbridge.engines.gpu.triton.groups import plan, steps
from layoutbridge.groups import values
from layoutbridge.planning.groups import table_at
from tests import simulated_gpu
from tests.described import forget_plans
from tests.groups.cases import check_bad_groups, check_groups, check_lists
from tests.places import NUMPY, TORCH


def prepare(step, index):
    def upload(pointers, scalars, stream):
        source, target = (pointers[x.slot] for x in step.buffers)
        memory.OCTETS[target : target + 8 * step.count] = memory.OCTETS[source:][: 8 * step.count]

    def listed(pointers, scalars, stream):
        table, programs = step.arranged(table_at(*pointers))
        sized = SimpleNamespace(call=lambda: step.call(pointers[1], programs))
        simulated_gpu.interpret(sized)([table.ctypes.data, 0], scalars, stream)

    own = {steps.Upload: upload, steps.ListedTiles: listed}.get(type(step))
    return registry.Launch(own) if own else simulated_gpu.prepare(step, index)


def check_values(count, types):
    for seed in range(count):
        for check in (check_groups, check_groups, check_lists):
            rng = np.random.default_rng([seed, check is check_lists, len(types)])
            check(rng, [NUMPY, TORCH], [types[seed % len(types)]], 40, backend="kernel")
            seed += count


def main(count):
    os.environ["TRITON_INTERPRET"] = "1"
    simulated_gpu.allow_runtime_loop_bounds()
    simulated_gpu.simulate(CudaDevice())
    registry.prepare = prepare
    # The search for a group and the running totals then take several rounds.
    steps.FAN_OUT, steps._BLOCK = 4, 8
    check_values(count, ["float32", "float16", "complex64", "float64", "int32", "complex128"])
    # From here on the host does not look at sizes, and offsets have 64 bits.
    add, arguments._NARROW_LIMIT = plan.add_grouped, 0
    forget_plans()
    with (
        patch.object(values, "on_host", lambda name, x: None),
        patch.object(plan, "add_grouped", lambda b, x: add(b, replace(x, groups_on_host=False))),
    ):
        check_bad_groups(NUMPY)
        a, b = np.ones((3, 2)), np.ones((2, 2, 1))
        assert lb.ragged_matmul(a, b, np.array([1, 9, 1], "uint8")[::-2]).tolist() == [
            [2],
            [2],
            [0],
        ]


if __name__ == "__main__":
    main(int(sys.argv[1]))
    print("right")
