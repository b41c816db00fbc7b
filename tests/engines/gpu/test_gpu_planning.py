"""The GPU's decisions, checked without one."""

import gc
import weakref

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.core import dtypes
from layoutbridge.engines import rule_steps
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.engines.gpu.cublas.transform import Transform
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.model import CudaModel
from layoutbridge.engines.gpu.triton.call import Indexing
from layoutbridge.planning.schedule import schedule
from layoutbridge.problem.problem import pose
from layoutbridge.problem.settings import Factor, Settings
from tests.described import planning_for
from tests.gpu_plans import CHAINS, KERNEL_NAMES, kernel_named, schedule_on, spec
from tests.test_package import python


@pytest.mark.parametrize(
    ("machine", "count"),
    [
        ("cublas alone", 100),
        ("old cublas", 100),
        ("cutensor", 60),
        ("no triton", 150),
        ("kernel", 30),
        *((name, 8) for name in KERNEL_NAMES),
        *((name, 8) for name in CHAINS),
        ("triangle", 8),
        ("rearranged", 18),
    ],
)
def test_gpu_plans_compute_the_right_values(machine, count):
    assert python("-m", "tests.simulated_gpu", machine, str(count)).strip() == "right"


def test_attention_heads_are_one_call_on_a_pointer_array():
    queries = spec((16, 16, 512, 64), "float16", (2**19, 64, 1024, 1))
    keys = spec((16, 16, 64, 512), "float16", (2**19, 64, 1, 1024))
    (step,) = schedule_on(None, queries, keys, has_triton=False).steps
    assert (step.pointer_array, step.arguments.lda) == (True, 1024)


def test_a_broadcast_axis_folds_into_the_matrix():
    queries, keys = spec((16, 8, 4, 1, 128), "float16"), spec((16, 8, 1, 128, 4096), "float16")
    (step,) = schedule_on(None, queries, keys, has_triton=False).steps
    assert (step.arguments.n, step.arguments.batch) == (4, 128)


@pytest.mark.parametrize("result", ["ycbz", "bz"])
def test_no_transform_has_a_batch_between_equal_layouts(result):
    x = spec((7, 2, 4, 5), "complex128", conjugated=True)
    plan = schedule_on(f"ybcz->{result}", x, has_triton=False, has_cutensor=False)
    copies = [step.axes[-3:-1] for step in plan.steps if isinstance(step, Transform)]
    assert len(copies) >= 2
    for batch, columns in copies:
        assert batch.extent == 1 or len({*batch.strides}) + len({*columns.strides}) > 2


@pytest.mark.parametrize(("dtype", "tables"), [("complex64", True), ("float32", False)])
def test_complex_sliding_windows_go_through_a_pointer_array(dtype, tables):
    operands = spec((4, 3, 3), dtype, (1, 7, 1)), spec((4, 3, 3), dtype)
    (step,) = rule_steps.plan(pose(None, operands, {}, Settings()), CudaModel(CudaDevice())).steps
    assert step.pointer_array == tables


@pytest.mark.parametrize(("has_cutensor", "backend"), [(True, "cutensor"), (False, "kernel")])
def test_work_that_cublas_has_refused_goes_elsewhere(has_cutensor, backend):
    problem = pose(None, [spec((8, 8), "float32")] * 2, {}, Settings())
    model = CudaModel(CudaDevice(has_cutensor=has_cutensor))
    assert rule_steps.plan(problem, model.without("cublas", "No algorithm.")).backend == backend


def test_odd_half_matrices_are_padded_only_when_that_pays():
    small, large = (schedule_on(None, *[spec((n, n), "float16")] * 2) for n in (63, 4095))
    assert small.copied_bytes == 0
    assert "m=4096 n=4096 k=4095" in str(large)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("a,ab->ba", [(2000,), (2000, 7000)]),
        ("ab,ab->ab", [(1000, 300), (1000, 300)]),
        ("b,ab->ba", [(40,), (400_000, 40)]),
    ],
)
def test_large_products_with_no_sum_are_one_pass(subscripts, shapes):
    plan = schedule_on(subscripts, *[spec(shape, "float16") for shape in shapes])
    assert (plan.backend, len(plan.steps)) == ("kernel", 1)


def test_long_rows_of_a_copy_fill_whole_lines():
    plan = schedule_on(None, *[spec((3075, 3075), "float16")] * 2)
    assert "lda=3136 ldb=3136 ldc=3136" in str(plan)


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_dense_products_stay_on_cublas(dtype):
    plan = schedule_on(None, *[spec((4096, 4096), dtype)] * 2)
    assert (plan.backend, len(plan.steps)) == ("cublas", 1)


@pytest.mark.parametrize(
    ("device", "backend"),
    [({}, "kernel"), ({"slow_float64": True}, "cublas"), ({"capability": (8, 9)}, "cublas")],
)
def test_dense_float32_leaves_cublas_only_for_fast_float64_cores(device, backend):
    plan = schedule_on(None, *[spec((4096, 4096), "float32")] * 2, **device)
    assert (plan.backend, len(plan.steps)) == (backend, 1)


@pytest.mark.parametrize(("n", "p"), [(128, 64), (136, 63), (125, 77)])
def test_a_weighted_half_product_is_fused_whatever_its_widths(n, p):
    shapes = (68, 294, 24, n), (68, 24, 294), (68, 294, 24, p)
    (step,) = schedule_on("clhn,chl,clhp->chpn", *(spec(x, "bfloat16") for x in shapes)).steps
    assert kernel_named(step) == "fused"


def test_a_short_sum_copies_only_the_operand_that_it_sweeps():
    x = spec((20, 24, 20, 24), "float32")
    copy, product = schedule_on("bgfd,caeg->fedcba", x, x).steps
    assert (copy.inputs[0].slot, copy.copied_bytes, kernel_named(product)) == (
        0,
        x.nbytes,
        "short_k",
    )


@pytest.mark.parametrize("value", [1, 2, 3, 7, 24, 641, 2**16, 2**16 + 1, 2**30 + 1, 2**31 - 2**20])
def test_a_multiplication_and_a_shift_divide_exactly(value):
    indexing = Indexing([], (), [1, 1])
    _, multiplier, shift = (x.value for x in indexing.divisor(value))
    last = (2**31 - 1) // value * value
    assert multiplier < 2**32
    for index in (0, value - 1, value, last - 1, last, 2**31 - 1):
        assert 2 * index * multiplier >> 32 + shift == index // value


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
def test_planning_leaves_no_cycle_that_holds_the_callers_tensors(dtype):
    def caller():
        tensor = np.ones(1)
        schedule_on(None, *[spec((4095, 4095), dtype, (8190, 2))] * 2)
        lb.matmul(np.ones((5, 38), dtype)[:, ::2], np.ones((19, 3), dtype))
        return weakref.ref(tensor)

    caller()
    with planning_for(HostModel()):
        gc.disable()
        try:
            assert caller()() is None
        finally:
            gc.enable()


@pytest.mark.parametrize("count", [2, 3])
def test_cutensor_reads_only_its_last_input_from_memory_that_may_be_out(count):
    x, settings = spec((8, 8), "float32"), Settings((Factor.ONE,) * count, op="add")
    form, model = ",".join(["ab"] * count) + "->ab", CudaModel(CudaDevice(has_triton=False))
    assert len(schedule(pose(form, [x] * count, {}, settings), model).steps) == 1
    *moves, last = schedule(pose(form, [x] * count, {"out": x}, settings), model).steps
    assert len(moves) == count - 1
    assert [x.may_be_out for x in last.inputs] == [False] * (count - 1) + [True]


def test_capability_12_gets_no_batch_whose_matrices_overlap():
    a, b = spec((4, 8, 5), "float32", (80, 1, 16)), spec((5, 6), "float32")
    device = {"capability": (12, 0), "has_cutensor": False, "has_triton": False}
    (step,) = schedule_on(None, a, b, settings=Settings(copy=False), **device).steps
    assert step.pointer_array
    overlapping = spec((4, 8, 5), "float32", (5, 20, 1)), spec((4, 5, 6), "float32")
    (step,) = schedule_on(None, *overlapping, settings=Settings(copy=False), **device).steps
    assert step.pointer_array


def test_without_triton_only_the_integer_products_that_cublas_lacks_fail():
    x = spec((64, 64), "int8")
    transposed, wide = x._replace(strides=(1, 64)), Settings(dtype=dtypes.INT32)
    assert schedule_on(None, x, transposed, settings=wide, has_triton=False).backend == "cublas"
    with pytest.raises(lb.BackendError, match="Triton"):
        schedule_on(None, x, x, has_triton=False)


@pytest.mark.parametrize(
    ("k", "backend"), [(53_701, "kernel"), (53_712, "kernel"), (2**16, "cublas")]
)
def test_a_long_half_sum_leaves_cublas_unless_it_splits_evenly(k, backend):
    problem = pose(
        None, [spec((96, k), "bfloat16", (1, 96)), spec((k, 1000), "bfloat16")], {}, Settings()
    )
    assert rule_steps.plan(problem, CudaModel(CudaDevice())).backend == backend


@pytest.mark.parametrize("has_triton", [True, False])
def test_cublas_widens_no_misaligned_half_vector(has_triton):
    shapes = (48, 20_001), (20_001,), (48,)
    plan = schedule_on("ik,k,i->", *[spec(x, "float16") for x in shapes], has_triton=has_triton)
    reads = {
        step.product.a.dtype
        for step in plan.steps
        if step.engine.name == "cublas" and hasattr(step, "arguments")
    }
    assert reads == {"float32"}


def test_a_transform_that_rounds_to_half_does_not_scale():
    settings = Settings(
        factors=(Factor.REAL, Factor.ZERO), dtype=dtypes.FLOAT16, casting="same_kind"
    )
    x = spec((40, 40), "float32")
    steps = schedule_on("ij->ji", x, settings=settings, has_triton=False).steps
    assert [(x.out.dtype, x.scales[0].position) for x in steps] == [("float32", 1), ("float16", 0)]


def test_the_largest_input_decides_how_an_elementwise_tile_lies():
    turned = spec((32, 24, 42_297), "float32", (1, 32, 768))
    (step,) = schedule_on("c,acb->cab", spec((24,), "float32"), turned).steps
    assert step.sides.turned == (False, True)
    assert step.sides.down[-1].strides[1] == 1
