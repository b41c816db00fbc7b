"""Other machines than this one, and blocks so small that small tensors have many."""

from contextlib import ExitStack

import pytest

from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blas import blocking, library
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.model import HostModel
from layoutbridge.engines.cpu.simd import passes, products, tiles
from layoutbridge.engines.cpu.simd import routes as kernel_routes
from tests.described import planning_for


@pytest.fixture
def plan_for():
    """Make calls plan for a machine with other abilities than this one."""
    with ExitStack() as stack:
        yield lambda **facts: stack.enter_context(
            planning_for(HostModel(Machine(**{"cache_bytes": 2048} | facts)))
        )


@pytest.fixture
def small_blocks(monkeypatch):
    for module, name, value in (
        (costs, "THREAD_SECONDS", 1e-9),
        (costs, "SPREAD_THREAD_SECONDS", 1e-9),
        (costs, "TORCH_GRAIN", 1),
        (products, "K_ROWS", 4),
        (products, "_SUM_ROWS", 2),
        (tiles, "_FAR_BYTES", 64),
        (kernel_routes, "_SHARE_DEPTH", 1),
        (costs, "KERNEL_SECONDS", 0),
        (costs, "WAKE_SECONDS", 0),
        (passes, "_BLOCK_BYTES", 2048),
        (blocking, "_CACHED_BLOCK", 512),
        (library, "_RUN", 4),
    ):
        monkeypatch.setattr(module, name, value)
