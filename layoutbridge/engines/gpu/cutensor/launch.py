"""Contractions, reductions and elementwise operations by cuTENSOR."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from nvmath.bindings import cutensor as ct

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import FLOAT32, FLOAT64, DType
from layoutbridge.engines.gpu.vendor import DATA_TYPES, WORKSPACE_LIMIT, Descriptors, HostScalars
from layoutbridge.engines.registry import Launch
from layoutbridge.errors import BackendError
from layoutbridge.planning.loops import Axes, Buffer
from layoutbridge.planning.step import Combine, ProductStep, Reduce, Step

_Operator = ct.Operator
_OPERATORS = {
    "add": _Operator.OP_ADD,
    "multiply": _Operator.OP_MUL,
    "max": _Operator.OP_MAX,
    "min": _Operator.OP_MIN,
}


def prepare(step: Step, index: int) -> Launch:
    operation = _Operation(_handle(index))
    if isinstance(step, ProductStep):
        return _contract(operation, step)
    if isinstance(step, Reduce):
        return _reduce(operation, step)
    if isinstance(step, Combine):
        return _combine(operation, step)
    raise BackendError(f"cuTENSOR cannot run the step '{step}'.")


@cache
def _handle(index: int) -> int:
    return int(ct.create())


def _compute(dtype: DType, precision: str = "full") -> Any:
    if dtype.component == FLOAT64:
        return ct.ComputeDesc.COMPUTE_64F()
    tf32 = precision == "tf32" and dtype.component == FLOAT32
    return ct.ComputeDesc.COMPUTE_TF32() if tf32 else ct.ComputeDesc.COMPUTE_32F()


class _Operation(Descriptors):
    """The descriptors and the plan of one step."""

    def __init__(self, handle: int) -> None:
        super().__init__()
        self.handle = handle

    def tensor(self, buffer: Buffer, axes: Axes, position: int) -> tuple[int, list[int], int]:
        """A descriptor, its modes and its operator. An axis of stride zero is left out."""
        strides = [axis.strides[position] for axis in axes]
        modes = sorted((i for i, stride in enumerate(strides) if stride), key=strides.__getitem__)
        descriptor = ct.create_tensor_descriptor(
            self.handle,
            len(modes),
            [axes[i].extent for i in modes],
            [strides[i] for i in modes],
            DATA_TYPES[buffer.dtype],
            buffer.alignment,
        )
        operator = _Operator.OP_CONJ if buffer.conjugated else _Operator.OP_IDENTITY
        return self.own(descriptor, ct.destroy_tensor_descriptor), modes, operator

    def plan(self, descriptor: int, limit: int = 0) -> tuple[int, int]:
        """The plan for an operation, and the workspace that it needs."""
        self.own(descriptor, ct.destroy_operation_descriptor)
        preference = ct.create_plan_preference(self.handle, ct.Algo.DEFAULT, ct.JitMode.NONE)
        self.own(preference, ct.destroy_plan_preference)
        # The library's own cache would make a plan depend on the calls before it.
        mode = np.array(ct.CacheMode.NONE, "i4")
        ct.plan_preference_set_attribute(
            self.handle, preference, ct.PlanPreferenceAttribute.CACHE_MODE, mode.ctypes.data, 4
        )
        plan = self.own(ct.create_plan(self.handle, descriptor, preference, limit), ct.destroy_plan)
        size = np.zeros(1, "u8")
        attribute = ct.PlanAttribute.REQUIRED_WORKSPACE
        ct.plan_get_attribute(self.handle, plan, attribute, size.ctypes.data, size.nbytes)
        return plan, int(size[0])


def _addresses(buffers: tuple[Buffer, ...], pointers: list[int]) -> list[int]:
    return [pointers[buffer.slot] + buffer.offset for buffer in buffers]


def _contract(operation: _Operation, step: ProductStep) -> Launch:
    p, c = step.product, step.product.c or step.product.out
    # C and D must have one descriptor.
    result = p.out._replace(alignment=min(p.out.alignment, c.alignment))
    a, b, out = (operation.tensor(x, p.axes, i) for i, x in enumerate((p.a, p.b, result)))
    compute = _compute(p.work, p.precision)
    descriptor = ct.create_contraction(operation.handle, *a, *b, *out, *out[:2], compute)
    plan, workspace = operation.plan(descriptor, WORKSPACE_LIMIT)
    host = HostScalars([p.alpha, None if p.c is None else p.beta], p.work.accumulator)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        alpha, beta, _ = host.fixed or host.of(scalars)
        a, b, addend, out = _addresses((p.a, p.b, c, p.out), pointers)
        spare = pointers[-1] if workspace else 0
        ct.contract(
            operation.handle, plan, alpha, a, b, beta, addend, out, spare, workspace, stream
        )

    return Launch(run, workspace)


def _reduce(operation: _Operation, step: Reduce) -> Launch:
    axes = (*step.kept, *step.summed)
    source, out = (operation.tensor(x, axes, i) for i, x in enumerate(step.buffers))
    descriptor = ct.create_reduction(
        operation.handle, *source, *out, *out[:2], _Operator.OP_ADD, _compute(step.work)
    )
    plan, workspace = operation.plan(descriptor, WORKSPACE_LIMIT)
    host = HostScalars([step.scale, None], step.work)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        alpha, zero, _ = host.fixed or host.of(scalars)
        source, out = _addresses(step.buffers, pointers)
        spare = pointers[-1] if workspace else 0
        ct.reduce(operation.handle, plan, alpha, source, zero, out, out, spare, workspace, stream)

    return Launch(run, workspace)


def _combine(operation: _Operation, step: Combine) -> Launch:
    buffers = list(step.buffers)
    if len(step.inputs) > 1:
        # The last input and the result must have equal descriptors.
        common = min(buffer.alignment for buffer in buffers[-2:])
        buffers[-2:] = [buffer._replace(alignment=common) for buffer in buffers[-2:]]
    *inputs, out = (operation.tensor(x, step.axes, i) for i, x in enumerate(buffers))
    work = dtypes.promote(*(buffer.dtype for buffer in step.buffers)).accumulator
    described = operation.handle, *(part for tensor in inputs for part in tensor), *out[:2]
    create, execute = (
        (ct.create_permutation, ct.permute),
        (ct.create_elementwise_binary, ct.elementwise_binary_execute),
        (ct.create_elementwise_trinary, ct.elementwise_trinary_execute),
    )[len(inputs) - 1]
    descriptor = create(*described, *[_OPERATORS[step.op]] * (len(inputs) - 1), _compute(work))
    plan, _ = operation.plan(descriptor)
    host = HostScalars(step.scales, _scalar_type(operation.handle, descriptor))

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        factors = host.fixed or host.of(scalars)
        *sources, out = _addresses(step.buffers, pointers)
        scaled = (x for pair in zip(factors, sources, strict=False) for x in pair)
        execute(operation.handle, plan, *scaled, out, stream)

    return Launch(run)


def _scalar_type(handle: int, descriptor: int) -> DType:
    code, attribute = np.zeros(1, "i4"), ct.OperationDescriptorAttribute.SCALAR_TYPE
    ct.operation_descriptor_get_attribute(handle, descriptor, attribute, code.ctypes.data, 4)
    return dtypes.named(next(name for name, known in DATA_TYPES.items() if known == code[0]))
