"""GPU work behind a busy stream, and in a graph. A missing order shows as an old value."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

import layoutbridge as lb
from stress.case import Case
from stress.roles import on_device
from tests.places import capturing

# About a millisecond, in which the host gets far ahead of the stream.
_BUSY_CYCLES = 2_000_000


def _operands(case: Case) -> tuple[Any, Any, int]:
    """Matrices of ones. One may be stepped, so that the product needs scratch memory."""
    n, step = int(case.rng.integers(8, 200)), case.pick([1, 2])
    a = on_device(case, np.ones((n * step, n * step), "float32"))[::step, ::step]
    return a, on_device(case, np.ones((n, n), "float32")), n


def busy_stream(case: Case) -> None:
    """Across two frameworks, on any kind of stream and pool, while memory is being reused."""
    import cupy

    a, b, n = _operands(case)
    case.machine.wait()
    stream = case.pick(
        [cupy.cuda.Stream.ptds, cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)]
    )
    pool = cupy.cuda.MemoryAsyncPool() if case.chance(0.5) else cupy.get_default_memory_pool()
    named = {"stream": torch.cuda.Stream()} if case.chance(0.3) else {}
    with stream, cupy.cuda.using_allocator(pool.malloc):
        torch.cuda._sleep(_BUSY_CYCLES)
        fresh = b * 3
        shared = lb.convert(fresh, "cupy") if case.chance(0.5) else fresh
        result = lb.matmul(a, shared, like="cupy", **named)
        del fresh, shared
        bystanders = [torch.full_like(b, 7), cupy.full((n, n), 7, "float32")]
        case.machine.wait()
        assert (result.get() == 3 * n).all()
        assert all(x.tolist() == [[7] * n] * n for x in bystanders), "other memory was written"


def captured(case: Case) -> None:
    """A replay repeats the product, whichever framework its result belongs to."""
    a, b, n = _operands(case)
    out = torch.zeros_like(b)
    options = case.pick(
        [
            {},
            {"like": "cupy"},
            {"like": "dlpack"},
            {"out": lb.convert(out, "cupy")},
            {"out": lb.convert(out, "dlpack")},
        ]
    )
    case.machine.wait()
    graph = torch.cuda.CUDAGraph()
    with capturing(graph):
        product = lb.matmul(a, b * 2, **options)
        result = (out if "out" in options else lb.convert(product, "torch")) + 0
    b.fill_(3)
    graph.replay()
    assert (result == 6 * n).all()
