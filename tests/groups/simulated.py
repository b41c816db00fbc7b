"""Run the GPU's grouped kernels in Triton's interpreter, on host memory. See simulated_gpu."""

import os
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

import layoutbridge as lb
from layoutbridge.core import memory
from layoutbridge.engines import registry
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.triton import call as arguments
from layoutbridge.engines.gpu.triton.groups import packing, plan, steps
from layoutbridge.groups import ragged, values
from layoutbridge.planning import schedule
from layoutbridge.planning.groups import table_at
from tests import simulated_gpu
from tests.cases import pick
from tests.described import forget_plans
from tests.gpu_plans import check_packed_groups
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


@contextmanager
def within_tensors():
    """Fail on any load, store or atomic outside a call's tensors and its plan's scratch buffers."""
    from triton.runtime import interpreter

    native, sizes, spans = interpreter._interpreter, [], []

    def watched(function, mask_position):
        def access(*arguments):
            pointers = next(x for x in arguments if isinstance(x, np.ndarray))
            used = pointers[np.broadcast_to(arguments[mask_position], pointers.shape)]
            assert all(any(x in span for span in spans) for x in used.tolist()), "a stray access"
            return function(*arguments)

        return access

    def place(builder, real=schedule.place):
        sizes[:] = builder.scratch
        return real(builder)

    def make_runner(steps, *rest, real=ragged.make_runner):
        reaches = [x.spec.span for x in steps.problem.operands] + [(0, size) for size in sizes]

        def bounded(step, index):
            def run(pointers, *arguments, launch=prepare(step, index).run):  # noqa: B008
                spans[:] = [
                    range(p + x, p + y) for p, (x, y) in zip(pointers, reaches, strict=True)
                ]
                launch(pointers, *arguments)

            return registry.Launch(run)

        with patch.object(registry, "prepare", bounded):
            return real(steps, *rest)

    positions = {"load": 1, "store": 2, "atomic_rmw": 3}
    checked = {name: watched(getattr(native, name), i) for name, i in positions.items()}
    with (
        patch.multiple(native, **checked),
        patch.object(schedule, "place", place),
        patch.object(ragged, "make_runner", make_runner),
    ):
        yield


def check_wild_groups(rng):
    """Each result is right or NaN, whatever the sizes and the index hold."""
    m, k, n, count = (int(x) for x in rng.integers(1, [70, 5, 20, 12]))
    wild = np.array([-1, -(2**63), 2**63 - 1, 2**31, 2**32 + 1, m, m + 1, count])
    dtype = pick(rng, ["int8", "uint8", "int32", "int64", "uint64"])
    sizes, index = (
        np.where(rng.random(x) < 0.15, rng.choice(wild, x), rng.integers(y, size=x)).astype(dtype)
        for x, y in ((count, 2 * m // count + 1), (m, count))
    )
    a, b = np.ones((m, k), "float32"), np.ones((count, k, n), "float32")
    ends = np.cumsum([0, *(x if x >= 0 else 2**64 for x in sizes.tolist())], dtype=object)
    sound = int((ends[1:] <= m).sum())
    rows = np.where(np.arange(m) < ends[sound], k, 0 if sound == count else np.nan)
    for result, wanted in (
        (lb.ragged_matmul(a, b, sizes), rows),
        (lb.ragged_matmul(a.T, a, sizes), np.where(np.arange(count) < sound, sizes, np.nan)),
        (lb.gather_matmul(a, b, index), np.where((index >= 0) & (index < count), k, np.nan)),
    ):
        np.testing.assert_array_equal(result.T, np.broadcast_to(wanted, result.T.shape))


def main(count):
    os.environ["TRITON_INTERPRET"] = "1"
    simulated_gpu.allow_runtime_loop_bounds()
    simulated_gpu.simulate(CudaDevice())
    registry.prepare = prepare
    # The search for a group and the running totals then take several rounds.
    steps.FAN_OUT, steps._BLOCK = 4, 8
    check_values(count, ["float32", "float16", "complex64", "float64", "int32", "complex128"])
    with patch.object(packing, "_REUSE", 4):
        check_packed_groups(TORCH, 20, [(8, 9), (11, 16)])
    # From here on the host does not look at sizes.
    add = plan.add_grouped
    forget_plans()
    with (
        patch.object(values, "on_host", lambda name, x: None),
        patch.object(plan, "add_grouped", lambda b, x: add(b, replace(x, groups_on_host=False))),
        within_tensors(),
    ):
        for seed in range(count):
            check_wild_groups(np.random.default_rng(seed))
        # Offsets now have 64 bits.
        arguments._NARROW_LIMIT = 0
        check_bad_groups(NUMPY)
        stepped = np.array([1, 9, 1], "uint8")[::-2]
        assert lb.ragged_matmul(np.ones((3, 2)), np.ones((2, 2, 1)), stepped).sum() == 4


if __name__ == "__main__":
    main(int(sys.argv[1]))
    print("right")
