"""From the key of a call straight to its runner, with no problem posed and no plan built."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any

from layoutbridge.calls import cache
from layoutbridge.calls.by_rule.prepared import ByRule, Call, specs_of
from layoutbridge.calls.log import debugging
from layoutbridge.calls.options import DEFAULTS, Choices
from layoutbridge.core.dtypes import DType
from layoutbridge.core.imports import load
from layoutbridge.core.layout import CPU, TensorSpec, cuda_index
from layoutbridge.engines import models, rules
from layoutbridge.engines.rule_staging import staging_of
from layoutbridge.errors import ShapeError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.planning.recipes import Link, Modes, Recipe, pair_of
from layoutbridge.problem.problem import Form, equation_of
from layoutbridge.problem.settings import ALWAYS_ALLOWED, Factor, Settings

# The last key that no rule served. A call asks more than once on its way to the planner.
_DECLINED: dict[None, Any] = {}
cache.LESSER.append(_DECLINED)


@lru_cache(maxsize=1024)
def call_of(
    form: Form,
    choices: Choices | None,
    count: int,
    adapters: tuple[Adapter, ...],
    ranks: tuple[int, ...],
    first: tuple[Any, ...],
    last: tuple[Any, ...],
) -> Call | None:
    """``first`` and ``last`` are what the specs of those tensors hold besides their layouts."""
    dtype, device, *irregularities = first
    if first != last or any(irregularities):
        return None
    choices = choices or DEFAULTS.choices
    settings, result = choices.settings, choices.like or adapters[0]
    if choices.plan or choices.extras not in ((), ("bias",)) or not rules.is_plain(settings, dtype):
        return None
    index = cuda_index(device)
    if not all(x.is_framework for x in adapters) or (index is None and device != CPU):
        return None
    if (labels := _labels(form, ranks[:count])) is None:
        return None
    inputs, output = labels
    model = partial(models.hopeful_model, device)
    if (rule := rules.rule_for(dtype, device, count, result.rules, model)) is None:
        return None
    maker = maker_for(adapters, result, dtype, index, settings.alpha != Factor.ONE)
    pair = (
        pair_of(inputs[0], inputs[1], output, True)
        if len(ranks) == 2 and settings.path is None
        else None
    )
    return maker and Call(inputs, output, pair, settings._replace(rules=result.rules), rule, maker)


@lru_cache(maxsize=1024)
def _labels(form: Form, ranks: tuple[int, ...]) -> tuple[tuple[Modes, ...], Modes] | None:
    try:
        return equation_of(form, [(2,) * rank for rank in ranks])[:2]
    except ShapeError:
        return None


@lru_cache(maxsize=256)
def maker_for(
    adapters: tuple[Adapter, ...], result: Adapter, dtype: DType, index: int | None, scaled: bool
) -> Any:
    """What builds the runners for tensors of these frameworks, if they need no general one."""
    if index is None:
        return load(f"{__package__}.host").HostMaker(result, dtype, scaled)
    if not load("layoutbridge.calls.cuda_runner").has_one_stream(adapters, result, index):
        return None
    return load(f"{__package__}.cuda").CudaMaker(result, dtype, index, scaled)


def by_rule(key: tuple[Any, ...]) -> ByRule | None:
    """For the key of a call without ``out``, as ``dispatch.call`` makes it."""
    if _DECLINED and key == _DECLINED.get(None):
        return None
    if (prepared := from_links(key, *found) if (found := _links(key)) else _staged(key)) is None:
        _DECLINED[None] = key
    return prepared


def into_out(key: tuple[Any, ...]) -> ByRule | None:
    """For the key of a call with ``out``. The caller must still ask the result's guard."""
    (adapter, layout, misaligned, shared), choices = key[-4:], key[1] or DEFAULTS.choices
    out = adapter.describe(layout)
    if key[2] != 2 or out.device != CPU or misaligned or shared or choices.like:
        return None
    if not (adapter.is_framework and out.layout.is_compact) or out.layout.runs_down_columns:
        return None
    if not (found := _links((key[0], choices._replace(like=adapter), *key[2:-4], False))):
        return None
    call, links, specs = found
    if not rules.is_regular(out, specs[0]) or out.shape != links[0][2].result_shape:
        return None
    return _made(key, call.settings, adapter, call.maker.prepared, links, specs, True)


def _staged(key: tuple[Any, ...]) -> ByRule | None:
    specs, choices, adapters = specs_of(key), key[1] or DEFAULTS.choices, key[3:-1:3]
    if key[-1] or choices.plan or not all(x.is_framework for x in adapters):
        return None
    result = choices.like or adapters[0]
    settings = choices.settings._replace(rules=result.rules)
    labels = _labels(key[0], tuple([len(spec.shape) for spec in specs[: key[2]]]))
    if not labels or (staging := staging_of(*labels, specs, choices.extras, settings)) is None:
        return None
    make = load(f"{__package__}.staged").StagedCall
    return _made(key, settings, result, make, staging, specs, result)


def _links(key: tuple[Any, ...]) -> tuple[Call, list[Link], Sequence[TensorSpec]] | None:
    if len(key) == 10 and not key[5] | key[8]:
        # Two aligned tensors are the common case, which spares the loops below.
        first, second = specs = key[3].describe(key[4]), key[6].describe(key[7])
        adapters, ranks = (key[3], key[6]), (len(first[0]), len(second[0]))
        call = call_of(key[0], key[1], key[2], adapters, ranks, first[2:8], second[2:8])
        if call is None:
            return None
        if call.pair is not None:
            if (recipe := call.rule(call.pair, first[:2], second[:2])) is not None:
                return call, [(0, 1, recipe)], specs
            # Only an operand that broadcasts could still have a recipe.
            if 1 not in first[0] + second[0]:
                return None
    listed = specs_of(key)
    many = tuple([len(spec[0]) for spec in listed])
    call = call_of(key[0], key[1], key[2], key[3:-1:3], many, listed[0][2:8], listed[-1][2:8])
    if call is None:
        return None
    links = rules.links_of(call.inputs, call.output, listed, call.settings.path, call.rule)
    # Only the general path can slice large intermediates.
    held = sum([prod(recipe.shape) for *_, recipe in links[:-1]]) if links else 0
    fits = held * listed[0].dtype.itemsize <= ALWAYS_ALLOWED
    return (call, links, listed) if links and fits else None


def from_links(
    key: tuple[Any, ...], call: Call, links: list[Link], specs: Sequence[TensorSpec]
) -> ByRule | None:
    """For products that the call's rule has given. A GPU reads no layout from ``specs``."""
    make, recipe = call.maker.prepared, links[0][2]
    if key[-1] and specs[0].device == CPU:
        # As in its plan, x @ x.T goes to NumPy even where torch would take any other pair.
        mirrored = len(specs) == 2 and specs[0].layout == specs[1].layout.T
        if not _keeps_symmetry(recipe, specs[0], call, rules.is_bare(recipe) and not mirrored):
            return None
        make = partial(make, on_numpy=mirrored)
    elif key[-1] and rules.may_halve(recipe, specs[0].dtype):
        return None
    return _made(key, call.settings, call.maker.result, make, links, specs)


def _made(
    key: tuple[Any, ...], settings: Settings, result: Adapter, make: Any, *arguments: Any
) -> ByRule | None:
    try:
        prepared: ByRule | None = make(*arguments)
    except Exception:
        # The general path meets the same failure, and either avoids it or words it.
        return None
    if prepared is not None:
        prepared.key, prepared.settings, prepared.result = key, settings, result
        if logger := debugging():
            logger.debug("new plan\n%s", prepared.schedule)
    return prepared


def _keeps_symmetry(recipe: Recipe, spec: TensorSpec, call: Call, bare: bool) -> bool:
    """For operands at one address. If not, the planner sees whether the result is symmetric."""
    named = call.settings.rules
    if rules.shares_stack(recipe, spec.dtype.itemsize, named, models.host_model):
        return False
    as_they_lie = (
        spec.dtype.kind == "f"
        and not (recipe.copies_left or recipe.copies_right)
        and all(left == right for _, left, right in recipe.batch)
        and not (bare and named == "torch")
    )
    return rules.keeps_symmetry(recipe.m, recipe.n, recipe.k, spec.dtype, as_they_lie, named)


forget = call_of.cache_clear
