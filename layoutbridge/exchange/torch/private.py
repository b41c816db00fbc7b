"""Every private name of torch that we use, each with what serves if a release drops it.

The private ones are either much cheaper than the public route, or have none.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad


def _find(path: str, otherwise: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def proxy_mode_active() -> bool:
    """Whether ``make_fx``, which torch's compilers and exporters use, is recording."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None


class _Untransformable(torch.autograd.Function):  # type: ignore[misc]
    """``torch.func`` refuses a function that has no ``setup_context``."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _transforms_active() -> bool:
    try:
        _Untransformable.apply()
    except RuntimeError:
        return True
    return False


def _empty(device: str, shape: Any, strides: Any, dtype: Any) -> Any:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _fp32_precision(backend: str, operation: str) -> str:
    return getattr(getattr(torch.backends, backend), operation).fp32_precision


autocast_active: Callable[[], bool] = _find(
    "_C._is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
)
# Dispatch modes are how torch's compilers, exporters and profilers watch each operation.
modes_active: Callable[[], int] = _find(
    "_C._len_torch_dispatch_stack", lambda: torch.compiler.is_compiling() or proxy_mode_active()
)
_is_included = _find("_C._dispatch_tls_is_dispatch_key_included", None)
_PRE_DISPATCH = _find("_C.DispatchKey.PreDispatch", None)
# The modes of torch.export stand apart from those, and always come with a function mode.
pre_dispatch_active: Callable[[], bool] = (
    proxy_mode_active
    if None in (_is_included, _PRE_DISPATCH)
    else partial(_is_included, _PRE_DISPATCH)
)
transforms_active: Callable[[], bool] = _find(
    "_C._are_functorch_transforms_active", _transforms_active
)
jit_tracing: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)
# Negative while no tensor can have a tangent.
dual_level: Callable[[], int] = partial(getattr, forward_ad, "_current_level", 0)
increment_versions = _find("_C._increment_version", torch.autograd.graph.increment_version)
fp32_precision: Callable[[str, str], str] = _find("_C._get_fp32_precision_getter", _fp32_precision)
current_device: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
# The public route builds a Stream object, at twenty times the cost.
current_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
# These skip the dispatcher, and take half the time. torch.compile's code calls them too.
empty_on_host = _find("_C._dynamo.guards._empty_strided_cpu", partial(_empty, "cpu"))
empty_on_cuda = _find("_C._dynamo.guards._empty_strided_cuda", partial(_empty, "cuda"))
# Without it, products in forward mode run as torch's own operations.
set_forward_mode = _find("autograd.forward_ad._set_fwd_grad_enabled", None)
# Off by default, and it has no public name at all.
host_sums_in_float16: Callable[[], bool] = _find(
    "_C._get_cpu_allow_fp16_reduced_precision_reduction", lambda: True
)
profiling: Callable[[], bool] = _find("_C._autograd._profiler_enabled", lambda: False)
deterministic: Callable[[], bool] = _find(
    "_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
# Takes False. Gives None unless something, such as checkpointing, handles what autograd saves.
saved_tensor_hooks: Callable[[bool], Any] = _find(
    "_C._autograd._top_saved_tensors_default_hooks", lambda _: True
)
# What torch's functions of these names call. Without them, accelerate leaves those alone.
native_einsum, native_tensordot = _find("_VF.einsum", None), _find("_VF.tensordot", None)
grouped_mm = _find("_grouped_mm", None)
_interpreters = _find("_C._functorch.get_interpreter_stack", None)
_Guards = _find("_C._dynamo.guards.TensorGuards", None)


def active_transforms() -> set[str]:
    """Those of Vmap, Grad, Jvp and Functionalize that may be active."""
    if _interpreters is None:
        return {"Vmap", "Grad", "Jvp", "Functionalize"}
    return {interpreter.key().name for interpreter in _interpreters() or ()}


def hide_from_dynamo(function: Any) -> None:
    """Have ``torch.compile`` trace neither this function nor what it calls, without loading it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def metadata_test(*tensors: Any) -> Callable[..., bool]:
    """A test that passes only while type, device, layout, lazy signs and ``requires_grad`` stay.

    It also fails once autocast, a transform or ``jit.trace`` starts or ends, and may fail for other
    reasons, such as a tensor that is given twice.
    """
    try:
        return _Guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (TypeError, AttributeError):
        return lambda *_: False


def base_of(x: Any) -> Any:
    """The tensor of which ``x`` is a view, if it is known to be one."""
    return getattr(x, "_base", None)


def version_of(x: Any) -> int | None:
    return getattr(x, "_version", None)


def estimate(extent: Any) -> int:
    """The example's value of an extent that may be symbolic, without a guard on it."""
    if not isinstance(extent, torch.SymInt):
        return int(extent)
    try:
        hint = extent.node.hint
    except AttributeError:
        return int(extent)
    return 2 if hint is None else hint
