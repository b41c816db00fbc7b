"""Small host work that a rule can take once its factors are cast, or summed within themselves.

No kernel would be weighed for work of this size, so a search would only arrive at the same passes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import CPU, TensorSpec, compact_strides
from layoutbridge.engines.models import hopeful_model
from layoutbridge.engines.rules import is_plain, is_regular, links_of, rule_for
from layoutbridge.errors import DTypeError
from layoutbridge.planning.recipes import Link, Modes
from layoutbridge.planning.sizes import TINY_BYTES, TINY_FLOPS
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.settings import Factor, Settings
from layoutbridge.problem.types import require_supported, result_and_work


class View(NamedTuple):
    """A factor with an axis for each of the ``modes`` that it keeps, then those that it sums."""

    modes: Modes
    summed: Modes
    shape: Shape
    strides: Shape


class Staging(NamedTuple):
    """The ``links`` read ``specs``, and work in ``wide``. A lone factor has none."""

    views: list[View]
    specs: list[TensorSpec]
    links: list[Link]
    wide: DType
    result: DType
    shape: Shape


@lru_cache(maxsize=256)
def _types(factors: tuple[DType, ...], settings: Settings) -> tuple[DType, DType] | None:
    """The accumulator's type and the result's, if the options ask for nothing but those."""
    untyped = settings._replace(dtype=None, promoted=None)
    if settings.alpha != Factor.ONE or not is_plain(untyped, factors[0]):
        return None
    named = {str(slot): dtype for slot, dtype in enumerate(factors)}
    try:
        require_supported(named, {})
        result, work = result_and_work(named, {}, settings)
    except DTypeError:
        return None
    floating = all(x.kind in "fc" and not x.is_float8 for x in (*factors, result))
    return (work.accumulator, result) if floating else None


def _view(modes: Modes, spec: TensorSpec, needed: Modes, reorders: bool) -> View | None:
    """With ``reorders``, the kept modes are in the order of ``needed``, and else of memory."""
    extents, steps = dict(zip(modes, spec.shape, strict=True)), dict.fromkeys(modes, 0)
    for mode, extent, stride in zip(modes, spec.shape, spec.strides, strict=True):
        # A cast would multiply the repeats of a broadcast axis.
        if extent != extents[mode] or not extent or (extent > 1 and not stride):
            return None
        steps[mode] += stride
    kept = [mode for mode in steps if mode in needed]
    kept.sort(key=needed.index if reorders else lambda mode: -abs(steps[mode]))
    axes = kept + [mode for mode in steps if mode not in needed and extents[mode] > 1]
    shape, strides = tuple([extents[x] for x in axes]), tuple([steps[x] for x in axes])
    return View(tuple(kept), tuple(range(len(kept), len(axes))), shape, strides)


def staging_of(
    inputs: tuple[Modes, ...], output: Modes, specs: Sequence[TensorSpec], settings: Settings
) -> Staging | None:
    nbytes = sum([spec.nbytes for spec in specs])
    if specs[0].device != CPU or nbytes >= TINY_BYTES:
        return None
    if (types := _types(tuple([spec.dtype for spec in specs]), settings)) is None:
        return None
    (wide, result), views, staged = types, list[View](), list[TensorSpec]()
    for slot, spec in enumerate(specs):
        needed = sum(inputs[:slot] + inputs[slot + 1 :], output)
        regular = is_regular(spec, spec) and spec.device == CPU
        view = regular and _view(inputs[slot], spec, needed, len(specs) == 1)
        if not view or spec.alignment < spec.dtype.itemsize:
            return None
        shape, in_place = view.shape[: len(view.modes)], spec.dtype == wide and not view.summed
        views.append(view)
        staged.append(
            TensorSpec(shape, view.strides if in_place else compact_strides(shape), wide, CPU)
        )
    links, shape = list[Link](), staged[0].shape
    if len(specs) > 1:
        # With nothing to stage, the rule has refused this work already.
        alike = [(x.dtype, len(x.shape)) for x in specs] == [(wide, len(x.shape)) for x in staged]
        if alike and result == wide:
            return None
        rule = rule_for(wide, CPU, len(specs), settings.rules, partial(hopeful_model, CPU))
        kept = tuple([view.modes for view in views])
        found = rule and links_of(kept, output, staged, settings.path, rule)
        # A product with no sum is one pass, which needs no cast copy.
        if not found or any(recipe.k == 1 for _, _, recipe in found):
            return None
        links, shape = found, found[-1][2].result_shape
    flops = sum([2 * x.number * x.m * x.n * x.k for _, _, x in links])
    if nbytes + prod(shape) * result.itemsize >= TINY_BYTES or flops >= TINY_FLOPS:
        return None
    return Staging(views, staged, links, wide, result, shape)
