"""An expression in torch's own operations, and when those stay within our error bound."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from string import ascii_letters
from typing import Any

import torch

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import FLOAT64, DType
from layoutbridge.core.layout import CPU, TensorSpec, cuda_index
from layoutbridge.errors import ExchangeError
from layoutbridge.exchange.torch import private
from layoutbridge.exchange.torch.adapter import device_name, dtype_of
from layoutbridge.integrations.composite import compose, is_one_product
from layoutbridge.integrations.execution import is_worth_our_plan, problem_for
from layoutbridge.integrations.expression import Expression
from layoutbridge.problem.epilogue import ACTIVATIONS

# torch runs these in one pass. Any other activation follows its formula.
_FUSED = {"relu": torch.relu, "gelu": partial(torch.nn.functional.gelu, approximate="tanh")}
_CUDA, _BFLOAT16, _FLOAT32 = torch.backends.cuda.matmul, torch.bfloat16, torch.float32


class _Operations:
    estimate = staticmethod(private.estimate)

    def cast(self, x: Any, dtype: DType) -> Any:
        return x if dtype_of(x.dtype) == dtype else x.to(getattr(torch, dtype))

    def contract(self, terms: Sequence[str], output: str, tensors: Sequence[Any]) -> Any:
        if is_matmul(terms, output) and _same_inner_extent(*tensors):
            return torch.matmul(*tensors)
        labels = "".join(dict.fromkeys("".join(terms)))
        spelling = str.maketrans(labels, ascii_letters[: len(labels)])
        result = torch.einsum(f"{','.join(terms)}->{output}".translate(spelling), *tensors)
        if len(tensors) == 1:
            return result.clone(memory_format=torch.contiguous_format)
        return result

    def zeros(self, like: Any, shape: Sequence[Any], dtype: DType) -> Any:
        return like.new_zeros(shape, dtype=getattr(torch, dtype))

    def activate(self, activation: str, x: Any) -> Any:
        if activation in _FUSED:
            return _FUSED[activation](x)
        wide = self.cast(x, dtype_of(x.dtype).accumulator)
        return ACTIVATIONS[activation].formula(wide, torch.relu, torch.sigmoid).to(x.dtype)


OPERATIONS = _Operations()


def is_matmul(terms: Sequence[Sequence[Any]], output: Sequence[Any]) -> bool:
    """Whether these labels are those of ``matmul`` on two matrices, or on stacks of them."""
    if len(terms) != 2 or min(map(len, terms)) < 2:
        return False
    (*a_batch, m, k), (*b_batch, inner, n) = terms
    shorter, batch = sorted((a_batch, b_batch), key=len)
    return (
        inner == k
        and [*output] == [*batch, m, n]
        and len({*output, k}) == len(output) + 1
        and shorter == batch[len(batch) - len(shorter) :]
    )


def _same_inner_extent(a: Any, b: Any) -> bool:
    return private.estimate(a.shape[-1]) == private.estimate(b.shape[-2])


def sums_in_full(dtype: Any, on_host: bool) -> bool:
    """Whether, as its flags now stand, torch sums products of this type as accurately as we do."""
    if dtype is _BFLOAT16:
        return on_host or not _CUDA.allow_bf16_reduced_precision_reduction
    if dtype is _FLOAT32 or dtype is torch.complex64:
        return private.fp32_precision("mkldnn" if on_host else "cuda", "matmul") in ("none", "ieee")
    if dtype is torch.float16:
        if on_host:
            return not private.host_sums_in_float16()
        return not (_CUDA.allow_fp16_reduced_precision_reduction or _CUDA.allow_fp16_accumulation)
    return dtype is torch.float64 or dtype is torch.complex128


def delegated(expression: Expression, tensors: Sequence[Any]) -> Any:
    """The product in torch's own operations, or ``None`` if ours should compute it."""
    device = device_name(tensors[0].device)
    if _obstacle(expression, tensors) or not (device == CPU or cuda_index(device) is not None):
        return None
    problem = problem_for(expression, [_spec(x, device) for x in tensors])
    work = _working_type(expression, tensors, problem.work)
    # torch has no integer products on a GPU, and Inductor generates no code for complex ones.
    if problem.work.kind != "f" or not _is_accurate(work, expression, device == CPU):
        return None
    casts = any(x.spec.dtype != work for x in problem.factors)
    if is_worth_our_plan(problem, casts or problem.settings.precision != "full"):
        return None
    return _composed(expression, tensors, work)


def required(expression: Expression, tensors: Sequence[Any], why: str) -> Any:
    """The product in torch's own operations, where torch could follow nothing else."""
    if obstacle := _obstacle(expression, tensors):
        raise ExchangeError(f"This call must run as torch's own operations, as {why}. {obstacle}")
    device = tensors[0].device.type
    work = problem_for(expression, [_spec(x, CPU) for x in tensors]).work
    work = _working_type(expression, tensors, work)
    if not (work.is_exact or _is_accurate(work, expression, device == CPU)):
        work = dtypes.promote(work, FLOAT64)
    return _composed(expression, tensors, work)


def _obstacle(expression: Expression, tensors: Sequence[Any]) -> str | None:
    if expression.needs_plan:
        return "Omit backend=, copy=False, memory_limit=, progress= and casting='unsafe'."
    if len(expression.extents(tensors)) > len(ascii_letters):
        return f"Use at most {len(ascii_letters)} labels."
    return None


def _spec(x: Any, device: str) -> TensorSpec:
    shape, strides = (tuple(map(private.estimate, each)) for each in (x.shape, x.stride()))
    return TensorSpec(shape, strides, dtype_of(x.dtype), device)


def _working_type(expression: Expression, tensors: Sequence[Any], work: DType) -> DType:
    """A 16-bit type serves only where torch would round to it once."""
    rounds_once = (
        expression.dtype == work
        and expression.alpha == 1
        and not expression.extras
        and expression.activation in (None, "relu")
        and is_one_product(_without_units(expression, tensors))
        and sums_in_full(getattr(torch, work), tensors[0].device.type == CPU)
    )
    return work if rounds_once else work.accumulator


def _without_units(expression: Expression, tensors: Sequence[Any]) -> Expression:
    """An axis of extent 1 adds no term to a sum, but may leave another to sum alone."""
    inputs = (
        "".join(label for label, n in zip(labels, x.shape, strict=True) if private.estimate(n) != 1)
        for labels, x in zip(expression.inputs, tensors, strict=False)
    )
    return expression._replace(inputs=tuple(inputs))


def _is_accurate(work: DType, expression: Expression, on_host: bool) -> bool:
    allowed_tf32 = expression.option("precision") == "tf32" and not on_host
    return allowed_tf32 or sums_in_full(getattr(torch, work), on_host)


def _composed(expression: Expression, tensors: Sequence[Any], work: DType) -> Any:
    # The operands have had their casts, and autocast would narrow the working type again.
    device = tensors[0].device.type
    with torch.autocast(device, enabled=False) if private.autocast_active() else nullcontext():
        return compose(expression, tensors, OPERATIONS, work, work).contiguous()
