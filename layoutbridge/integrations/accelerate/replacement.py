"""Our plan for a framework's call, with the result that the framework would give."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from layoutbridge.calls.options import DEFAULTS
from layoutbridge.calls.runners import make_runner
from layoutbridge.calls.running import Runner
from layoutbridge.core.imports import load
from layoutbridge.core.layout import PLAN_ALIGNMENT, TensorSpec
from layoutbridge.core.memory import address_of
from layoutbridge.engines import limits
from layoutbridge.engines.cpu.symmetric.steps import Triangle
from layoutbridge.engines.multipliers import SERIAL_GEMM
from layoutbridge.errors import ExchangeError
from layoutbridge.integrations.accelerate.calls import Call, Declined, Outline, Run, Tensors
from layoutbridge.integrations.accelerate.prices import model_for, seconds_of
from layoutbridge.integrations.accelerate.work import Work
from layoutbridge.planning.schedule import Schedule, schedule
from layoutbridge.problem.problem import Problem, pose
from layoutbridge.problem.settings import Settings

__all__ = ["model_for", "plan", "prepare", "seconds_of"]

# Beyond this, scratch memory may be only twice what the call's tensors and the framework's copies
# take. A loop over all labels at once needs none, so the program may have none to spare.
_FREE_BYTES = 256 << 20
_FETCHED_BYTES_PER_SECOND = 1.5e10
_SCALARS = DEFAULTS.scalars


def _alignment(call: Call, spec: TensorSpec) -> int:
    """What a plan assumes of an address. On the host, that is true of nearly every tensor."""
    return spec.dtype.component.itemsize if call.on_host else PLAN_ALIGNMENT


def _is_threaded(work: Work) -> bool:
    """Whether NumPy's own call runs on several threads."""
    return work.has_blas and any(prod(sizes[1:]) > SERIAL_GEMM for sizes in work.gemms)


def _among_serial_work(problem: Problem, model: Any) -> Schedule:
    """Threads leave the tensors in other cores' caches, from which the program must fetch them."""
    steps, machine = schedule(problem, model), model.machine
    nbytes = sum(operand.spec.nbytes for operand in problem.operands)
    scattered = min(nbytes / machine.cores, machine.cache_bytes) * (machine.cores - 1)
    if (fetching := scattered / _FETCHED_BYTES_PER_SECOND) < steps.seconds / 2:
        return steps
    alone = schedule(problem, replace(model, machine=replace(machine, cores=1)))
    return alone if alone.seconds < steps.seconds + fetching else steps


def plan(call: Call, result: TensorSpec | None, work: Work, kernels: bool = True) -> Schedule:
    """Plan for a result with these strides, or for a row-major one."""
    function, device, count = call.function, call.specs[0].device, len(call.factors)
    specs = [spec._replace(alignment=_alignment(call, spec)) for spec in call.specs]
    keyed = dict(zip(function.keywords, specs[count:], strict=True))
    if call.out is not None:
        keyed["out"] = call.out._replace(alignment=_alignment(call, call.out))
        if call.same_memory:
            raise Declined("it has out=, and its operands are one array")
    settings = Settings(rules=function.framework.adapter.rules)
    problem = pose(call.form, specs[:count], keyed, settings, call.same_memory)
    if result is not None and call.out is None:
        if result.dtype != problem.out.dtype:
            raise Declined(f"{function.framework.title} gives this result the type {result.dtype}")
        out = problem.operands[-1]._replace(spec=problem.out._replace(strides=result.strides))
        problem = problem._replace(operands=(*problem.operands[:-1], out))
    model = model_for(call)
    model = model if kernels else model.without("kernel", "Not compiled yet.")
    usual = partial(schedule, model=model)
    # NumPy's x @ x.T is exactly symmetric, and so must ours be.
    if call.same_memory:
        steps: Schedule = load(model.symmetric_planner).plan_symmetric(problem, model, usual)
    elif call.on_host and settings.rules == "numpy" and not _is_threaded(work):
        steps = _among_serial_work(problem, model)
    else:
        steps = usual(problem)
    held = work.copied_bytes + sum(operand.spec.nbytes for operand in problem.operands)
    needed = steps.scratch_bytes
    if needed > max(_FREE_BYTES, 2 * held) or not limits.fits(needed, None, device):
        raise Declined(f"our plan would need {needed:,} more bytes of memory")
    return steps


def _run_on_zeros(call: Call, launch: Runner) -> None:
    """A triangle's kernels are compiled only when it first runs."""
    first, end = (f(spec.span[i] for spec in call.specs) for i, f in enumerate((min, max)))
    memory = np.zeros(end - first, np.uint8)
    launch((), [address_of(memory) - first] * 2, (), _SCALARS, None)


def prepare(call: Call, outline: Outline, work: Work, steps: Schedule) -> Run:
    """Load or compile what the steps need."""
    framework = call.function.framework
    specs = call.specs if call.out is None else (*call.specs, call.out)
    adapter, masks = framework.adapter, [_alignment(call, spec) - 1 for spec in specs]
    result = framework.result_adapter(outline) if call.out is None else adapter
    launch, probe = make_runner(steps, [adapter] * len(specs), result)[0], adapter.probe

    if call.on_host and adapter.rules == "numpy":
        # A borrowed team stalls beside a library's own threads, and the plan would be dropped.
        pinned = load("layoutbridge.engines.cpu.simd.threads").pinned
        launch = partial(pinned, _is_threaded(work) and framework.shares_blas, launch)
    if any(isinstance(step, Triangle) and step.engine.compiles for step in steps.launched):
        _run_on_zeros(call, launch)

    def run(tensors: Tensors, out: Any) -> Any:
        if out is not None:
            tensors = (*tensors, out)
        addresses, held = [], []
        for x, mask in zip(tensors, masks, strict=True):
            try:
                _, address, owner = probe(x)
            except ExchangeError:
                return None
            if address & mask:
                return None
            addresses.append(address)
            held.append(owner)
        return launch(tensors, addresses, held, _SCALARS, None)

    return framework.finished(run, call, outline)
