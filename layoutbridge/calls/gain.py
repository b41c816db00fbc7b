"""How much faster than the vendor's library alone a call is predicted to be."""

from __future__ import annotations

from layoutbridge.engines import models
from layoutbridge.engines.rule_steps import links_for
from layoutbridge.errors import BackendError, CopyRequiredError
from layoutbridge.planning.schedule import schedule, size_of
from layoutbridge.problem.problem import Problem


def gain(problem: Problem) -> float:
    """The estimated time with BLAS or cuBLAS and plain copies, over that of our own plan.

    Asking allocates, compiles and runs nothing. Small work goes to that library anyway.
    """
    library = model = models.model_of(problem.out.device)
    if not model.worth_compiling(*size_of(problem)) or links_for(problem, model):
        return 1.0
    for backend in [*model.backends][1:]:
        library = library.without(backend, "Left out.")
    plain = problem._replace(settings=problem.settings._replace(backend=None, copy=True))
    try:
        theirs = schedule(plain, library).seconds
    except (BackendError, CopyRequiredError):
        return float("inf")
    return theirs / max(schedule(problem, model).seconds, 1e-9)
