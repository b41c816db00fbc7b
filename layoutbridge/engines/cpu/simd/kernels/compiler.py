"""Turn a kernel's description into object code."""

from __future__ import annotations

from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir

from layoutbridge.core.imports import load
from layoutbridge.engines.cpu.simd.kernels import blocks, combine, pool, tile
from layoutbridge.engines.cpu.simd.kernels.words import Function
from layoutbridge.engines.cpu.simd.steps import Combiner, Module, Tile


def object_code(spec: Tile | Combiner | Module | None, target: Any) -> bytes:
    """A function ``kernel(header, frame)``, or for ``None`` the functions that run kernels."""
    module = ir.Module()
    module.triple, module.data_layout = target.triple, str(target.target_data)
    if spec is None:
        blocks.emit_run(module)
        blocks.emit_fill(module)
        pool.emit(module)
    elif isinstance(spec, Module):
        load(spec.name).emit(module)
    else:
        f = Function(module, "kernel", 2)
        tile.emit(f, spec) if isinstance(spec, Tile) else combine.emit(f, spec)
        f.give()
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.verify()
        # The vectors and the unrolling are explicit, so the quickest level loses nothing.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        passes = llvm.create_pass_builder(target, options)
        passes.getModulePassManager().run(parsed, passes)
        return target.emit_object(parsed)
