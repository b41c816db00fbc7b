"""Products that a rule decides: right on any layout, true to their plans, equal on every path."""

import numpy as np
import pytest
import torch

import layoutbridge as lb
from layoutbridge.calls import cache
from layoutbridge.calls.by_rule.prepared import ByRule
from layoutbridge.calls.by_rule.staged import StagedCall
from layoutbridge.calls.options import read_options
from layoutbridge.calls.preparing import schedule_for
from layoutbridge.calls.reading import read
from layoutbridge.calls.runners import make_runner
from layoutbridge.testing import assert_product_close
from tests.cases import einsum_case, pick, sample
from tests.places import CUPY, JAX, NUMPY, TORCH, TORCH_GPU, each, fetch


def network(rng):
    """Subscripts in which each label stands twice or thrice, and shapes."""
    count = pick(rng, [2, 2, 2, 3, 4])
    terms = [[] for _ in range(count + 1)]
    extents = {
        label: int(pick(rng, [1, 2, 3, 5, 8, 8, 16, 19])) for label in "abcdef"[: rng.integers(7)]
    }
    for label in extents:
        for i in rng.permutation(count + 1)[: pick(rng, [2, 2, 2, 3])]:
            terms[i].insert(rng.integers(len(terms[i]) + 1), label)
    *inputs, output = map("".join, terms)
    shapes = [tuple(map(extents.get, term)) for term in inputs]
    if rng.random() < 0.3:
        broadcast = [x in output and x in inputs[1] for x in inputs[0]]
        shapes[0] = tuple(1 if one else n for n, one in zip(shapes[0], broadcast, strict=True))
    return f"{','.join(inputs)}->{output}", shapes


def by_its_steps(form, operands, options):
    """The general runner on the steps that the plan prints."""
    request = read_options(options, False)
    reading = read(form, operands, None, request)
    run, _ = make_runner(schedule_for(reading), reading.adapters, reading.result)
    return run(reading.tensors, reading.addresses, reading.keepalive, request.scalars, None)


@each([NUMPY, TORCH, TORCH_GPU, CUPY])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_random_networks(place, dtype):
    served = 0
    for case in range(150):
        rng = np.random.default_rng(case)
        form, shapes = network(rng)
        drawn = [sample(rng, place, shape, dtype) for shape in shapes]
        operands, values = [x.tensor for x in drawn], [x.values for x in drawn]
        options = expected = {"alpha": -1.5} if case % 3 == 0 else {}
        if case % 4 == 0 and (last := np.einsum(form, *values).shape[-1:]):
            bias = np.arange(*last).astype(dtype)
            options, expected = options | {"bias": place.put(bias)}, options | {"bias": bias}
        cache.clear()
        with lb.trace(quiet=True) as calls:
            result = fetch(lb.einsum(form, *operands, **options))
        assert_product_close(result, form, *values, **expected)
        plan = lb.plan(form, *operands, **options)
        assert str(calls[0].plan) == str(plan)
        extras = {"bias": options["bias"]} if "bias" in options else {}
        for again in (lb.einsum(form, *operands, **options), plan(*operands, **extras)):
            assert fetch(again).tobytes() == result.tobytes()
        if any(isinstance(x, ByRule) for x in cache.PREPARED.values()):
            served += 1
            assert_product_close(
                fetch(by_its_steps(form, operands, options)), form, *values, **expected
            )
    assert served > 20 or (dtype == "float16" and place.device == "cpu")


@each([NUMPY, TORCH, JAX])
def test_small_work_with_casts_diagonals_and_lone_sums(place):
    served = 0
    for case in range(250):
        rng = np.random.default_rng(case)
        form, shapes = einsum_case(rng)
        types = [
            pick(rng, ["float16", "bfloat16", "float32", "float64", "complex64"]) for _ in "ab"
        ]
        drawn = [sample(rng, place, shape, pick(rng, types)) for shape in shapes]
        operands, values = [x.tensor for x in drawn], [x.values for x in drawn]
        options, added = pick(rng, [{}, {}, {"dtype": "complex64"}, {"alpha": -1.5}]), {}
        if case % 2 and "complex64" not in (*types, *options.values()):
            options["activation"] = pick(rng, [None, "relu", "gelu"])
            shape = np.einsum(form, *[np.ones(x.shape) for x in values]).shape
            for name in rng.permutation(["c", "bias"])[: rng.integers(3)]:
                added[str(name)] = sample(rng, place, shape[rng.integers(3) :], pick(rng, types))
            options |= {"beta": pick(rng, [1, 0.5])} if "c" in added else {}
        extras = {name: x.tensor for name, x in added.items()}
        expected = options | {name: x.values for name, x in added.items()}
        options |= extras
        cache.clear()
        with lb.trace(quiet=True) as calls:
            result = fetch(lb.einsum(form, *operands, **options))
        if any(isinstance(x, StagedCall) for x in cache.PREPARED.values()):
            served += 1
            plan = lb.plan(form, *operands, **options)
            assert "by rule" in str(calls[0].plan)
            for each_way in (result, fetch(by_its_steps(form, operands, options))):
                assert_product_close(each_way, form, *values, **expected | {"dtype": result.dtype})
            if place is not JAX:
                assert str(calls[0].plan) == str(plan)
                assert fetch(plan(*operands, **extras)).tobytes() == result.tobytes()
    assert served > 20


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", ["ab->a", "ab->", "adb->d", "ab->ba", "ab,b->a", "ac,cb->ab"])
def test_torch_casts_its_small_half_tensors_as_the_plan_says(form, dtype):
    extents, rng = {"a": 8, "b": 1030, "c": 2, "d": 3}, np.random.default_rng(0)
    shapes = [[extents[x] for x in term] for term in form.split("->")[0].split(",")]
    operands = [torch.from_numpy(rng.standard_normal(x[::-1]).T).to(dtype) for x in shapes]
    with torch.profiler.profile() as profile:
        result = fetch(lb.einsum(form, *operands))
    plan = str(lb.plan(form, *operands))
    copies = [x for x in profile.events() if x.name == "aten::copy_"]
    assert "by rule" in plan
    assert len(copies) == plan.count("[torch] copy") + plan.count("[torch] write")
    assert copies or (dtype == torch.bfloat16 and "sum" in plan)
    for each_way in (result, fetch(by_its_steps(form, operands, {}))):
        assert_product_close(each_way, form, *map(fetch, operands))


@each([NUMPY, TORCH])
def test_small_new_shapes_need_no_search(place):
    rng = np.random.default_rng(0)
    x, p, v, points = (
        place.put(rng.standard_normal(shape))
        for shape in ((9, 20), (2, 3, 5, 7), (2, 7, 3, 4), (900, 3))
    )
    for form, operands in [
        ("bhqk,bkhd->bqhd", (p, v)),
        ("ij,ij->i", (points, points + 1)),
        (None, (x.T, x)),
    ]:
        arguments = (form, *operands) if form else operands
        cache.clear()
        result = (lb.einsum if form else lb.matmul)(*arguments)
        assert all(isinstance(x, ByRule) for x in cache.PREPARED.values())
        assert lb.plan(*arguments).copied_bytes == 0
        assert_product_close(result, *arguments)
        assert fetch(by_its_steps(form, operands, {})).tobytes() == fetch(result).tobytes()


@each([NUMPY, TORCH])
def test_a_new_out_needs_no_search_and_is_still_guarded(place):
    memory, b = place.put(np.arange(200.0)), place.put(np.arange(16.0).reshape(4, 4))
    a, expected = memory[40:60].reshape(5, 4), np.arange(40, 60).reshape(5, 4) @ fetch(b)
    cache.clear()
    for start in (20, 22, 40, 58, 60):
        out = memory[start : start + 20].reshape(5, 4)
        if start in (20, 60):
            with lb.trace(quiet=True) as calls:
                assert lb.matmul(a, b, out) is out
            np.testing.assert_array_equal(fetch(out), expected)
            assert str(calls[0].plan) == str(lb.plan(a, b, out=out))
        else:
            with pytest.raises(lb.OverlapError):
                lb.matmul(a, b, out)
    assert [isinstance(x, ByRule) for x in cache.PREPARED.values()] == [True]
    with pytest.raises(lb.ShapeError):
        lb.matmul(a, b, out.reshape(4, 5))


@each([NUMPY, TORCH, TORCH_GPU, CUPY])
def test_grouped_queries_need_no_search(place):
    queries, keys = (place.put(np.ones(shape)) for shape in ((2, 3, 4, 1, 8), (2, 3, 1, 8, 9)))
    assert "by rule" in str(lb.plan(queries, keys))
    np.testing.assert_array_equal(fetch(lb.matmul(queries, keys)), np.full((2, 3, 4, 1, 9), 8))
    with pytest.raises(lb.ShapeError):
        lb.matmul(queries[..., :1], keys)


@each([NUMPY, TORCH, TORCH_GPU, CUPY])
@pytest.mark.parametrize("stack", [(50,), (4, 9)])
def test_a_matrix_times_a_stack_of_columns_is_one_gemm(place, stack):
    rng = np.random.default_rng(0)
    a, b = (place.put(rng.random(shape)) for shape in ((3, 6), (*stack, 6, 1)))
    plan = lb.plan(a, b)
    assert (plan.copied_bytes, "batch" in str(plan)) == (0, False)
    for result in (lb.matmul(a, b), plan(a, b), by_its_steps(None, (a, b), {})):
        assert_product_close(result, a, b)
    for bias in (place.put(rng.random(shape)) for shape in ((1,), (3, 1))):
        assert_product_close(lb.matmul(a, b, bias=bias), a, b, bias=bias)
    with pytest.raises(lb.ShapeError):
        lb.matmul(a, b, bias=place.put(np.ones((2, 1))))


@each([NUMPY, TORCH, TORCH_GPU, CUPY])
def test_a_copy_is_reported_and_can_be_forbidden(place):
    a, b = (place.put(np.ones(shape)) for shape in ((4, 5, 6), (2, 5, 3)))
    assert lb.plan("ijk,njl->iknl", a, b).copied_bytes == (4 * 5 * 6 + 2 * 5 * 3) * 8
    assert lb.plan("ijk,njl->iknl", a, b, copy=False).copied_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [64, 100, 129])
def test_attention_over_a_growing_cache_copies_nothing(dtype, width):
    store = torch.randint(-2, 3, (16, 1100, 16, width), device="cuda").to(dtype)
    side = torch.cuda.Stream()
    for length in (600, 601, 608, 1025, 1100):
        values = store[:, :length].transpose(1, 2)
        for x, y in (
            (values[:, :, :1], values.mT),
            (values.mT[:, :, :1], values),
            (values, values.mT[..., :1]),
        ):
            expected = (x.double() @ y.double()).to(dtype)
            with lb.trace(quiet=True) as calls:
                assert torch.equal(lb.matmul(x, y), expected)
            assert (calls.copied_bytes, calls[0].backend) == (0, "kernel")
            assert torch.equal(lb.matmul(x, y, alpha=2), 2 * expected)
            named = lb.matmul(x, y, stream=side)
            side.synchronize()
            assert torch.equal(named, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32, torch.complex128])
def test_an_algorithm_serves_every_size_of_its_class(dtype):
    rng = np.random.default_rng(0)
    pool = torch.randint(-1, 2, (1 << 22,), device="cuda").to(dtype)
    for _ in range(400):
        count = pick(rng, [1, 1, 3])
        m, n, k = (int(2 ** rng.uniform(0, 7)) * pick(rng, [1, 2, 8, 8]) for _ in range(3))
        x, y = (
            pool[pick(rng, [0, 0, 1, 4]) :][: count * p * q]
            .view(count, *((q, p) if turned else (p, q)))
            .transpose(1, 1 + turned)
            for p, q, turned in ((m, k, int(rng.integers(2))), (k, n, int(rng.integers(2))))
        )
        wide = torch.promote_types(dtype, torch.float64)
        assert torch.equal(lb.matmul(x, y), (x.to(wide) @ y.to(wide)).to(dtype))
