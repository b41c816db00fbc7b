"""Plan for a described GPU from layouts alone, and steer calls to the kernels' rarer routes."""

from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np

import layoutbridge as lb
from layoutbridge.core import dtypes
from layoutbridge.core.layout import TensorSpec, compact_strides
from layoutbridge.engines import rules
from layoutbridge.engines.gpu import orders
from layoutbridge.engines.gpu.cublas import odd_rows
from layoutbridge.engines.gpu.cublas import routes as cublas
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.model import CudaModel
from layoutbridge.engines.gpu.real_parts import add_as_real
from layoutbridge.engines.gpu.triton import fusion, routes
from layoutbridge.engines.gpu.triton.tiled import skew
from layoutbridge.engines.gpu.triton.triangle import plan as triangle
from layoutbridge.planning.contraction import ELEMENTWISE
from layoutbridge.planning.routes import NotApplicable, Route
from layoutbridge.planning.schedule import schedule
from layoutbridge.problem.problem import pose
from layoutbridge.problem.settings import Settings
from layoutbridge.testing import assert_groups_close, assert_product_close
from tests.cases import einsum_case, matmul_shapes, pick, random_values
from tests.described import forget_plans
from tests.groups.cases import check_symmetric
from tests.places import fetch
from tests.products import check_product

KERNEL_NAMES = [*(kernel.name for kernel in routes.KERNELS), "packed"]
_TYPES = ["float32", "complex64", "float64", "float32", "complex128"]
# For each kernel that runs several pairs, contractions that suit it.
CHAINS = {
    "fused": [
        "ni,ij,nj->n", "nk,ni,nj->kij", "inm,nj,mj->ij", "lnj,ljab,lnb->lna", "nm,mi,ni->in",
        "nm,mi,mj,nij,j->in", "mi,ij,jn,mn->m", "nm,ni,nj,n->imj",
    ],
    "unrolled": ["nij,njk,nlk->nil", "nmi,nj,ijk,nm->nmk", "nia,nab,njb,b->nij", "inm,ij,jnm->mn"],
}  # fmt: skip
PACKINGS = [(0,), (1,), (0, 1)]


def spec(shape, dtype, strides=None, **fields):
    strides = compact_strides(shape) if strides is None else strides
    return TensorSpec(shape, strides, dtypes.named(dtype), "cuda:0", **fields)


def schedule_on(form, *operands, settings=None, **device):
    problem = pose(form, operands, {}, settings or Settings())
    return schedule(problem, CudaModel(CudaDevice(**device)))


def kernel_named(step):
    return step.call().kernel.partition(".")[0] if step.engine.name == "triton" else None


@contextmanager
def favouring(name):
    """Have small products take a kernel of the registry, or "packed", wherever it applies.

    Gives a list with one entry for each product that did.
    """
    taken, usual = [], routes.kernel_routes

    def only(builder, work, device):
        if name == "packed":
            add = partial(routes.after_packing, positions=PACKINGS[len(taken) % 3])
        else:
            (kernel,) = (kernel for kernel in routes.KERNELS if kernel.name == name)
            # A device this small makes the sweeps long.
            add = partial(kernel.add, device=replace(device, multiprocessors=1))
        try:
            trial = builder.attempt(route := Route(name, add), work)
        except NotApplicable:
            return usual(builder, work, device)
        taken.append(name)
        return [route._replace(trial=trial)]

    forget_plans()
    with patch("layoutbridge.engines.gpu.model.kernel_routes", only):
        yield taken
    forget_plans()


def check_kernel(name, count, places):
    """Random layouts, options and epilogues, until ``count`` products have run on one kernel."""
    with favouring(name) as taken:
        ran = 0
        for case in range(20 * count):
            rng, dtype = np.random.default_rng(case), _TYPES[case % len(_TYPES)]
            m, n = (int(x) for x in rng.choice([33, 64, 100, 127, 200], 2))
            k = int(rng.choice([2, 7, 16, 24, 29, 32, 44, 300, 300]))
            subscripts, shapes = pick(rng, [
                (None, [(m, k), (k, n)]),
                (None, [(2, 1, m // 4, k), (2, 2, k, n // 4)]),
                (None, [(m, 5, k), (m, k, 3)]),
                ("abk,baknl->abn", [(3, 2, k), (2, 3, k, n, 1)]),
                ("abk,anbk->abn", [(2, 6, k), (2, n, 6, k)]),
                ("akbl,lckd->dbca", [(m // 8, k // 2, 6, 2), (2, 6, k // 2, n // 16)]),
            ])  # fmt: skip
            precision = next((x.precision for x in routes.KERNELS if x.name == name), None)
            options = {"backend": "kernel", "precision": precision or "full"}
            before = len(taken)
            schedule_on(subscripts, *(spec(x, dtype) for x in shapes), settings=Settings(**options))
            if len(taken) > before:
                types = [dtype, *["float32"] * (dtype[0] == "c" and case % 2)]
                check_product(rng, places, types, subscripts, shapes, epilogue=ran % 2, **options)
                if (ran := ran + 1) == count:
                    return
    raise AssertionError(f"Only {ran} of these products suit {name}. Add shapes that do.")


@contextmanager
def fusing(name):
    """Have small contractions take one of ``CHAINS`` wherever it applies. Lists its steps."""
    taken, usual = [], fusion.fused_ways

    def for_free(add, builder):
        first = len(builder.steps)
        add(builder)
        taken.append(builder.steps[first])
        builder.steps[first:] = [replace(step, seconds=0) for step in builder.steps[first:]]

    def only(*arguments):
        ways = (way for way in usual(*arguments) if way.add.func.__name__ == f"add_{name}")
        return [way._replace(add=partial(for_free, way.add)) for way in ways]

    forget_plans()
    with (
        patch.object(fusion, "fused_ways", only),
        patch("layoutbridge.engines.gpu.triton.unrolled.plan._FEWEST_LANES", 1),
    ):
        yield taken
    forget_plans()


def check_chains(name, count, places):
    """Random layouts, types and epilogues. Many cases must reach the kernel."""
    reached = 0
    for case in range(count):
        rng, subscripts = np.random.default_rng(case), CHAINS[name][case % len(CHAINS[name])]
        short = [2, 3, 4] if name == "unrolled" else [2, 4, 7, 12]
        extents = {label: pick(rng, short) for label in "ijklab"}
        extents |= {"n": pick(rng, [40, 129, 300]), "m": pick(rng, [3, 20, 70])}
        shapes = [tuple(extents[x] for x in term) for term in subscripts.split("->")[0].split(",")]
        types = pick(
            rng, [["float32"], ["float64"], ["complex64", "float32"], ["float16", "float32"]]
        )
        with fusing(name) as taken:
            options = {"backend": "kernel", "epilogue": case % 3 == 0}
            check_product(rng, places, types, subscripts, shapes, **options)
        reached += bool(taken)
    assert 3 * reached > count


def _triangle_route(builder, work, packed):
    if packed and not work.a.negated and all(work.a.strides.values()):
        return [Route("packed", triangle._add_packed)]
    return [Route("in place", triangle._add_triangle)]


def check_triangles(count, places, types):
    for case in range(count):
        rng, dtype = np.random.default_rng(case), types[case % len(types)]
        with patch.object(triangle, "_routes", partial(_triangle_route, packed=case % 3 == 0)):
            forget_plans()
            check_symmetric(rng, places, [dtype], pick(rng, [20, 150, 300]), backend="kernel")
    forget_plans()


def check_packed_groups(place, m, sides):
    """Half operands whose rows are no whole vectors, in each layout and each kind of group."""
    rng, sizes = np.random.default_rng(0), [m // 3, 0, m - m // 3]
    index = rng.permutation(np.arange(3).repeat(sizes))
    for turn, (k, n) in enumerate(sides):
        a, b, y = (random_values(rng, x, "float16") for x in ((m, k), (3, k, n), (m, n)))
        a, b, y = (place.put(x) for x in (a, b, y))
        b = b.mT.contiguous().mT if turn % 2 else b
        with lb.trace(quiet=True) as calls:
            assert_groups_close(lb.ragged_matmul(a, b, sizes), a, b, sizes)
            assert_groups_close(lb.gather_matmul(a, b, index), a, b, index=index)
            assert_groups_close(lb.ragged_matmul(a.T, y, sizes), a.T, y, sizes)
            assert_groups_close(lb.ragged_matmul(a, b, sizes, copy=False), a, b, sizes)
        assert [call.copied_bytes > 0 for call in calls] == [True, True, True, False]


def check_elementwise(count, places):
    """Products with no sum, each on the elementwise kernel."""
    taken, usual = [], CudaModel.product_routes

    def only(model, builder, work):
        builder.may_compile = True
        routes = [*usual(model, builder, work)]
        if ELEMENTWISE not in routes:
            return routes
        taken.append(work)
        return [ELEMENTWISE]

    forms = ["a,ab->ba", "ab,ba->ab", "a,b->ab", "acb,ba->cab", "abc,cd->dbac"]
    with patch.object(CudaModel, "product_routes", only), patch.object(rules, "MANY_MATRICES", 0):
        for case in range(count):
            forget_plans()
            rng, form = np.random.default_rng(case), forms[case % len(forms)]
            extents = dict(zip("abcd", map(int, rng.permutation([2, 3, 37, 64])), strict=True))
            shapes = [tuple(map(extents.get, term)) for term in form.split("->")[0].split(",")]
            check_product(rng, places, [pick(rng, ["float16", *_TYPES])], form, shapes)
    forget_plans()
    assert 4 * len(taken) > count


def check_real_parts(count, places):
    """Complex and mixed products, each as one real product wherever that applies."""
    taken, usual = [], CudaModel.product_routes

    def only(model, builder, work):
        if work.work.kind == "c":
            with suppress(NotApplicable):
                trial = builder.attempt(route := Route("real", add_as_real), work)
                taken.append(work)
                return [route._replace(trial=trial)]
        return usual(model, builder, work)

    forget_plans()
    with patch.object(CudaModel, "product_routes", only):
        for case in range(count):
            rng = np.random.default_rng(case)
            form = (None, matmul_shapes(rng, 20)) if case % 2 else einsum_case(rng, 2)
            types = [["complex64"], ["complex128"], ["complex64", "float32", "complex128"]]
            check_product(rng, places, types[case % 3], *form, backend="kernel")
        for types in (["float32", "complex64"], ["complex128", "float16"]):
            a, b = (random_values(rng, (9, 9), x) for x in types)
            result = lb.matmul(places[0].put(a), places[0].put(b), copy=False, backend="kernel")
            assert_product_close(result, a, b)
    forget_plans()
    assert 2 * len(taken) > count


def check_orders(count, places):
    """Chains in which any other order, or layout of the intermediates, beats the usual one."""
    forget_plans()
    with patch.multiple(orders, _ROOM=0, _HANDICAP=1e-6):
        for case in range(count):
            rng = np.random.default_rng(case)
            form = einsum_case(rng, 3 + case % 3)
            check_product(rng, places, ["float32", "complex128"], *form, epilogue=case % 2)
    forget_plans()


def check_compact_work(place):
    """Whole vectors and interleaved channels, which random layouts seldom have."""
    rng = np.random.default_rng(0)
    for subscripts, shapes in {
        "ni,ij,nj->n": [(130, 24), (24, 24), (130, 24)],
        "nj,jxy,ny->nx": [(130, 8), (8, 3, 4), (130, 4)],
        "nij,njk,kl->nil": [(130, 3, 2), (130, 2, 4), (4, 2)],
    }.items():
        for dtype in ("float16", "float64", "complex64"):
            values = [random_values(rng, shape, dtype) for shape in shapes]
            with fusing("unrolled") as taken:
                result = lb.einsum(subscripts, *map(place.put, values), backend="kernel")
            assert taken or dtype == "complex64"
            assert_product_close(result, subscripts, *values)
    # The intermediate's last bits lie below the least bfloat16 number.
    values = [
        (rng.uniform(1, 2, shape) * 2.0**power).astype(dtypes.to_numpy(dtypes.BFLOAT16))
        for shape, power in (((20, 2), -66), ((2, 8), -66), ((8, 20), 100))
    ]
    with favouring("tiled"):
        options = {"backend": "kernel", "dtype": "float32", "optimize": [(0, 1), (0, 1)]}
        result = lb.einsum("ij,jk,kl", *map(place.put, values), **options)
    assert_product_close(result, "ij,jk,kl", *values)
    for types, k in ((["int8", "float16"], 601), (["float16"] * 2, 514), (["int8"] * 2, 519)):
        a, b = (random_values(rng, *x) for x in zip([(70, k), (k, 3)], types, strict=True))
        given, dtype = (place.put(a), place.put(b)), "int32" if types[1] == "int8" else "float32"
        with favouring("tiled"), patch.object(skew, "_ROOM", 1000):
            assert "misaligned" in str(lb.plan(*given, backend="kernel", dtype=dtype))
            assert_product_close(lb.matmul(*given, backend="kernel", dtype=dtype), a, b)
    a, b, bias = (random_values(rng, x, "float16") for x in ((2, 21, 24), (2, 24, 515), (515,)))
    given, options = (place.put(a), place.put(b)), {"backend": "kernel", "bias": place.put(bias)}
    with favouring("tiled"), patch.object(skew, "_ROOM", 1000):
        assert "misaligned" in str(lb.plan(*given, backend="kernel"))
        assert_product_close(lb.matmul(*given, backend="kernel"), a, b)
        assert_product_close(lb.matmul(*given, **options), a, b, bias=bias)
    aligned = [(208, 3, "uint8"), (208, 2, "float32"), (208, 7, "float16"), (208, 3, "complex64")]
    ragged = [(131, 3, "uint8"), (67, 127, "float16"), (90, 65, "float32"), (65, 77, "float64")]
    for length, channels, dtype in aligned + ragged:
        x = random_values(rng, (3, length, channels), dtype)
        for image in (x, x.swapaxes(1, 2).copy()):
            result = lb.einsum("abc->acb", place.put(image), backend="kernel", order="C")
            assert (fetch(result) == image.swapaxes(1, 2)).all()


def check_odd_rows(place, m, n, k):
    """Each remainder of both sides of a half result, with operands in both orders."""
    rng = np.random.default_rng(0)
    for extra in range(1, 8):
        a, b = (random_values(rng, x, "float16") for x in ((m + extra - 1, k), (k, n + extra)))
        x, y = (
            place.put(v.T.copy()).T if extra >> i & 1 else place.put(v)
            for i, v in enumerate((a, b))
        )
        forget_plans()
        with (
            patch.object(cublas, "gemm_routes", lambda *_: ()),
            patch.object(odd_rows, "_FEWEST", 64),
        ):
            result = lb.matmul(x, y, backend="cublas", alpha=-2)
        assert_product_close(result, a, b, alpha=-2)
    forget_plans()
