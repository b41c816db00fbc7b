"""Print the plans of seeded random problems for several described machines.

A change that only moves code must leave the output as it was:

    python -m stress.replay > before.txt    # and again after the change
"""

import argparse

import numpy as np

import layoutbridge as lb
from layoutbridge.core import dtypes
from layoutbridge.core.layout import TensorSpec, compact_strides
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.model import CudaModel
from layoutbridge.planning.schedule import schedule
from layoutbridge.problem.problem import pose
from layoutbridge.problem.settings import Factor, Settings
from tests.cases import einsum_case, matmul_shapes, pick, random_strides
from tests.places import FLOATS

MODELS = {
    "two cores, AVX-512": HostModel(Machine(2, "avx512", True)),
    "sixteen cores, AVX2": HostModel(Machine(16, "avx2", True)),
    "eight cores, no kernels": HostModel(Machine(8, "neon", False)),
    "Hopper": CudaModel(CudaDevice()),
    "Ampere": CudaModel(CudaDevice((8, 0), 108, 163 << 10)),
    "cuBLAS alone": CudaModel(CudaDevice((12, 0), has_cutensor=False, has_triton=False)),
}


def random_problem(rng, device):
    form, shapes = (None, matmul_shapes(rng)) if rng.random() < 0.5 else einsum_case(rng)
    growth = pick(rng, [1, 4, 12, 40]) if form is None else pick(rng, [1, 3, 8])
    grown = {n: n * growth + int(rng.integers(growth)) * pick(rng, [0, 1]) for n in range(4, 41)}
    dtype = pick(rng, [*FLOATS, "float16", "float32", "float32", "int8", "int32"])

    def spec(shape):
        strides = random_strides(rng, shape)[0] if rng.random() < 0.6 else compact_strides(shape)
        name = dtype if rng.random() < 0.93 else pick(rng, FLOATS)
        return TensorSpec(tuple(shape), strides, dtypes.named(name), device)

    operands = [spec([grown.get(n, n) for n in shape]) for shape in shapes]
    settings = Settings(
        copy=rng.random() < 0.9,
        precision=pick(rng, ["full"] * 8 + ["tf32", "split"]),
        reused=rng.random() < 0.1,
    )
    shape, keyed = pose(form, operands, {}, settings).out.shape, {}
    if rng.random() < 0.15:
        keyed["c"], settings = spec(shape), settings._replace(factors=(Factor.INTEGER,) * 2)
    if rng.random() < 0.1:
        keyed["bias"] = spec(shape[-1:])
    return pose(form, operands, keyed, settings)


def main():
    parser = argparse.ArgumentParser(prog="python -m stress.replay", description=__doc__)
    parser.add_argument("--problems", type=int, default=600, help="for each machine")
    count = parser.parse_args().problems
    for name, model in MODELS.items():
        device = "cpu" if isinstance(model, HostModel) else "cuda:0"
        for seed in range(count):
            print(f"\n{name}, problem {seed}")
            try:
                plan = schedule(random_problem(np.random.default_rng(seed), device), model)
            except lb.LayoutBridgeError as error:
                print(type(error).__name__)
            else:
                print(plan, *(f"{step.seconds:.4g}" for step in plan.steps))


if __name__ == "__main__":
    main()
