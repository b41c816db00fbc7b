"""Valid products, with random layouts, types, frameworks, options and backends."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from string import ascii_letters
from typing import Any

import numpy as np

import layoutbridge as lb
from layoutbridge.calls.options import read_elementwise_options
from layoutbridge.calls.plans import make_plan
from layoutbridge.problem.operands import KEYWORD_ROLES
from stress.case import Case
from tests.cases import einsum_case, matmul_shapes, random_extent
from tests.places import FLOATS
from tests.products import check_product
from tests.sliced import least_limit

# Fewer than the plan cache holds, so that many threads run the same prepared calls.
_CACHED_LAYOUTS = 100


def matmul(case: Case) -> None:
    _check(case, None, _matmul_shapes(case), lb.matmul)


def einsum(case: Case) -> None:
    _check(case, *einsum_case(case.rng), lb.einsum)


def cached(case: Case) -> None:
    """New values and addresses in layouts that earlier cases have used."""
    layouts = np.random.default_rng([case.rng.integers(_CACHED_LAYOUTS)])
    fixed = case._replace(rng=layouts, compiles=False)
    subscripts, shapes = _any_product(fixed)
    _check(fixed, subscripts, shapes, lb.matmul if subscripts is None else lb.einsum, case.values)


def tensordot(case: Case) -> None:
    rng = case.rng
    a, b = (
        [random_extent(rng, 6) % 7 or case.pick([0, 2, 2]) for _ in range(rng.integers(5))]
        for _ in "ab"
    )
    count = rng.integers(min(len(a), len(b)) + 1)
    of_a, of_b = (rng.permutation(len(x))[:count].tolist() for x in (a, b))
    left, right = list(ascii_letters[: len(a)]), list(ascii_letters[26 : 26 + len(b)])
    for i, j in zip(of_a, of_b, strict=True):
        b[j], right[j] = a[i], left[i]
    kept = "".join(x for x in left + right if (x in left) != (x in right))
    axes = [i - len(a) * case.chance(0.3) for i in of_a], of_b

    def run(_: str, x: Any, y: Any, **options: Any) -> Any:
        return lb.tensordot(x, y, axes, **options)

    _check(case, f"{''.join(left)},{''.join(right)}->{kept}", [tuple(a), tuple(b)], run)


def planned(case: Case) -> None:
    """A plan that is explained, perhaps pickled, and then called or bound."""

    def run(*arguments: Any, **options: Any) -> Any:
        plan = lb.plan(*arguments, **options)
        assert f"{plan.copied_bytes:,} bytes" in str(plan)
        assert not (plan.copied_bytes and options.get("copy") is False)
        plan = pickle.loads(pickle.dumps(plan)) if case.chance(0.5) else plan
        tensors = [x for x in arguments if not isinstance(x, str)]
        named = {x: options[x] for x in (*KEYWORD_ROLES, "stream") if x in options}
        if case.chance(0.8 if case.compiles else 0.3):
            return plan.bind(*tensors, **named)()
        return plan(*tensors, **named)

    _check(case, *_any_product(case), run)


def sliced(case: Case) -> None:
    """Under a limit on memory that lies between the least possible and what the whole takes."""
    share, reports = case.pick([0, 0.02, 0.2, 0.7]), []

    def run(*arguments: Any, **options: Any) -> Any:
        least, whole = least_limit(*arguments, **options), lb.plan(*arguments, **options)
        limit = options["memory_limit"] = least + share * max(whole.scratch_bytes - least, 0)
        assert lb.plan(*arguments, **options).scratch_bytes <= limit
        function = lb.einsum if isinstance(arguments[0], str) else lb.matmul
        return function(*arguments, progress=reports.append if watched else None, **options)

    watched = case.chance(0.2)
    subscripts, shapes = einsum_case(case.rng, case.pick([1, 2, 3, 3, 4, 5]))
    longer = [tuple({2: 6, 4: 11}.get(n, n) for n in shape) for shape in shapes]
    _check(case, *((subscripts, longer) if case.chance(0.7) else (None, _matmul_shapes(case))), run)
    assert not watched or (reports == sorted(reports) and reports[-1] == 1), reports


def _any_product(case: Case) -> tuple[str | None, Any]:
    return (None, _matmul_shapes(case)) if case.chance(0.5) else einsum_case(case.rng)


def _matmul_shapes(case: Case) -> Any:
    if not (case.compiles and case.chance(0.15)):
        return matmul_shapes(case.rng, case.pick([12, 12, 40, 100]))
    # Sizes past the switch to kernels: tiny batches, a skinny, a deep and a plain product.
    ranges = case.pick(
        [
            [(20_000, 40_000), (1, 7), (1, 7), (1, 7)],
            [(1, 2), (20_000, 60_000), (8, 32), (1, 9)],
            [(1, 2), (1, 17), (30_000, 70_000), (1, 17)],
            [(1, 3), (400, 600), (400, 600), (400, 600)],
        ]
    )
    count, m, k, n = (int(case.rng.integers(*limits)) for limits in ranges)
    return (count, m, k), case.pick([(count, k, n), (k, n)])


def draw_placement(case: Case, types: list[str]) -> dict[str, Any]:
    """The options that every call takes."""
    options: dict[str, Any] = {}
    machine = case.machine
    if case.compiles and "kernel" in machine.backends and case.chance(0.5):
        options["backend"] = "kernel"
    elif case.chance(0.2) and (not machine.is_gpu or set(types) <= set(FLOATS)):
        options["backend"] = case.pick([x for x in machine.backends if x != "kernel"])
    if case.chance(0.1):
        options["like"] = case.pick(case.places()).framework
    if case.chance(0.05):
        options["copy"] = False
    if machine.streams and case.chance(0.1):
        options["stream"] = case.pick(case.pick(machine.streams))
    return options


def relenting(case: Case, function: Callable[..., Any]) -> Callable[..., Any]:
    """Call again without an option that was refused. A write by the refused call then shows."""

    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except lb.CopyRequiredError:
            if options.pop("copy", None) is not False:
                raise
            _require_needed(case, function, arguments, options)
        except lb.BackendError as error:
            # A backend may decline work, but may not fail at it.
            if "Omit backend=" not in str(error) or not options.pop("backend", None):
                raise
        return call(*arguments, **options)

    return call


def _require_needed(
    case: Case, function: Callable[..., Any], arguments: Any, options: dict[str, Any]
) -> None:
    """A refusal under ``copy=False`` is needless if some backend has a plan with no copy."""
    if (planner := _PLANNERS.get(function, lb.plan)) is None:
        return
    for backend in [options["backend"]] if "backend" in options else [None, *case.machine.backends]:
        for copy in (None, False):
            chosen = options | {"backend": backend, "copy": copy}
            with suppress(lb.BackendError, lb.CopyRequiredError):
                plan = planner(*arguments, **chosen)
                assert plan.copied_bytes, f"copy=False was refused needlessly:\n{plan}"


def _plan_elementwise(
    subscripts: str, *operands: Any, op: str, scales: Any, out: Any = None, **options: Any
) -> lb.Plan:
    request = read_elementwise_options(options, op, scales, len(operands))
    return make_plan(subscripts, operands, out, request)


# The other functions take the arguments of ``lb.plan``.
_PLANNERS = {lb.elementwise: _plan_elementwise}
_PLANNERS |= dict.fromkeys([lb.ragged_matmul, lb.gather_matmul, lb.grouped_matmul])


def _check(
    case: Case, subscripts: str | None, shapes: Any, run: Callable[..., Any], fill: Any = None
) -> None:
    types = case.types()
    options = draw_placement(case, types)
    if case.chance(0.4 if case.compiles else 0.05):
        options["precision"] = case.pick(["tf32", "split"])
    run = case.ordered(relenting(case, run))
    fill = fill or (case.extreme_values if case.chance(0.05) else case.values)
    options |= {"fill": fill, "epilogue": case.chance(0.1)}
    check_product(case.rng, case.places(), types, subscripts, shapes, run, **options)
