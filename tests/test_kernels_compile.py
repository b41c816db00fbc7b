"""Every kernel compiles for the GPUs that we name, with no GPU present, and seldom has to."""

from contextlib import nullcontext

import numpy as np
import pytest

from layoutbridge.engines.gpu.triton.call import call_of, compile_variant, variant_of
from layoutbridge.problem.problem import Settings
from tests.cases import matmul_shapes, random_strides
from tests.gpu_plans import favouring, schedule_on, spec

# For each kernel, calls whose default plans use it: a form, two operands and a precision.
CALLS = {
    "combine": [
        (None, spec((4096, 4096), "int8", (8192, 2)), spec((4096, 4096), "float16"), "full"),
        (None, spec((4095, 4095), "float16"), spec((4095, 4095), "float16"), "full"),
    ],
    "direct": [(None, spec((10**6, 3, 3), "complex64"), spec((10**6, 3, 3), "complex64"), "full")],
    "tiny_batch": [(None, spec((10**6, 8, 8), "float32"), spec((10**6, 8, 8), "float32"), "full")],
    "tiled": [
        (None, spec((8192, 8192), "float32", (16384, 2)), spec((8192, 8), "float32"), "full"),
        (None, spec((4096, 768), "float16"), spec((768, 50257), "float16", (1, 768)), "full"),
        (None, spec((1024, 1024), "int64"), spec((1024, 1024), "int64"), "full"),
        ("aebd,ce->dcba", spec((72, 72, 72, 72), "float64"), spec((24, 72), "float64"), "full"),
    ],
    "short_k": [
        (None, spec((6000, 24), "float32"), spec((24, 5000), "float32"), "full"),
        (None, spec((50001, 16), "float64"), spec((16, 50000), "float64"), "full"),
    ],
    "split.pieces": [(None, spec((4096, 4096), "float32"), spec((4096, 4096), "float32"), "split")],
}
CALLS["split.kernel"] = CALLS["split.pieces"]


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("kernel", CALLS)
def test_kernels_compile_and_fit(kernel, capability):
    shared = {(8, 0): 163 << 10, (9, 0): 227 << 10}[capability]
    for *call, precision in CALLS[kernel]:
        settings = Settings(precision=precision, backend=None if kernel == "combine" else "kernel")
        with favouring(kernel) if kernel == "short_k" else nullcontext():
            plan = schedule_on(*call, settings=settings, capability=capability, shared_bytes=shared)
        step = next(step for step in plan.steps if getattr(step, "kernel", "").startswith(kernel))
        compiled = compile_variant(variant_of(call_of(step)), capability)
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        assert compiled.metadata.shared <= shared


def attention(length):
    queries = spec((32, 32, 1, 128), "float16", (4096, 128, 4096, 1))
    keys = spec((32, 32, 128, length), "float16", (4096 * length, 128, 1, 4096))
    values = spec((32, 32, length, 128), "float16", (4096 * length, 128, 4096, 1))
    return [(queries, keys), (spec((32, 32, 1, length), "float16"), values)]


@pytest.mark.parametrize("which", [0, 1], ids=["scores", "values"])
def test_a_growing_sequence_compiles_a_handful_of_times(which):
    lengths = [*range(1, 300), *range(2040, 2060)]
    steps = [step for n in lengths for step in schedule_on(None, *attention(n)[which]).steps]
    assert 1 <= len({variant_of(call_of(step)) for step in steps if step.engine == "triton"}) <= 5


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
def test_small_products_compile_nothing(dtype):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        operands = [spec(s, dtype, random_strides(rng, s)[0]) for s in matmul_shapes(rng)]
        plan = schedule_on(None, *operands, has_cutensor=False)
        assert all(step.engine != "triton" for step in plan.steps)
