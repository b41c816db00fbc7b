"""Every route on the host is right, on any layout and for any machine.

Blocks are shrunk to a few elements, so that small tensors have edges, partial sums and threads.
"""

from functools import partial

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.core.dtypes import fits_kind, named
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blas import routes as blas_routes
from tests.cases import assert_right, pick, random_values, sample
from tests.places import EXACT, FLOATS, NUMPY, TORCH
from tests.products import check_einsums, check_matmuls, check_product


def contraction(rng):
    """Subscripts with up to two modes in each of the groups batch, m, n and k, and shapes."""
    letters, extents, groups = iter("abcdefgh"), {}, []
    for fewest in (0, 0, 0, 1):
        groups.append([next(letters) for _ in range(rng.integers(fewest, 3))])
    for label in rng.permutation([label for labels in groups for label in labels]):
        room = 300_000 // np.prod([*extents.values(), 1])
        extents[label] = int(max(2, min(pick(rng, [2, 3, 5, 8, 17, 32, 70]), room)))
    batch, m, n, k = groups
    a, b, out = (rng.permutation(batch + x + y) for x, y in ((m, k), (k, n), (m, n)))
    shapes = [tuple(extents[label] for label in term) for term in (a, b)]
    return "{},{}->{}".format(*map("".join, (a, b, out))), shapes


def check_contractions(seed, count, types, **options):
    for case in range(count):
        rng = np.random.default_rng([seed, case])
        check_product(rng, [NUMPY, NUMPY, TORCH], types, *contraction(rng), **options)


@pytest.mark.parametrize("instructions", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize("types", [FLOATS, EXACT[:-1]], ids=["floats", "exact"])
def test_kernels_on_random_contractions(plan_for, small_blocks, instructions, types):
    plan_for(cores=3, instructions=instructions)
    check_contractions(len(instructions + types[0]), 25, types, backend="kernel")


@pytest.mark.parametrize("instructions", ["avx512", "avx2"])
def test_kernels_fuse_epilogues(plan_for, small_blocks, instructions):
    plan_for(cores=3, instructions=instructions)
    types = [*FLOATS, "int8"]
    check_contractions(len(instructions), 30, types, backend="kernel", epilogue=True)


@pytest.mark.parametrize("seed", range(2))
def test_kernels_do_elementwise_calls_as_numpy_does(plan_for, small_blocks, seed):
    plan_for(cores=2, instructions=["avx512", "avx2"][seed])
    for case in range(30):
        rng = np.random.default_rng([seed, case])
        dtype, extents = pick(rng, [*FLOATS, *EXACT]), rng.choice([2, 7, 16, 37], 3)
        terms = [rng.permutation(3)[: rng.integers(2, 4) if i else 3] for i in range(3)]
        terms = terms[: rng.integers(2, 4)]
        tensors = [sample(rng, NUMPY, tuple(extents[x]), dtype).tensor for x in terms]
        labels = ",".join("".join("abc"[i] for i in term) for term in terms)
        ordered = ["max", "min"] * (named(dtype).kind != "c")
        options = {"op": pick(rng, ["add", "multiply", *ordered])}
        options["scales"] = [pick(rng, [1, 1 if dtype == "bool" else 2]) for _ in terms]
        call = partial(lb.elementwise, f"{labels}->abc", *tensors, **options)
        try:
            ours = call(backend="kernel")
        except lb.BackendError:
            assert any(not (x.dtype.isnative and x.flags.aligned) for x in tensors)
            continue
        if named(dtype).kind == "c":
            np.testing.assert_allclose(ours, call(backend="blas"), rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(ours, call(backend="blas"), strict=True)


@pytest.mark.parametrize("types", [FLOATS, EXACT[:-1]], ids=["floats", "exact"])
def test_the_libraries_alone_on_random_subscripts(plan_for, small_blocks, types):
    plan_for(cores=3, has_compiler=False, bfloat16_units="tiles")
    check_einsums(5, 150, [TORCH], types, backend="blas")
    check_contractions(6, 40, types, backend="blas")


def test_kernels_on_random_subscripts_and_matmuls(plan_for):
    plan_for(cores=2)
    check_einsums(1, 40, [NUMPY], ["float32", "complex64", "uint8", "int64"], backend="kernel")
    check_matmuls(2, 30, [NUMPY, TORCH], ["float64", "bool"], backend="kernel")


def test_kernels_read_any_strides_without_a_copy(plan_for, small_blocks):
    plan_for(cores=2)
    check_contractions(3, 20, ["float32"], backend="kernel", copy=False)


@pytest.mark.parametrize("types", [FLOATS, *([x] for x in EXACT), EXACT[:-1]], ids=str)
def test_blocked_blas_on_random_contractions(plan_for, small_blocks, monkeypatch, types):
    plan_for(has_compiler=False)
    monkeypatch.setattr(blas_routes, "gemm_routes", lambda *_: ())
    monkeypatch.setattr(blas_routes, "_FEWEST_BLOCKED", {True: 0, False: 0})
    check_contractions(
        len(types), 60 if types is FLOATS else 12, types, epilogue=True, backend="blas"
    )


def test_batches_spread_over_threads(plan_for, small_blocks, monkeypatch):
    plan_for(cores=3, has_compiler=False)
    monkeypatch.setattr(costs, "SPREAD_SECONDS", 0)
    monkeypatch.setattr(costs, "UNCONTENDED_SECONDS", 0)
    plan = lb.plan(np.ones((9, 2, 3)), np.ones((9, 3, 4)), backend="blas")
    assert "on up to 3 threads" in str(plan)
    check_matmuls(4, 150, [NUMPY, TORCH], [*FLOATS, "int16"], backend="blas")


@pytest.mark.parametrize("seed", range(3))
def test_kernels_copy_and_cast_as_numpy_does(plan_for, small_blocks, seed):
    plan_for(cores=2)
    for case in range(20):
        rng = np.random.default_rng([seed, case])
        source = pick(rng, [*FLOATS, *EXACT])
        wider = [x for x in [*FLOATS, *EXACT] if fits_kind(named(source), named(x))]
        target = pick(rng, [source, pick(rng, wider)])
        x = sample(rng, NUMPY, tuple(rng.choice([2, 7, 16, 37], 3)), source)
        output = "".join(rng.permutation(list("abc")))
        result = lb.einsum(f"abc->{output}", x.tensor, dtype=target, backend="kernel")
        with np.errstate(all="ignore"):
            expected = np.einsum(f"abc->{output}", x.values).astype(target)
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("long", [1500, 1501, 1577])
@pytest.mark.parametrize("flipped", [False, True])
def test_thin_products_are_cut_into_panels(plan_for, long, flipped):
    plan_for(cores=1, instructions="avx512", has_compiler=False, small_gemms=True)
    rng = np.random.default_rng(long)
    a, b = (random_values(rng, (3, rows, 100), "f4") for rows in (8, long))
    a, b = (b, a.mT) if flipped else (a, b.mT)
    assert "=150 " in str(lb.plan(a, b, copy=False, backend="blas"))
    assert_right(lb.matmul(a, b, alpha=2, copy=False), np.matmul, [a, b], "f4", 2)


def test_a_lone_panel_and_the_rest(plan_for, monkeypatch):
    plan_for(cores=1, instructions="avx512", has_compiler=False, small_gemms=True)
    monkeypatch.setattr(blas_routes, "gemm_routes", lambda *_: ())
    rng = np.random.default_rng(0)
    a, b = (random_values(rng, (rows, 100), "f4") for rows in (8, 200))
    assert_right(lb.matmul(a, b.T, backend="blas"), np.matmul, [a, b.T], "f4")


@pytest.mark.parametrize("seed", range(2))
def test_kernels_fitted_from_a_much_larger_representative(
    plan_for, small_blocks, monkeypatch, seed
):
    plan_for(cores=5, instructions=["avx512", "avx2"][seed % 2])
    for name in ("KERNEL_LEAST_BYTES", "KERNEL_LEAST_GAIN_MICROSECONDS"):
        monkeypatch.setattr(costs, name, 0)
    check_contractions(20 + seed, 30, [*FLOATS, "int16"], epilogue=seed % 2 == 0)


@pytest.mark.parametrize("instructions", ["avx512", "avx2"])
def test_short_axes_share_a_vector(plan_for, instructions):
    plan_for(cores=2, instructions=instructions, cache_bytes=1 << 14)
    runs = set()

    def run(*arguments, **options):
        for step in lb.plan(*arguments, **options)._schedule.steps:
            if getattr(step, "bundle", None):
                runs.add(step.tile.out.run)
        return lb.einsum(*arguments, **options)

    for case in range(16):
        rng, letters = np.random.default_rng([len(instructions), case]), iter("abcdefghijklmnopq")
        counts = pick(rng, [0, 0, 4]), 2, 4, 3
        batch, m, n, k = ([next(letters) for _ in range(count)] for count in counts)
        extents = {label: pick(rng, [2, 2, 2, 2, 3, 4]) for label in batch + m + n + k}
        a, b, out = (rng.permutation(batch + x + y) for x, y in ((m, k), (k, n), (m, n)))
        shapes = [tuple(extents[label] for label in term) for term in (a, b)]
        subscripts = "{},{}->{}".format(*map("".join, (a, b, out)))
        options = {"backend": "kernel", "epilogue": case % 4 == 0}
        check_product(rng, [TORCH], [*FLOATS, "int8"], subscripts, shapes, run, **options)
    assert runs >= {0, 1, 2}


@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "ik,kj->ji", "ik,jk->ij", "ikb,kjb->ijb"])
@pytest.mark.parametrize("types", [("f4", "c8"), ("c16", "f4")])
def test_a_real_factor_multiplies_both_parts(plan_for, subscripts, types):
    plan_for(cores=1, instructions="avx512")
    rng, extents = np.random.default_rng(0), {"i": 3, "j": 5, "k": 70, "b": 19}
    terms = zip(subscripts.split("->")[0].split(","), types, strict=True)
    operands = [random_values(rng, [extents[x] for x in term], dtype) for term, dtype in terms]
    result = lb.einsum(subscripts, *operands, backend="kernel")
    assert_right(result, partial(np.einsum, subscripts), operands, np.result_type(*types))


@pytest.mark.parametrize("rows", [2, 3, 4])
def test_a_few_rows_are_interleaved_in_registers(plan_for, rows):
    plan_for(cores=1, instructions="avx512")
    steps = []

    def run(*arguments, **options):
        steps.append(lb.plan(*arguments, **options)._schedule.steps[-1])
        return lb.einsum(*arguments, **options)

    for case, dtype in enumerate(["complex64", "float16", "float64", "int8"]):
        rng, shapes = np.random.default_rng([rows, case]), [(rows, 5), (5, 1024 + case)]
        a, b = (random_values(rng, shape, dtype) for shape in shapes)
        c = random_values(rng, (1024 + case, rows), dtype)
        result = run("ik,kj->ji", a, b, c=c, beta=2, backend="kernel")
        assert_right(result, partial(np.einsum, "ik,kj->ji"), [a, b], dtype, 1, 2, c)
    assert rows in {step.tile.out.step for step in steps}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
@pytest.mark.parametrize("reversed_out", [False, True])
def test_a_reversed_stack_beside_a_torch_tensor(plan_for, dtype, reversed_out):
    plan_for(has_compiler=False, bfloat16_units="tiles")
    a, b, out = random_values(np.random.default_rng(0), (3, 2, 200, 200), dtype)
    options = {"out": out[::-1]} if reversed_out else {"like": "torch"}
    result = lb.matmul(TORCH.put(a).conj(), b[::-1], **options)
    assert_right(result, np.matmul, [a.conj(), b[::-1]], dtype)


@pytest.mark.parametrize("other", ["bool", "int32", "int64", "float32"])
@pytest.mark.parametrize("terms", [2, 4])
def test_a_short_sum_with_truth_values(other, terms):
    truths = np.array([0, 255, 2, 1], "uint8")[:terms].view(bool)
    numbers = np.arange(1, terms + 1).astype(other)
    expected = (truths.view("uint8") != 0) @ numbers
    assert lb.matmul(truths, numbers, backend="kernel") == expected
    assert lb.matmul(numbers, truths, backend="kernel") == expected


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
@pytest.mark.parametrize("subscripts", ["ik,kj->ij", "bik,bjk->bij", "k,ki->i"])
def test_torch_wraps_integers_as_numpy_does(plan_for, subscripts, dtype):
    plan_for(has_compiler=False)
    rng, extents = np.random.default_rng(0), {"b": 3, "i": 900, "j": 7, "k": 150}
    terms = subscripts.partition("->")[0].split(",")
    arrays = [rng.integers(1 << 32, size=[*map(extents.get, x)]).astype(dtype) for x in terms]
    tensors = [TORCH.put(x) for x in arrays]
    result = lb.einsum(subscripts, *tensors).numpy()
    np.testing.assert_array_equal(result, np.einsum(subscripts, *arrays), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("shape", [(60, 330, 25), (460, 150, 6)])
def test_without_kernels_torch_sums_its_own_tensors(plan_for, dtype, shape):
    plan_for(has_compiler=False)
    values = np.random.default_rng(0).integers(9, size=shape).astype(dtype)
    operands = "ijk->ik", TORCH.put(values)
    assert "[torch] sum" in str(lb.plan(*operands))
    np.testing.assert_array_equal(lb.einsum(*operands).numpy(), values.sum(1), strict=True)


def test_torchs_loops_take_thin_products_of_integers(plan_for):
    plan_for(has_compiler=False)
    a, b = (TORCH.put(np.ones(shape, "int32")) for shape in ((3, 200), (200, 5000)))
    assert "[torch] gemm" in str(lb.plan(a, b))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float16, torch.int64])
def test_blocks_of_short_stacks_along_several_axes(dtype):
    a, b = (torch.randint(3, shape) for shape in ((9, 9000, 2, 3), (9000, 9, 3, 2)))
    operands = "bacd,abdc->ad", a.to(dtype), b.to(dtype)
    expected = torch.einsum("bacd,abdc->ad", a, b).to(dtype)
    assert torch.equal(lb.einsum(*operands, backend="blas"), expected)
