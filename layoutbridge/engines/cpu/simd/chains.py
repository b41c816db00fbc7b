"""Fused steps on the CPU: each thread takes blocks, and runs all their kernels in its own cache."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.machine import Machine
from layoutbridge.engines.cpu.simd import SIMD
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.chains import Room
from layoutbridge.planning.fusion import Fused, Fuser
from layoutbridge.planning.routes import Model, NotApplicable
from layoutbridge.planning.step import ProductStep


def fuser(machine: Machine, worker: Model) -> Fuser:
    # The rest of the cache is for the blocks of the operands, and for packed ones.
    room = Room(machine.cache_bytes // costs.CHAIN_CACHE_PARTS, machine.cores, machine.cache_bytes)
    return Fuser(room, worker, SIMD.backend, partial(_add, machine=machine))


def _add(builder: PlanBuilder, step: Fused, machine: Machine) -> None:
    moves = dict(step.moves)
    for inner in (x for block in step.blocks for x in block.steps):
        if inner.engine != SIMD:
            raise NotApplicable("a library would have to do one of them")
        # The kernel finds c at a fixed distance from out.
        p = inner.product if isinstance(inner, ProductStep) else None
        if p and p.c and moves.get(p.c.slot) != moves.get(p.out.slot):
            raise NotApplicable(f"the blocks of {p.c.name} do not lie like those of {p.out.name}")
    number = prod(step.counts)
    seconds = number * sum(x.seconds - costs.KERNEL_SECONDS for x in step.blocks[0].steps)
    threads = max(min(number, machine.threads_for(seconds)), 1)
    seconds = seconds / threads + costs.KERNEL_SECONDS + costs.WAKE_SECONDS * (threads > 1)
    builder.steps.append(replace(step, engine=SIMD, seconds=seconds, threads=threads))
