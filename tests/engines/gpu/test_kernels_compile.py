"""Every kernel compiles for the GPUs that we name, with no GPU present, and seldom has to."""

from contextlib import nullcontext

import numpy as np
import pytest

from benchmarks.cases import field_cases
from layoutbridge.core.dtypes import named
from layoutbridge.engines import rule_steps
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.model import CudaModel
from layoutbridge.engines.gpu.triton.call import variant_of
from layoutbridge.engines.gpu.triton.compiler import compile_variant
from layoutbridge.planning.schedule import schedule
from layoutbridge.problem.epilogue import ACTIVATIONS
from layoutbridge.problem.problem import pose
from layoutbridge.problem.settings import Settings
from tests.cases import matmul_shapes, random_strides
from tests.gpu_plans import CHAINS, favouring, fusing, kernel_named, schedule_on, spec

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
        step = next(
            step
            for step in plan.steps
            if step.engine.compiles and step.call().kernel.startswith(kernel)
        )
        compiled = compile_variant(variant_of(step.call()), capability)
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
    assert 1 <= len({variant_of(step.call()) for step in steps if step.engine.compiles}) <= 5


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
def test_small_products_compile_nothing(dtype):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        operands = [spec(s, dtype, random_strides(rng, s)[0]) for s in matmul_shapes(rng)]
        plan = schedule_on(None, *operands, has_cutensor=False)
        assert all(not step.engine.compiles for step in plan.steps)


def compiled_steps(plan, capability):
    steps = [step for step in plan.steps if step.engine.compiles]
    assert steps
    return [compile_variant(variant_of(step.call()), capability) for step in steps]


@pytest.mark.parametrize(("capability", "shared"), [((8, 6), 99 << 10), ((10, 0), 227 << 10)])
def test_split_fits_in_shared_memory(capability, shared):
    x, settings = spec((4096, 4096), "float32"), Settings(precision="split", backend="kernel")
    with favouring("split"):
        plan = schedule_on(
            None, x, x, settings=settings, capability=capability, shared_bytes=shared
        )
    assert max(x.metadata.shared for x in compiled_steps(plan, capability)) <= shared


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (9, 0)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_float8_compiles_for_every_card(capability, dtype):
    a, b = spec((512, 512), "float8_e4m3fn"), spec((512, 512), "float8_e5m2")
    settings = Settings(dtype=named(dtype), backend="kernel")
    plan = schedule_on(None, a, b, settings=settings, capability=capability, shared_bytes=99 << 10)
    assert all(x.asm["cubin"] for x in compiled_steps(plan, capability))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_whole_epilogue_is_one_kernel(activation):
    x, row, column = (spec(shape, "float16") for shape in ((4096, 4096), (4096,), (4096, 1)))
    keyed = {"bias": row, "scale_a": column, "scale_b": row}
    problem = pose(None, [x, x], keyed, Settings(activation=activation))
    plan = schedule(problem, CudaModel(CudaDevice()))
    assert len(compiled_steps(plan, (9, 0))) == len(plan.steps) == 1


@pytest.mark.parametrize(("capability", "shared"), [((8, 6), 99 << 10), ((9, 0), 227 << 10)])
@pytest.mark.parametrize(
    ("kernel", "subscripts", "types"),
    [
        ("fused", "ni,ij,nj->n", ["float32"] * 3),
        ("fused", "na,ni,nj->aij", ["float64", "complex128", "complex128"]),
        ("unrolled", "nab,nbc,ndc->nad", ["float64"] * 3),
        ("tiled", "ij,jn->in", ["float32", "complex64"]),
        ("tiled", "aj,nj->an", ["float16", "int8"]),
    ],
)
def test_one_kernel_does_the_work_with_no_copy(kernel, subscripts, types, capability, shared):
    extents = {"n": 1 << 20, "i": 32, "j": 32} | dict.fromkeys("abcd", 3)
    terms = zip(subscripts.split("->")[0].split(","), types, strict=True)
    operands = [spec(tuple(extents[x] for x in term), dtype) for term, dtype in terms]
    device = {"capability": capability, "shared_bytes": shared}
    with fusing(kernel) if kernel in CHAINS else favouring(kernel):
        plan = schedule_on(subscripts, *operands, settings=Settings(backend="kernel"), **device)
    assert kernel_named(plan.steps[0]) == kernel
    assert plan.copied_bytes == 0
    assert plan.scratch_bytes <= 17 << 20
    assert compiled_steps(plan, capability)[0].metadata.shared <= shared


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("ml: low-rank adapter", "misaligned alike"),
        ("ml: int8 weights", "misaligned alike"),
        ("statistics: weighted covariances", "fuse"),
        ("graphics: skinning", "fuse"),
        ("equivariant: tensor product", "in registers"),
        ("quantum: network, fat", "real 2x2 matrix"),
        ("layout: reversed axes", "[triton]"),
    ],
)
def test_default_plans_for_odd_extents_compile(name, phrase):
    (case,) = (case for case in field_cases("cuda", seed=1) if case.name == name)
    plan = schedule_on(case.subscripts, *map(spec, case.shapes, case.dtypes))
    assert phrase in str(plan)
    assert all(x.metadata.shared <= 227 << 10 for x in compiled_steps(plan, (9, 0)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex128"])
def test_a_symmetric_result_takes_half_the_tiles(dtype):
    x, turned = (spec((4096, 4096), dtype, strides) for strides in (None, (1, 4096)))
    problem = pose(None, [x, turned], {}, Settings(backend="kernel"), same_memory=True)
    (step,) = (plan := rule_steps.plan(problem, CudaModel(CudaDevice()))).steps
    tiles = 4096 // step.tile.rows
    assert (kernel_named(step), step.call().programs) == ("triangle", tiles * (tiles + 1) // 2)
    assert compiled_steps(plan, (9, 0))[0].metadata.shared <= 227 << 10
