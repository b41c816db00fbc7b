"""A plan as a small record of plain values, which is planned again when it is loaded.

The record holds what was asked and none of the steps, so the planner is free to change. Any
change to what a key means needs a new ``FORMAT``, and a migration from this one.
"""

from __future__ import annotations

from dataclasses import asdict
from math import inf
from typing import Any

from layoutbridge.core.dtypes import named
from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.engines import models
from layoutbridge.engines.limits import plan_within
from layoutbridge.errors import OptionError
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule
from layoutbridge.problem.problem import Form, pose
from layoutbridge.problem.settings import Factor, Settings
from layoutbridge.problem.subscripts import Subscripts

FORMAT = 2
Record = dict[str, Any]


def record_of(fields: dict[str, Any]) -> Record:
    """The record of a plan with these fields. A stream or a callback is not kept."""
    form, steps, rank = fields["_form"], fields["_schedule"], fields["_rank"]
    problem = steps.problem
    return {
        "format": FORMAT,
        "form": _changed(form) if isinstance(form, Subscripts) else _plain(form),
        "count": fields["_count"],
        "settings": _changed(fields["_settings"]._replace(progress=False)),
        "scalars": fields["_scalars"],
        "like": fields["_like"],
        "rank": rank,
        "notes": () if rank is None else steps.notes,
        # The call as the planner sees it, where scalar operands have become part of alpha.
        "problem": {
            "inputs": problem.equation.inputs,
            "output": problem.equation.output,
            "tensors": {name: _changed(spec) for name, spec in problem.specs.items()},
            "settings": _changed(problem.settings._replace(progress=False)),
            "same_memory": any(x.same_as for x in problem.factors),
            "out_is_new": problem.out_is_new,
        },
        "gpu": None if problem.out.device == CPU else asdict(steps.model.device),
        "default_limit": _default_limit(steps),
    }


def _default_limit(steps: Schedule) -> float:
    """A limit that gives the same slices as the device's default did."""
    is_sliced = any(step.engine.name == "slices" for step in steps.steps)
    return steps.scratch_bytes if is_sliced and not steps.problem.settings.progress else inf


def fields_of(record: Record) -> dict[str, Any]:
    """The fields of the plan that a record describes."""
    if record["format"] != FORMAT:
        raise OptionError(
            f"This plan was stored in format {record['format']}, and this layoutbridge reads up to "
            f"format {FORMAT}. Install a newer one, or make the plan again."
        )
    form = record["form"]
    return {
        "_form": Subscripts(**form) if isinstance(form, dict) else form,
        "_count": record["count"],
        "_settings": _settings(record["settings"]),
        "_schedule": _planned(record),
        "_scalars": record["scalars"],
        "_like": record["like"],
        "_stream": None,
        "_rank": record["rank"],
        "_progress": None,
    }


def _planned(record: Record) -> Schedule:
    stored = record["problem"]
    inputs, output = stored["inputs"], stored["output"]
    form: Form = None if record["form"] is None else Subscripts(inputs, output, is_einsum=False)
    tensors = [
        (name, TensorSpec(**spec | {"dtype": named(spec["dtype"])}))
        for name, spec in stored["tensors"].items()
    ]
    factors, keyed = [spec for _, spec in tensors[: len(inputs)]], dict(tensors[len(inputs) :])
    problem = pose(form, factors, keyed, _settings(stored["settings"]), stored["same_memory"])
    problem = problem._replace(out_is_new=stored["out_is_new"])
    # A GPU is not asked for its memory, as there may be none.
    default = None if record["gpu"] is None else record.get("default_limit", inf)
    steps = plan_within(problem, _model(record["gpu"]), record["rank"] or 0, default)
    return steps._replace(notes=record["notes"] or steps.notes)


def _model(gpu: dict[str, Any] | None) -> Model:
    """Loading needs no GPU, and starts none. A call on another card plans once more."""
    if gpu is None:
        return models.model_of(CPU)
    device = load("layoutbridge.engines.gpu.device").CudaDevice(**gpu)
    model: Model = load("layoutbridge.engines.gpu.model").CudaModel(device)
    return model


def _changed(values: Any) -> dict[str, Any]:
    """The fields of a named tuple that differ from their defaults."""
    defaults = values._field_defaults
    return {
        name: _plain(value)
        for name, value in values._asdict().items()
        if name not in defaults or value != defaults[name]
    }


def _plain(value: Any) -> Any:
    """The built-in value behind a subclass, such as a type's name or an enum's number."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, str):
        return str(value)
    return int(value) if isinstance(value, Factor) else value


def _settings(stored: dict[str, Any]) -> Settings:
    settings = Settings(**stored)
    return settings._replace(
        factors=tuple(map(Factor, settings.factors)),
        dtype=settings.dtype and named(settings.dtype),
        promoted=settings.promoted and named(settings.promoted),
        scalar_types=tuple(map(named, settings.scalar_types)),
    )
