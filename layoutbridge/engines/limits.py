"""Plan a problem within its limit on scratch memory."""

from __future__ import annotations

import os
from functools import cache, partial
from pathlib import Path

from layoutbridge.core.imports import load
from layoutbridge.core.layout import cuda_index
from layoutbridge.core.memory import ADDRESS_LIMIT
from layoutbridge.engines.rule_steps import plan
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule
from layoutbridge.problem.problem import Problem
from layoutbridge.problem.settings import ALWAYS_ALLOWED

# For each version of Linux's control groups: what precedes a group's path, its root, and the file.
_CGROUPS = (
    ("0::/", "sys/fs/cgroup", "memory.max"),
    (":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes"),
)


def plan_within(
    problem: Problem, model: Model, rank: int = 0, default: float | None = None
) -> Schedule:
    """The usual plan if it fits, or else a sliced one. ``default`` replaces the device's own."""
    settings, planner = problem.settings, partial(plan, model=model, rank=rank)
    limit: float | None = default if settings.memory_limit is None else settings.memory_limit
    if settings.memory_limit is None and not settings.progress:
        whole = plan(problem, model, rank)
    else:
        # These options must not turn a rule away.
        plain = settings._replace(memory_limit=None, progress=False)
        whole = planner(problem._replace(settings=plain))._replace(problem=problem)
    if limit is None:
        small = whole.scratch_bytes <= ALWAYS_ALLOWED
        limit = ALWAYS_ALLOWED if small else default_limit(problem.out.device)
    if whole.scratch_bytes <= limit and not settings.progress:
        return whole
    return load("layoutbridge.planning.slicing.search").within(whole, planner, limit)


def fits(nbytes: int, limit: int | None, device: str) -> bool:
    """Whether so much memory is within a call's ``memory_limit``, or else the default."""
    if limit is not None:
        return nbytes <= limit
    return nbytes <= ALWAYS_ALLOWED or nbytes <= default_limit(device)


@cache
def default_limit(device: str) -> int:
    """Half of all memory. What is free at the moment would make results differ between runs."""
    index = cuda_index(device)
    if index is None:
        return max(host_memory() // 2, ALWAYS_ALLOWED)
    driver = load("layoutbridge.cuda.driver")
    driver.context(index)
    return max(int(driver.check(driver.cu.cuDeviceTotalMem(index))) // 2, ALWAYS_ALLOWED)


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or less under a container's or a batch job's limit."""
    found, own = [ADDRESS_LIMIT], _text(root / "proc/self/cgroup").split()
    if hasattr(os, "sysconf"):
        found.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for marker, folder, name in _CGROUPS:
        group = Path(next((line.partition(marker)[2] for line in own if marker in line), ""))
        limits = (_text(root / folder / path / name) for path in (group, *group.parents))
        found += [int(limit) for limit in limits if limit.isdecimal()]
    return min(found)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
