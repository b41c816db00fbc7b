"""Every route on the host is right, on any layout and for any machine.

Blocks are shrunk to a few elements, so that small tensors have edges, partial sums and threads.
"""

from contextlib import ExitStack

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.core.dtypes import fits_kind, named
from layoutbridge.engines.cpu import machine as host_machine
from layoutbridge.engines.cpu.blas import routes as host_blas
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.engines.cpu.simd import copies as host_copies
from layoutbridge.engines.cpu.simd import routes as host_kernels
from layoutbridge.engines.cpu.simd import tiles as host_tiles
from tests.cases import assert_right, pick, random_values, sample
from tests.described import planning_for
from tests.places import EXACT, FLOATS, NUMPY, TORCH
from tests.products import check_einsums, check_matmuls, check_product


@pytest.fixture
def plan_for():
    """Make calls plan for a machine with other abilities than this one."""
    with ExitStack() as stack:
        yield lambda **facts: stack.enter_context(planning_for(HostModel(Machine(**facts))))


@pytest.fixture
def small_blocks(monkeypatch):
    for module, name, value in (
        (host_machine, "_THREAD_SECONDS", 1e-9),
        (host_kernels, "OPERAND_BYTES", 1024),
        (host_kernels, "K_ROWS", 8),
        (host_tiles, "_FAR_BYTES", 64),
        (host_kernels, "_SHARE_DEPTH", 4),
        (host_copies, "_BLOCK_BYTES", 2048),
        (host_blas, "_CACHED_BLOCK", 512),
    ):
        monkeypatch.setattr(module, name, value)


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


def test_kernels_on_random_subscripts_and_matmuls(plan_for):
    plan_for(cores=2)
    check_einsums(
        1, 40, [NUMPY, TORCH], ["float32", "complex64", "uint8", "int64"], backend="kernel"
    )
    check_matmuls(2, 30, [NUMPY, TORCH], ["float64", "bool"], backend="kernel")


def test_kernels_read_any_strides_without_a_copy(plan_for, small_blocks):
    plan_for(cores=2)
    check_contractions(3, 20, ["float32"], backend="kernel", copy=False)


@pytest.mark.parametrize("types", [FLOATS, *([x] for x in EXACT), EXACT[:-1]], ids=str)
def test_blocked_blas_on_random_contractions(plan_for, small_blocks, monkeypatch, types):
    plan_for(has_numba=False)
    monkeypatch.setattr(host_blas, "gemm_routes", lambda *_: ())
    monkeypatch.setattr(host_blas, "_FEWEST_BLOCKED", {True: 0, False: 0})
    check_contractions(len(types), 60 if types is FLOATS else 12, types)


def test_batches_spread_over_threads(plan_for, small_blocks, monkeypatch):
    plan_for(cores=3, has_numba=False)
    monkeypatch.setattr(host_blas, "WAKE_SECONDS", 0)
    monkeypatch.setattr(host_blas, "_UNCONTENDED_SECONDS", 0)
    assert "on up to 3 threads" in str(lb.plan(np.ones((9, 2, 3)), np.ones((9, 3, 4))))
    check_matmuls(4, 150, [NUMPY, TORCH], [*FLOATS, "int16"])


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
def test_thin_products_are_cut_into_panels(plan_for, monkeypatch, long, flipped):
    plan_for(has_numba=False)
    monkeypatch.setattr(Machine, "has_small_gemms", lambda _: True)
    rng = np.random.default_rng(long)
    a, b = (random_values(rng, (3, rows, 100), "f4") for rows in (8, long))
    a, b = (b, a.mT) if flipped else (a, b.mT)
    assert "=150 " in str(lb.plan(a, b, copy=False))
    assert_right(lb.matmul(a, b, alpha=2, copy=False), np.matmul, [a, b], "f4", 2)
