"""torch's grouped product on a CPU, as a ragged product of ours."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU
from layoutbridge.engines import kernel_cache, models
from layoutbridge.errors import ShapeError
from layoutbridge.integrations.accelerate.calls import (
    Call,
    Declined,
    Function,
    Mode,
    Run,
    Tensors,
    describe,
)
from layoutbridge.integrations.accelerate.choice import TOO_SHORT, Choice
from layoutbridge.integrations.accelerate.frameworks.gradients import profiled
from layoutbridge.integrations.accelerate.work import Work
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.problem import Form

_LEAST_BYTES = 256 << 10
# With more rows than this in a group, torch makes the better use of bfloat16 units.
_FEW_ROWS = 16


class _GroupedChoice(Choice):
    """Which kernels a call needs depends on its groups' sizes, so any call may miss one."""

    def decide(self, tensors: Tensors, out: Any) -> None:
        if self.mode is Mode.MEASURING and not self.samples:
            return
        call = self.call = describe(self.function, None, tensors, None)
        a, b, offs = tensors
        if not all(x.is_cpu and x.numel() for x in tensors):
            raise Declined("it is empty, or not on a CPU")
        if any(call.needs_gradients) and (b.ndim == 2 or a.stride(1) != 1):
            raise Declined("its gradients need another kind of grouping")
        if self.mode is not Mode.EVERYTHING:
            units = models.model_of(CPU).machine.bfloat16_units  # type: ignore[attr-defined]
            if a.nbytes + b.nbytes < _LEAST_BYTES:
                raise Declined(TOO_SHORT)
            if a.dtype == torch.bfloat16 and units and len(a) > _FEW_ROWS * len(offs):
                raise Declined("torch already uses the processor's bfloat16 units")
        # torch refuses some strides, and pads the rows of some results.
        outline = self.outline or self.function.framework.rehearse(call, tensors, None)
        if not outline.spec.layout.is_compact:
            raise Declined("torch pads the rows of its result")
        self.price(call, Work(call))
        self.ours, self.run = self.theirs / 2, profiled(self._multiply, self.function)

    def _multiply(self, tensors: Tensors, out: Any) -> Any:
        run = self.run
        try:
            with kernel_cache.compiling_only_if(lambda: self.mode is not Mode.MEASURING):
                if self.call and any(self.call.needs_gradients):
                    return AcceleratedGroups.apply(*tensors)
                return _product(*tensors)
        except ShapeError:
            return None
        except kernel_cache.NotCompiled:
            if run and self.call:
                self.run, self.pending = None, partial(_compile, self.call, tensors[2].clone(), run)
            return None


def _product(a: Any, b: Any, offs: Any) -> Any:
    sizes = offs.numpy().astype("int64")
    sizes[1:] -= sizes[:-1].copy()
    return load("layoutbridge.groups.ragged").on_memory(False, a, b, sizes, None, {})


def _compile(call: Call, offs: Any, run: Run) -> Run:
    """Make the call on stand-ins, since the program may free or resize its own tensors."""
    (a, b), like = call.factors, torch.empty(0, dtype=getattr(torch, str(call.specs[0].dtype)))
    one = b._replace(strides=(0, *b.strides[1:])) if len(b.shape) == 3 else b
    zeros = call.function.framework.zeros
    _product(zeros(a, like), zeros(one, like), offs)
    return run


class AcceleratedGroups(torch.autograd.Function):  # type: ignore[misc]
    """Its gradients are grouped products in turn, and lie as torch's do."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, offs: Any) -> Any:
        of_a, of_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if of_b else None, b if of_a else None, offs)
        ctx.b_is_turned = b.stride()[1:] == (1, b.shape[1])
        return _product(a, b, offs)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, Any, None]:
        a, b, offs = ctx.saved_tensors
        product, of_b = partial(torch.nn.functional.grouped_mm, offs=offs), None
        if ctx.needs_input_grad[1]:
            of_b = product(grad.mT, a).mT if ctx.b_is_turned else product(a.mT, grad)
        return product(grad, b.mT) if ctx.needs_input_grad[0] else None, of_b, None


class GroupedProduct(Function):
    least, keywords, choice = 8192, ("offs",), _GroupedChoice

    def form(self, detail: Any, shapes: Sequence[Shape]) -> Form:
        """The contraction with the same operands, for the report."""
        if len(shapes[0]) != 2:
            raise Declined("its first operand is a stack")
        return "mk,gkn->mn" if len(shapes[1]) == 3 else "mk,kn->mn"

    def trace(self, call: Call, work: Work) -> None:
        (m, k), b, (count,) = (spec.shape for spec in call.specs)
        m, k = (max(m // count, 1), k) if len(b) == 3 else (m, max(k // count, 1))
        work.gemms += [(count, m, b[-1], k)]
