"""Compute an expression with our own plan, or predict whether that would be worth while."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from layoutbridge.calls import dispatch, scopes
from layoutbridge.calls.gain import gain
from layoutbridge.calls.options import Request, read_options
from layoutbridge.calls.scalar_operands import fold_scalars
from layoutbridge.core.layout import TensorSpec
from layoutbridge.engines.limits import fits
from layoutbridge.engines.models import model_of
from layoutbridge.engines.rule_steps import plan
from layoutbridge.errors import BackendError
from layoutbridge.integrations.arguments import problem_of
from layoutbridge.integrations.expression import Expression
from layoutbridge.planning.schedule import Schedule, size_of
from layoutbridge.planning.sizes import SMALL_BYTES, SMALL_FLOPS
from layoutbridge.problem.problem import Problem, operand_names

# Below this predicted gain, what a compiler could fuse with its own product is worth more.
_CLEAR_GAIN = 1.25
# Small work must also pay for the way from a compiled program into Python, and back.
_CLEAR_SMALL_GAIN = 3


def run(
    expression: Expression, tensors: Sequence[Any], out: Any = None, *, detached: bool = False
) -> Any:
    """Compute on memory. ``detached`` says that this thread may not be the caller's."""
    if (progress := expression.progress) is not None:
        expression = expression._replace(progress=_anyone)
    subscripts, request, slots = _request(expression, out is not None)
    if slots or progress is not None:
        extras = tuple([tensors[slot] for slot in slots])
        request = Request(request.choices, request.scalars, extras, None, progress)
    observe = scopes.observer(expression.site, detached) if scopes.OPEN_TRACES else None
    return dispatch.call(
        subscripts, tuple(tensors[: len(expression.inputs)]), out, request, observe
    )


def _anyone(share: float) -> None:
    """Stands for the caller's callback in the key of a cache."""


def problem_for(
    expression: Expression, specs: Sequence[TensorSpec], same_memory: bool = False
) -> Problem:
    """What ``run`` would plan for tensors with these specs."""
    subscripts, request, _ = _request(expression._replace(progress=None), False)
    ordered = [specs[slot] for slot in launch_arguments(expression)[0]]
    return problem_of(subscripts, ordered, request.choices, same_memory)


def launch_arguments(expression: Expression) -> tuple[list[int], tuple[complex, ...]]:
    """Which of its tensors fills each slot of its plan but the result's, and the plan's scalars."""
    _, request, extras = _request(expression._replace(progress=None), False)
    return [*range(len(expression.inputs)), *extras], request.scalars


def is_small(nbytes: int, flops: int) -> bool:
    return nbytes < SMALL_BYTES and flops < SMALL_FLOPS


def is_worth_our_plan(problem: Problem, framework_is_hampered: bool) -> bool:
    """A framework is hampered by what the prediction does not count, such as its casts."""
    if len(problem.factors) > 2 and _needs_slices(problem):
        return True
    if is_small(*size_of(problem)):
        return gain(problem) >= _CLEAR_SMALL_GAIN
    return framework_is_hampered or gain(problem) >= _CLEAR_GAIN


def gainful_kernels(problem: Problem) -> Schedule | None:
    """Our kernels' plan for small work, if it gains clearly where no Python has to start it.

    A compiled program is planned once, so it need not keep to the rules that spare a search.
    """
    model, size = model_of(problem.out.device), size_of(problem)
    if not (is_small(*size) and model.worth_compiling(*size)):
        return None
    try:
        theirs, ours = (
            plan(problem._replace(settings=problem.settings._replace(backend=name)), model)
            for name in ("blas", "kernel")
        )
    except BackendError:
        return None
    return ours if theirs.seconds >= _CLEAR_GAIN * ours.seconds else None


def _needs_slices(problem: Problem) -> bool:
    """A framework would try to hold each intermediate whole."""
    device = problem.out.device
    return not fits(plan(problem, model_of(device)).scratch_bytes, None, device)


@lru_cache(maxsize=1024)
def _request(expression: Expression, has_out: bool) -> tuple[str, Request, tuple[int, ...]]:
    """The subscripts, a request without its tensors, and the slots of those in its own order."""
    subscripts, count = expression.subscripts, len(expression.inputs)
    # The framework of the tensors is settled, and may be one that only stands in for the caller's.
    options = dict(expression.without("like").options)
    options |= {"alpha": expression.alpha, "beta": expression.beta, "dtype": expression.dtype}
    options["progress"] = expression.progress
    marks = {name: [slot] for slot, name in enumerate(expression.extras, count)}
    request = read_options(options | marks, has_out)
    path = request.choices.settings.path
    if expression.zero_operand:
        with_zero = expression._replace(inputs=(*expression.inputs, "")).subscripts
        zero = False if expression.dtype.kind == "b" else 0
        request = fold_scalars(with_zero, (*expression.inputs, zero), request)[2]
    names = operand_names(subscripts, count) + expression.extras
    copied = tuple((names[slot], reason) for slot, reason in expression.copied)
    choices = request.choices._replace(
        settings=request.choices.settings._replace(path=path, copied=copied)
    )
    return subscripts, Request(choices, request.scalars), tuple(slot for (slot,) in request.extras)
