"""The products of listed pairs of tensors that are nothing but memory.

Pairs of matrices that agree in their types, frameworks and device make one table and one launch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layoutbridge.calls import cache, dispatch, scopes
from layoutbridge.calls.fast import SHORTCUTS
from layoutbridge.calls.options import DEFAULTS, Choices, Request
from layoutbridge.calls.reading import home_of, read
from layoutbridge.calls.running import quiet, reraise
from layoutbridge.core import dtypes
from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU, TensorSpec, cuda_index, require_supported_device
from layoutbridge.core.memory import ADDRESS_LIMIT, address_of
from layoutbridge.engines import models, registry
from layoutbridge.errors import LayoutBridgeError, OptionError, ShapeError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.groups.problem import FEW_GROUPS, K, M, N, planner_for
from layoutbridge.groups.ragged import PREPARED_BYTES, request_of
from layoutbridge.groups.separation import require_writable
from layoutbridge.groups.stacks import ADDRESS, COLUMNS, DOWN, ROWS, Kind, Stack, stack_of
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.groups import Listed, Pair, product_of
from layoutbridge.planning.modes import Contraction, terms_of
from layoutbridge.planning.routes import Model
from layoutbridge.planning.schedule import Schedule, scale_of, schedule
from layoutbridge.problem.problem import Problem, pose
from layoutbridge.problem.settings import Factor

_FORM, _CUDA = "grouped_matmul", f"{__package__}.cuda"
_FEW_BYTES = 1 << 20


class Prepared(NamedTuple):
    """``run`` is ``None`` where the device has no launch for a table."""

    run: registry.Run | None
    schedule: Schedule
    result: Adapter
    out: TensorSpec


class _Batch(NamedTuple):
    """``numbers`` are the places of its pairs in the lists, or ``None`` for all."""

    numbers: list[int] | None
    table: Any
    prepared: Prepared


def on_memory(a: list[Any], b: list[Any], outs: list[Any] | None, options: Any) -> list[Any]:
    plain = outs is None and not (options or scopes.LIVE)
    if plain and len(a) <= FEW_GROUPS and (results := _by_shortcuts(a, b)) is not None:
        return results
    observe = scopes.observer() if scopes.LIVE else None
    return call(a, b, outs, request_of(options, outs is not None), observe)


def _by_shortcuts(a: list[Any], b: list[Any]) -> list[Any] | None:
    """A few products take less time than their table would, unless they are large on the host."""
    tensors = a + b
    if not all(SHORTCUTS[type(x)] for x in tensors):
        return None
    if all(getattr(x, "is_cuda", False) for x in tensors):
        return [*map(_alone, range(len(a)), a, b)]
    # A tensor with no strided memory has no size in bytes either.
    with suppress(RuntimeError):
        if sum([x.nbytes for x in tensors]) < _FEW_BYTES:
            results = [SHORTCUTS[type(x)](None, x, y, None) for x, y in zip(a, b, strict=True)]
            return None if any(x is None for x in results) else results
    return None


def _alone(number: int, a: Any, b: Any) -> Any:
    if (result := SHORTCUTS[type(a)](None, a, b, None)) is not None:
        return result
    with about_pair(number):
        return dispatch.call(None, (a, b), None, DEFAULTS)


def require_no_tensor(request: Request) -> None:
    if names := request.choices.extras:
        raise OptionError(
            f"grouped_matmul takes no {names[0]}=, as its results differ in shape. "
            "To add to each product, pass out= and beta=."
        )
    if request.choices.settings.order != "C":
        raise OptionError("grouped_matmul's results are row-major. Omit order=, or pass out=.")


def call(
    a: list[Any],
    b: list[Any],
    outs: list[Any] | None,
    request: Request,
    observe: scopes.Observer | None,
) -> list[Any]:
    require_no_tensor(request)
    if not a:
        return []
    stacks = [stack_of("a_list", a), stack_of("b_list", b)]
    stacks += [] if outs is None else [stack_of("out", outs)]
    singles = sorted({i for stack in stacks for i in stack.others})
    table = _table(stacks, singles, request)
    singles += [i for i in _too_large(table, stacks[0].kinds[0].spec.device) if i not in singles]
    batches = []
    for numbers, kinds in _alike(stacks, singles):
        part = table if numbers is None else table.take(numbers, 1)
        with about_pair(numbers[0] if numbers else 0):
            prepared = _prepared(kinds, request, part)
        if not _takes_table(prepared, kinds):
            singles += range(len(a)) if numbers is None else numbers
        else:
            batches.append(_Batch(numbers, part, prepared))
    if outs is not None:
        allowed = request.choices.settings.allow_transposed_out
        require_writable(stacks[2], stacks[:2], allowed)
        for i in singles:
            with about_pair(i):
                read(None, (a[i], b[i]), outs[i], request)
    results: list[Any] = [None] * len(a) if outs is None else outs
    for i in singles:
        with about_pair(i):
            results[i] = dispatch.call(None, (a[i], b[i]), results[i], request, observe)
    for batch in batches:
        made = _run(batch, stacks, request)
        if made is not None and batch.numbers is None:
            results = made
        elif made is not None:
            for i, result in zip(batch.numbers or (), made, strict=True):
                results[i] = result
        if observe is not None:
            observe(_FORM, request, batch.prepared)
    return results


@contextmanager
def about_pair(number: int) -> Iterator[None]:
    try:
        yield
    except LayoutBridgeError as error:
        raise type(error)(f"In pair {number}: {error}") from error.__cause__


def _table(stacks: Sequence[Stack], singles: list[int], request: Request) -> Any:
    a, b, *out = (stack.table for stack in stacks)
    table = np.zeros((Pair.WORDS, a.shape[1]), np.int64)
    table[Pair.A], table[Pair.B] = a[ADDRESS], b[ADDRESS]
    table[Pair.M], table[Pair.N] = a[ROWS], b[COLUMNS]
    table[Pair.A_M : Pair.B_K], table[Pair.B_K : Pair.OUT_M] = a[DOWN:], b[DOWN:]
    if request.choices.settings.alpha != Factor.ZERO:
        table[Pair.K] = a[COLUMNS]
    wrong = a[COLUMNS] != b[ROWS]
    for x in out:
        table[Pair.OUT], table[Pair.OUT_M : Pair.MIRROR] = x[ADDRESS], x[DOWN:]
        wrong |= (x[ROWS:DOWN] != table[Pair.M : Pair.K]).any(0)
    if singles:
        wrong[singles] = False
    if wrong.any():
        i = int(wrong.argmax())
        specs = [stack.spec(i) for stack in stacks]
        with about_pair(i):
            # This words the refusal.
            pose(None, specs[:2], {"out": specs[2]} if out else {}, request.choices.settings)
    return table


def _alike(stacks: Sequence[Stack], singles: list[int]) -> Any:
    """The numbers of some pairs, and the kinds of their tensors."""
    if not singles and all(len(stack.kinds) == 1 for stack in stacks):
        return [(None, tuple([stack.kinds[0] for stack in stacks]))]
    numbers, left_out = defaultdict(list), set(singles)
    for i in range(len(stacks[0].tensors)):
        if i not in left_out:
            numbers[tuple([stack.kind(i) for stack in stacks])].append(i)
    return [(members, kinds) for kinds, members in numbers.items()]


def _prepared(kinds: tuple[Kind, ...], request: Request, table: Any) -> Prepared:
    require_supported_device("a", device := kinds[0].spec.device)
    model, extents = models.model_of(device), table[Pair.M : Pair.A_M].astype(float)
    if np.maximum.reduce(extents[0] * extents[1]) >= ADDRESS_LIMIT // 32:
        raise ShapeError("A result would not fit in any memory.")
    # A GPU runs a few launches in less time than it takes to make a table.
    large = table.shape[1] > FEW_GROUPS or (
        device == CPU and model.worth_compiling(0, 2 * int(extents.prod(0).sum()))
    )
    traits = planner_for(model).traits_of(table)
    key = _FORM, kinds, request.choices, large, traits
    if (prepared := cache.PREPARED.get(key)) is None:
        prepared = _prepare(kinds, request.choices, large, traits)
        cache.remember(key, prepared, PREPARED_BYTES)
    return prepared


def _too_large(table: Any, device: str) -> list[int]:
    """The pairs that are better off as calls of their own."""
    if cuda_index(device) is None:
        return []
    most = planner_for(models.model_of(device)).MOST_LISTED_PRODUCTS
    if int(np.maximum.reduce(extents := table[Pair.M : Pair.A_M], None)) ** 3 <= most:
        return []
    return (extents.prod(0, float) > most).nonzero()[0].tolist()


def _takes_table(prepared: Prepared, kinds: tuple[Kind, ...]) -> bool:
    if prepared.run is None or (index := cuda_index(prepared.out.device)) is None:
        return prepared.run is not None
    adapters = [kind.adapter for kind in kinds]
    return not load(_CUDA).is_captured_by_another(prepared.result, adapters, index)


def _prepare(kinds: tuple[Kind, ...], choices: Choices, large: bool, traits: Any) -> Prepared:
    a, b, *out = kinds
    result = out[0].adapter if out else choices.like or home_of([a.adapter, b.adapter])
    settings = choices.settings._replace(rules=result.rules)
    copied = tuple((name, x.copied) for name, x in zip("ab", kinds, strict=False) if x.copied)
    if not settings.copy:
        settings = settings._replace(copied=copied)
    if result.rules == "jax" and not out:
        examples = [np.zeros((), dtypes.to_numpy(x.spec.dtype)) for x in (a, b)]
        promoted, _ = load("layoutbridge.exchange.jax.adapter").promotion(examples)
        settings = settings._replace(promoted=promoted)
    problem = pose(None, [a.spec, b.spec], {"out": out[0].spec} if out else {}, settings)
    device = problem.out.device
    steps = plan_pairs(problem, models.model_of(device), large, traits)
    run = None
    if steps.launched and (index := cuda_index(device)) is not None:
        # Without the kernel, the libraries take the pairs one by one.
        with suppress(registry.Unavailable):
            run = load(_CUDA).prepare(steps.launched[0], index)
    elif steps.launched:
        run = registry.prepare(steps.launched[0], None).run
    # The operands stand for many, so a trace does not show them.
    return Prepared(run, steps._replace(problem=problem._replace(operands=())), result, problem.out)


def plan_pairs(problem: Problem, model: Model, large: bool, traits: Any) -> Schedule:
    """The one step for pairs with the types of this problem, or none if they must go singly."""
    return schedule(problem, model, add=partial(_add, large=large, traits=traits))


def _add(builder: PlanBuilder, problem: Problem, large: bool, traits: Any) -> None:
    (a, b, out), settings = terms_of(problem).values(), problem.settings
    if settings.activation and (out.negated or problem.work.is_exact):
        # These take a second pass, which each pair makes by itself.
        return
    builder.may_compile = large or settings.backend == "kernel"
    c, epilogue = None if settings.beta == Factor.ZERO else out, problem.epilogue
    work = Contraction(a, b, out, problem.work, scale_of(problem, 0), c, scale_of(problem, 1))
    product = product_of(builder, work._replace(epilogue=epilogue), (), M, N, K)  # type: ignore[arg-type]
    step = Listed(product, builder.model, settings)
    planner_for(builder.model).add_listed(builder, step, traits)


def _run(batch: _Batch, stacks: Sequence[Stack], request: Request) -> list[Any] | None:
    """Gives the new results, if there is no ``out``."""
    table, (run, _, result, spec) = batch.table, batch.prepared
    numbers, has_out = batch.numbers or range(table.shape[1]), len(stacks) > 2
    assert run is not None

    def allocate(stream: int) -> list[Any]:
        return [] if has_out else _allocate(result, spec, table, stream)

    def uses() -> list[Any]:
        return [(x.kind(i).adapter, x.tensors[i], x.held[i]) for x in stacks for i in numbers]

    def hand_over(made: list[Any], stream: int | None) -> list[Any] | None:
        if has_out:
            for i in numbers:
                result.mark_written(stacks[2].tensors[i], stream)
            return None
        return result.publish_matrices(made, stream)

    try:
        if (index := cuda_index(spec.device)) is not None:
            adapters = {stack.kind(numbers[0]).adapter for stack in stacks}
            parts = result, adapters, uses, allocate, hand_over
            return load(_CUDA).run(run, table, *parts, request, index)
        if request.stream is not None:
            raise OptionError("stream= applies to CUDA tensors, but these are on cpu. Omit it.")
        made = allocate(0)
        quiet().run(run, [address_of(table), table.shape[1]], request.scalars, 0)
        return hand_over(made, None)
    except Exception as error:
        reraise(error)


def _allocate(result: Adapter, like: TensorSpec, table: Any, stream: int) -> list[Any]:
    """Make each pair's result, and enter it in the table."""
    size = like.dtype.itemsize
    table[Pair.OUT_M], table[Pair.OUT_N] = table[Pair.N] * size, size
    made, table[Pair.OUT] = result.new_matrices(table[Pair.M : Pair.K], like, stream)
    return made
