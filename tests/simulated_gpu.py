"""Run GPU plans on host memory, to test the planner and the kernels' logic without a GPU.

Kernels run in Triton's interpreter, which must be switched on before Triton is imported, so
this module runs as a script. Library steps are computed from their meaning, which says nothing
about the libraries: the tests marked ``gpu`` do that.
"""

import os
import sys
from dataclasses import replace
from math import prod

import ml_dtypes
import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.engines import models, rules
from layoutbridge.engines import registry as backends
from layoutbridge.engines.cpu.blas import launch as host
from layoutbridge.engines.cpu.blas.views import viewer
from layoutbridge.engines.gpu.device import CudaDevice
from layoutbridge.engines.gpu.model import CudaModel
from layoutbridge.engines.gpu.triton.matvec import plan as matvec
from layoutbridge.planning.loops import Buffer
from layoutbridge.planning.product import EPILOGUE
from layoutbridge.planning.step import Combine, ProductStep
from layoutbridge.problem.epilogue import ACTIVATIONS


def interpret(step):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    from layoutbridge.engines.gpu.triton.call import Formula, Integer, Scalar
    from layoutbridge.engines.gpu.triton.compiler import function_of, triton_type

    call = step.call()

    def run(pointers, scalars, stream):
        def convert(x):
            if type(x) is tuple:
                return tuple(map(convert, x))
            if isinstance(x, Buffer):
                value, kind = (
                    np.uint64(pointers[x.slot] + x.offset),
                    tl.pointer_type(triton_type(x.dtype)),
                )
                assert value % x.alignment == 0
            elif isinstance(x, Scalar):
                number = x.scale.value(scalars)
                value = dtypes.scalar(
                    number.imag if x.imaginary else number.real, x.dtype.component
                )
                kind = triton_type(x.dtype)
            elif isinstance(x, Integer):
                value, kind = (
                    (np.int64(x.value), tl.int64)
                    if x.wide
                    else (np.int64(x.value).astype("i4"), tl.int32)
                )
            elif isinstance(x, Formula):
                return tl.constexpr(ACTIVATIONS[x.activation].formula)
            else:
                return tl.constexpr(triton_type(x) if isinstance(x, dtypes.DType) else x)
            return tl.tensor(TensorHandle(np.array([value]), kind), kind)

        function_of(call.kernel)[(call.programs,)](*map(convert, call.arguments))

    return run


def contract(step):
    p = step.product
    kept = (*p.batch, *p.m, *p.n)

    def run(pointers, scalars, stream):
        a, b = (
            viewer(x, p.axes, i)(pointers).astype(p.work.accumulator)
            for i, x in enumerate(p.factors)
        )
        a, b = a.conj() if p.a.conjugated else a, b.conj() if p.b.conjugated else b
        total = p.alpha.value(scalars) * (a * b).sum(tuple(range(len(kept), len(p.axes))))
        tensors = [viewer(x, kept, i)(pointers) for i, x in enumerate(p.epilogue.tensors, EPILOGUE)]
        total = prod(tensors[: len(p.epilogue.scales)], start=total)
        total = total + tensors[-1] if p.epilogue.bias else total
        if p.c is not None:
            total = total + p.beta.value(scalars) * viewer(p.c, kept, 2)(pointers).astype(a.dtype)
        total = host.activate(total, p.epilogue.activation) if p.epilogue.activation else total
        viewer(p.out, kept, 2)(pointers)[...] = total

    return run


def prepare(step, index):
    if step.engine.name == "triton":
        return backends.Launch(interpret(step))
    if isinstance(step, ProductStep):
        return backends.Launch(contract(step))
    if isinstance(step, Combine):
        step = Combine(step.inputs, step.out, step.axes, step.scales, step.work, step.op)
    return host.prepare(replace(step), None)


def simulate(device):
    """Make every call plan for ``device`` and run here."""
    models._models["cpu"] = CudaModel(device)
    backends.prepare = prepare
    # The rules go by where the memory is, and would run these calls on the host.
    rules.links_of = lambda *_: None


def allow_runtime_loop_bounds():
    """Triton 3.6's interpreter calls int() on an array of one element, which NumPy refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_further(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_further


def multiply_bfloat16():
    """The interpreter multiplies bfloat16 as integers, and casts its subnormals wrongly."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def widened(x):
        if x.dtype != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def narrowed(self, x, dtype, cast=InterpreterBuilder.cast_impl):
        if (x.dtype.scalar, dtype.scalar) == (tl.float32, tl.bfloat16):
            return TensorHandle(x.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return cast(self, widened(x) if dtype.scalar != tl.bfloat16 else x, dtype)

    InterpreterBuilder.cast_impl = narrowed
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(
        self, widened(a), widened(b), *rest
    )


def main(name, count):
    os.environ["TRITON_INTERPRET"] = "1"
    allow_runtime_loop_bounds()
    multiply_bfloat16()
    from tests import gpu_plans
    from tests.gpu_plans import CHAINS, KERNEL_NAMES, check_chains, check_kernel, check_triangles
    from tests.places import EXACT, NUMPY, TORCH
    from tests.products import check_einsums, check_matmuls

    if name in KERNEL_NAMES:
        matvec._SWEEP, matvec._SWEPT_PROGRAMS = 2, 4
        simulate(CudaDevice())
        check_kernel(name, count, [NUMPY, TORCH])
        return
    single, double = ["float16", "float32", "complex64"], ["float64", "complex128"]
    if name == "triangle":
        simulate(CudaDevice(multiprocessors=4))
        check_triangles(count, [NUMPY, TORCH], single + double)
        return
    if name == "rearranged":
        simulate(CudaDevice(multiprocessors=4))
        gpu_plans.check_real_parts(count, [NUMPY, TORCH])
        gpu_plans.check_elementwise(2 * count, [NUMPY, TORCH])
        gpu_plans.check_orders(count, [NUMPY, TORCH])
        gpu_plans.check_compact_work(TORCH)
        gpu_plans.check_odd_rows(TORCH, 64, 72, 8)
        return
    if name in CHAINS:
        simulate(CudaDevice(multiprocessors=4))
        check_chains(name, count, [NUMPY, TORCH])
        return
    device, type_sets, options = {
        "cublas alone": (CudaDevice(has_cutensor=False, has_triton=False), [single, double], {}),
        "old cublas": (CudaDevice((12, 0), cublas_version=120800), [single + double], {}),
        "cutensor": (CudaDevice(has_triton=False), [single + double], {"backend": "cutensor"}),
        "no triton": (CudaDevice(has_triton=False), [[*single, *double, "bfloat16"]], {}),
        "kernel": (
            CudaDevice(multiprocessors=4),
            [single + double, EXACT[:-1]],
            {"backend": "kernel"},
        ),
    }[name]
    simulate(device)
    for seed, types in enumerate(type_sets):
        check_matmuls(seed, count, [NUMPY, TORCH], types, **options)
        check_einsums(seed, count, [NUMPY, TORCH], types, **options)
        if device.has_triton:
            check_matmuls(seed, count // 2, [NUMPY, TORCH], types, epilogue=True, **options)
            check_einsums(seed, count // 2, [NUMPY, TORCH], types, epilogue=True, **options)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
    print("right")
