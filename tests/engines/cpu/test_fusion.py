"""Pairs of a contraction that run together in blocks give what they give one after another."""

from functools import partial

import numpy as np
import pytest

import layoutbridge as lb
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.planning import chains
from layoutbridge.planning.fusion import Fused
from layoutbridge.testing import assert_product_close
from tests.cases import pick
from tests.described import planning_for
from tests.places import FLOATS, NUMPY, TORCH
from tests.products import check_product

SUBSCRIPTS = [
    "ni,ij,nj->n",
    "nij,njk,nlk->nil",
    "nk,ni,nj->kij",
    "nmi,ni,nmj->mij",
    "nij,ai,bj->ban",
    "nmi,nj,ijk,nm->nmk",
    "nia,nab,njb,m->nij",
    "inm,ij,jnm->",
]


@pytest.fixture
def tiny_cache(monkeypatch):
    """A machine on which tensors of a few kilobytes are fused, on several threads."""
    monkeypatch.setattr(costs, "THREAD_SECONDS", 1e-9)
    monkeypatch.setattr(costs, "KERNEL_SECONDS", 0)
    monkeypatch.setattr(chains, "_RUN_BYTES", 0)
    with planning_for(HostModel(Machine(3, "avx2", cache_bytes=2048))):
        yield


def fused_steps(plan):
    return [step for step in plan._schedule.steps if isinstance(step, Fused)]


@pytest.mark.parametrize("epilogue", [False, True])
def test_random_chains(tiny_cache, epilogue):
    fused = []

    def run(*arguments, **options):
        fused.extend(fused_steps(lb.plan(*arguments, **options)))
        return lb.einsum(*arguments, **options)

    for case in range(24):
        rng, subscripts = np.random.default_rng([epilogue, case]), SUBSCRIPTS[case % 8]
        extents = {label: pick(rng, [2, 3, 4]) for label in "ijklab"}
        extents |= {"n": pick(rng, [64, 97, 129]), "m": pick(rng, [3, 17])}
        shapes = [tuple(extents[x] for x in term) for term in subscripts.split("->")[0].split(",")]
        types = [pick(rng, [*FLOATS, "int32"])]
        check_product(rng, [NUMPY, TORCH], types, subscripts, shapes, run, epilogue=epilogue)
    assert {len(step.blocks) for step in fused} == {1, 2}
    assert {len(step.counts) > 1 for step in fused} == {False, True}


def test_a_packed_intermediate_is_packed_anew_for_each_block():
    rng = np.random.default_rng(0)
    operands = [rng.standard_normal(s, "f4") for s in ((400, 32, 24), (24, 24), (400, 40, 24))]
    arguments = "nia,ak,njk->nji", *operands
    with planning_for(HostModel(Machine(2, "avx2", cache_bytes=1 << 16))):
        plan = lb.plan(*arguments, optimize=[(0, 1), (0, 1)])
        assert "packed blocks of intermediate 1" in str(*fused_steps(plan))
        assert_product_close(plan(*operands), *arguments)


def test_large_intermediates_take_no_memory():
    x, matrix = np.ones((1 << 20, 16), "f4"), np.ones((16, 16), "f4")
    plan = partial(lb.plan, "ni,ij,nj->n", x, matrix, x)
    with planning_for(HostModel(Machine(4, "avx2"))):
        assert plan().scratch_bytes == plan(copy=False).copied_bytes == 0
        assert plan().backend == "kernel"
        assert "fuse 2 steps over" in str(plan())
        assert plan(backend="blas").scratch_bytes == x.nbytes


def test_dense_chains_are_left_apart():
    x = np.empty((2048, 2048), "f4")
    with planning_for(HostModel(Machine(4, "avx2"))):
        assert not fused_steps(lb.plan("ij,jk,kl->il", x, x, x))


def test_a_sum_over_many_blocks_stays_accurate():
    tenths, ones = np.full((1 << 20, 4), 0.1, "f4"), np.ones((1 << 20, 4), "f4")
    with planning_for(HostModel(Machine(2, "avx2", cache_bytes=1 << 16))):
        arguments = "nk,ni,nj->kij", tenths, ones, ones
        assert fused_steps(lb.plan(*arguments))
        np.testing.assert_allclose(lb.einsum(*arguments), 0.1 * (1 << 20), rtol=1e-5)
