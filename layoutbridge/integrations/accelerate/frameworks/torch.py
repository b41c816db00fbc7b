"""The hooks on torch's products."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.overrides import has_torch_function, has_torch_function_unary

from layoutbridge.core.layout import TensorSpec
from layoutbridge.exchange.torch import private
from layoutbridge.exchange.torch.adapter import ADAPTER
from layoutbridge.exchange.torch.private import autocast_active, deterministic, jit_tracing
from layoutbridge.exchange.torch.state import PLAIN_TYPES, has_modes
from layoutbridge.integrations.accelerate.calls import (
    Call,
    Declined,
    Framework,
    Function,
    Outline,
    Run,
    Tensors,
)
from layoutbridge.integrations.accelerate.frameworks import torch_functions as functions
from layoutbridge.integrations.accelerate.frameworks.arrays import INTEGERS, OTHER_OPTIONS, frozen
from layoutbridge.integrations.accelerate.frameworks.gradients import differentiable, profiled
from layoutbridge.integrations.accelerate.frameworks.grouped import GroupedProduct
from layoutbridge.integrations.accelerate.gates import Gate, Hook
from layoutbridge.integrations.accelerate.offers import offer, refuse

_NOT_PLAIN = "a tensor is a subclass, or is not dense"
_SINGLE = (torch.float32, torch.complex64)
_grad_enabled = torch.is_grad_enabled
_HAS_NAMES = hasattr(torch.Tensor, "has_names")


class _Torch(Framework):
    title, adapter = "torch", ADAPTER
    reader = (
        torch.Tensor, torch.nn.Parameter, has_torch_function_unary, jit_tracing, deterministic,
        attrgetter("shape"), attrgetter("dtype"), attrgetter("layout"), torch.strided,
        torch.Tensor.stride, attrgetter("requires_grad"),
    )  # fmt: skip
    size = staticmethod(torch.Tensor.numel)
    must_repeat = staticmethod(deterministic)

    def gpu_of(self, x: Any) -> int | None:
        return x.get_device() if x.is_cuda else None

    def same_memory(self, tensors: Tensors) -> bool:
        try:
            return len(tensors) == 2 and tensors[0].data_ptr() == tensors[1].data_ptr()
        except RuntimeError:
            return False

    def obstacle(self, tensors: Tensors, out: Any) -> str | None:
        # Checkpointing repeats a call, and fails unless that saves what the first did.
        if private.saved_tensor_hooks(False) is not None:
            return "checkpointing or other hooks handle its saved tensors"
        for x in tensors:
            if x.layout is not torch.strided or x.is_neg() or (_HAS_NAMES and x.has_names()):
                return "a tensor is sparse, named or lazily negated"
        first = tensors[0]
        if not first.is_cpu:
            if not first.is_cuda:
                return f"it is on {first.device.type}"
            if torch.cuda.is_current_stream_capturing():
                return "a CUDA graph is being captured"
        if first.dtype in _SINGLE and private.fp32_precision(
            "mkldnn" if first.is_cpu else "cuda", "matmul"
        ) not in ("none", "ieee"):
            return "torch is set to round float32"
        return None

    def needs_gradients(self, tensors: Tensors) -> tuple[bool, ...]:
        return tuple([x.requires_grad for x in tensors]) if _grad_enabled() else ()

    def zeros(self, spec: TensorSpec, like: Any) -> Any:
        memory = like.new_zeros(spec.span[1] // spec.unit)
        x = memory.as_strided(spec.shape, spec.strides)
        return (x.conj() if spec.conjugated else x).detach().requires_grad_(like.requires_grad)

    def rehearse(self, call: Call, tensors: Tensors, out: Any) -> Outline:
        if not any(call.needs_gradients):
            return super().rehearse(call, tensors, out)
        saved = set()

        def note(x: Any) -> None:
            saved.add(x.untyped_storage().data_ptr())

        with torch.autograd.graph.saved_tensors_hooks(note, note):
            outline = super().rehearse(call, tensors, out)
        kept = tuple([x.untyped_storage().data_ptr() in saved for x in tensors])
        return outline._replace(saved=kept)

    def finished(self, run: Run, call: Call, outline: Outline) -> Run:
        if outline.spec.conjugated or any(x.dtype != outline.spec.dtype for x in call.specs):
            raise Declined("it mixes types, or its result is lazily conjugated")
        if call.on_host and len(call.factors) > 2 and not outline.spec.dtype.is_exact:
            run = partial(_if_finite, run)
        run = profiled(run, call.function)
        return differentiable(run, call, outline) if any(call.needs_gradients) else run


def _if_finite(run: Run, tensors: Tensors, out: Any) -> Any:
    """In another order of contraction, infinities could give other results."""
    if (result := run(tensors, out)) is None:
        return None
    total = result.sum(dtype=torch.promote_types(result.dtype, torch.float32)).item()
    return result if total - total == 0 else None


def _hook(read: Callable[..., Any], default: Function) -> Hook:
    """``read`` takes a call's arguments, and gives its function, its detail and its tensors."""

    def hook(*arguments: Any, **keywords: Any) -> Any:
        try:
            function, detail, tensors = read(*arguments, **keywords)
        except TypeError:
            return refuse(default, OTHER_OPTIONS)
        # Either would see our questions. A mode makes the call again, once it has had its turn.
        if has_torch_function(tensors) or jit_tracing():
            return None
        if not PLAIN_TYPES.issuperset(map(type, tensors)):
            return refuse(function, _NOT_PLAIN)
        if has_modes() or private.transforms_active() or private.dual_level() >= 0:
            return refuse(function, "a compiler, a mode or torch.func is following the call")
        if autocast_active():
            return refuse(function, "autocast is on")
        key: tuple[Any, ...] = function, detail, _grad_enabled(), deterministic()
        try:
            for x in tensors:
                place = x.is_cpu or x.device
                key += x.shape, x.stride(), x.dtype, place, x.requires_grad, x.is_conj()
        except RuntimeError:
            return refuse(function, _NOT_PLAIN)
        return offer(key, tensors)

    return hook


def _read_pair(function: Function, a: Any, b: Any, /) -> Any:
    return function, None, (a, b)


def gates() -> list[Gate]:
    framework, linear = _Torch(), torch.nn.functional.linear
    plain = functions.Linear("torch.nn.functional.linear", framework, linear)
    biased = functions.BiasedLinear(plain.name, framework, linear)
    einsum = functions.Einsum("torch.einsum", framework, private.native_einsum)
    tensordot = functions.Tensordot("torch.tensordot", framework, private.native_tensordot)
    addmm = functions.Addmm("torch.addmm", framework, torch.addmm)
    grouped = GroupedProduct("torch.nn.functional.grouped_mm", framework, private.grouped_mm)

    def read_addmm(bias: Any, a: Any, b: Any, /) -> Any:
        return addmm, None, (a, b, bias)

    def read_grouped(a: Any, b: Any, /, offs: Any, bias: Any = None, out_dtype: Any = None) -> Any:
        if offs is None or bias is not None or out_dtype is not None:
            raise TypeError
        return grouped, None, (a, b, offs)

    def read_linear(input: Any, weight: Any, bias: Any = None) -> Any:
        if bias is None:
            return plain, None, (input, weight)
        return biased, None, (input, weight, bias)

    # torch's own functions in Python have put these arguments in one form.
    def read_einsum(subscripts: Any, operands: Any, /, *, path: Any = None) -> Any:
        if type(subscripts) is not str or type(operands) not in (list, tuple) or not operands:
            raise TypeError
        return einsum, (subscripts, path and frozen(path, INTEGERS)), operands

    def read_tensordot(a: Any, b: Any, of_a: Any, of_b: Any, /) -> Any:
        return tensordot, (frozen(of_a, INTEGERS), frozen(of_b, INTEGERS)), (a, b)

    made = [
        Gate(function.original, _hook(read, function), function)
        for function, read in (
            (plain, read_linear),
            (addmm, read_addmm),
            (grouped, read_grouped),
            (einsum, read_einsum),
            (tensordot, read_tensordot),
        )
        if function.original is not None
    ]
    for name in ("matmul", "mm", "bmm"):
        function = functions.Matmul(f"torch.{name}", framework, getattr(torch, name))
        hook = _hook(partial(_read_pair, function), function)
        others = [torch.Tensor.__matmul__, torch.linalg.matmul] * (name == "matmul")
        targets = function.original, getattr(torch.Tensor, name), *others
        made += [Gate(target, hook, function) for target in targets]
    return made


def hide(hooks: Iterable[Hook]) -> None:
    """``torch.compile`` would compile any hook that is reached after a break in its graph."""
    for hook in hooks:
        private.hide_from_dynamo(hook)
