"""The migration of plans that were pickled in format 1. Only ``pickle`` imports this module.

Such a pickle holds the planner's own objects, of classes that are gone. It names this module
first, whose import puts stand-ins in the place of the others. They only keep their contents.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from layoutbridge.calls import plans
from layoutbridge.calls.options import is_extreme
from layoutbridge.calls.stored import Record
from layoutbridge.core.layout import CPU


class _Tuple(tuple[Any, ...]):
    def __new__(cls, *items: Any) -> _Tuple:
        return super().__new__(cls, items)


class _Dataclass:
    def __setstate__(self, values: list[Any]) -> None:
        self.values = values


class _Enum:
    """A member is pickled by value or by name, depending on the version of Python."""

    def __call__(self, value: Any) -> Any:
        return value

    def __getattr__(self, name: str) -> Any:
        return _FACTORS.index(name) if name in _FACTORS else name


_FACTORS = ("ZERO", "ONE", "INTEGER", "REAL", "COMPLEX")


def _each(stand_in: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), stand_in)


_MODULES: dict[str, dict[str, Any]] = {
    "dtypes": {"named": str},
    "layout": _each(_Tuple, "TensorSpec"),
    "planning.cuda": _each(_Dataclass, "CudaModel"),
    "planning.cuda_device": _each(_Dataclass, "CudaDevice"),
    "planning.direct": _each(_Dataclass, "Direct") | _each(_Tuple, "Lanes Shares"),
    "planning.equation": _each(_Tuple, "Equation"),
    "planning.held": _each(_Dataclass, "Held"),
    "planning.host": _each(_Dataclass, "HostModel"),
    "planning.host_machine": _each(_Dataclass, "Machine"),
    "planning.host_steps": _each(_Dataclass, "BlockedGemm SpreadGemm TiledCopy TiledProduct")
    | _each(_Tuple, "Cut Mover Pack Tile")
    | _each(_Enum(), "Access Ahead"),
    "planning.planner": _each(_Tuple, "Schedule"),
    "planning.problem": _each(_Tuple, "Problem Settings") | _each(_Enum(), "Factor"),
    "planning.split": _each(_Dataclass, "Split SplitProduct"),
    "planning.steps": _each(_Dataclass, "Combine Contract Fill Gemm GemmArgs Reduce")
    | _each(_Tuple, "Axis Buffer Fused Product Scale"),
    "planning.subscripts": _each(_Tuple, "Subscripts"),
    "planning.swept": _each(_Dataclass, "Swept"),
    "planning.tiled": _each(_Dataclass, "Tiled") | _each(_Tuple, "Tile"),
    "planning.tiling": _each(_Dataclass, "TiledCombine"),
    "planning.transform": _each(_Dataclass, "Transform"),
}
for _name, _contents in _MODULES.items():
    _module = sys.modules[f"layoutbridge.{_name}"] = ModuleType(f"layoutbridge.{_name}")
    vars(_module).update(_contents)

# The fields of format 1's classes, in their order.
_SUBSCRIPTS = "inputs output exact"
_SPEC = "shape strides dtype device conjugated negated byte_swapped byte_strides alignment"
_SETTINGS = (
    "factors dtype copy precision backend allow_transposed_out op scalar_types reused activation "
    "zero_operand"
)
_GPU = "capability multiprocessors shared_bytes cublas_version has_cutensor has_triton slow_float64"


class Plan(plans.Plan):
    """What a pickle of format 1 makes first. Its state turns it into a plan of today."""

    def __setstate__(self, state: Record) -> None:
        object.__setattr__(self, "__class__", plans.Plan)
        self.__setstate__(_in_format_2(state))


def _by_name(fields: str, values: Any) -> dict[str, Any]:
    return dict(zip(fields.split(), values, strict=True))


def _in_format_2(old: dict[str, Any]) -> Record:
    problem, model, *_ = old["_schedule"]
    (inputs, output, _), names, factors, extras, out, _, posed, out_is_new = problem
    specs = [*zip(names, factors, strict=True), *extras, ("out", out)]
    tensors = {name: _by_name(_SPEC, spec) for name, spec in specs}
    # The result keeps its type, where the rules of promotion have changed since.
    kept = {
        "dtype": tensors["out"]["dtype"],
        "scalar_types": (),
        "extreme_factor": any(map(is_extreme, old["_scalars"])),
    }
    form, on_cpu = old["_form"], tensors["out"]["device"] == CPU
    return {
        "format": 2,
        "form": _by_name(_SUBSCRIPTS, form) if isinstance(form, tuple) else form,
        "count": old["_count"],
        "settings": _by_name(_SETTINGS, old["_settings"]) | kept,
        "scalars": old["_scalars"],
        "like": old["_like"],
        # What tuning found was one of the old planner's routes.
        "rank": None,
        "notes": (),
        "problem": {
            "inputs": inputs,
            "output": output,
            "tensors": tensors,
            "settings": _by_name(_SETTINGS, posed) | kept,
            "same_memory": False,
            "out_is_new": out_is_new,
        },
        "gpu": None if on_cpu else _by_name(_GPU, model.values[0].values),
    }
