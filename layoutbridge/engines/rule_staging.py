"""Small host work that a rule can take with passes: casts and lone sums before, an epilogue after.

No kernel would be weighed for work of this size, so a search would only arrive at the same passes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from layoutbridge.core.dtypes import FLOAT16, DType
from layoutbridge.core.layout import CPU, TensorSpec, compact_strides
from layoutbridge.engines.cpu.costs import TORCH_HALF_ELEMENTS
from layoutbridge.engines.models import host_model
from layoutbridge.engines.rules import is_plain, is_regular, links_of, rule_for
from layoutbridge.errors import DTypeError
from layoutbridge.planning.recipes import Link, Modes
from layoutbridge.planning.sizes import TINY_BYTES, TINY_FLOPS
from layoutbridge.problem.equation import Shape, broadcast
from layoutbridge.problem.settings import Factor, Settings
from layoutbridge.problem.types import require_supported, result_and_work


class View(NamedTuple):
    """A factor with an axis for each of the ``modes`` that it keeps, then those that it sums."""

    modes: Modes
    summed: Modes
    shape: Shape
    strides: Shape


class Staging(NamedTuple):
    """The ``links`` read ``specs``, and work in ``wide``. A lone factor has none.

    ``addends`` names the tensors that follow the factors, and ``finishes`` says if the sum changes.
    """

    views: list[View]
    specs: list[TensorSpec]
    links: list[Link]
    wide: DType
    result: DType
    shape: Shape
    addends: tuple[str, ...]
    finishes: bool
    activation: str | None
    rules: str

    def casts_on_torch(self, dtype: DType, shape: Shape, summed: bool = False) -> bool:
        """Whether torch casts such a tensor. A sum widens bfloat16 quickly enough by itself."""
        suits = dtype == FLOAT16 if summed else dtype.itemsize == 2
        return suits and self.rules == "torch" and prod(shape) >= TORCH_HALF_ELEMENTS


@lru_cache(maxsize=256)
def _types(
    types: tuple[DType, ...], addends: tuple[str, ...], settings: Settings
) -> tuple[DType, DType] | None:
    """The accumulator's type and the result's, if the options ask for nothing more than passes."""
    bare = settings._replace(factors=Settings().factors, activation=None, dtype=None, promoted=None)
    if not is_plain(bare, types[0]) or {*addends} - {"c", "bias"}:
        return None
    if settings.alpha == Factor.ZERO or ("c" in addends) == (settings.beta == Factor.ZERO):
        return None
    count = len(types) - len(addends)
    factors = {str(slot): dtype for slot, dtype in enumerate(types[:count])}
    keyed = dict(zip(addends, types[count:], strict=True))
    try:
        require_supported(factors, keyed)
        result, work = result_and_work(factors, keyed, settings)
    except DTypeError:
        return None
    floating = all(x.kind in "fc" and not x.is_float8 for x in (*types, result))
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
    inputs: tuple[Modes, ...],
    output: Modes,
    given: Sequence[TensorSpec],
    addends: tuple[str, ...],
    settings: Settings,
) -> Staging | None:
    nbytes, specs = 0, given[: len(inputs)]
    for spec in given:
        if spec.device != CPU or not is_regular(spec, spec) or spec.alignment < spec.dtype.itemsize:
            return None
        nbytes += spec.nbytes
    types = nbytes < TINY_BYTES and _types(tuple([x.dtype for x in given]), addends, settings)
    if not types:
        return None
    finishes = bool(addends or settings.activation or settings.alpha != Factor.ONE)
    (wide, result), views, staged = types, list[View](), list[TensorSpec]()
    for slot, spec in enumerate(specs):
        needed = sum(inputs[:slot] + inputs[slot + 1 :], output)
        if (view := _view(inputs[slot], spec, needed, len(specs) == 1)) is None:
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
        if alike and result == wide and not finishes:
            return None
        rule = rule_for(wide, CPU, len(specs), settings.rules, host_model)
        kept = tuple([view.modes for view in views])
        found = rule and links_of(kept, output, staged, settings.path, rule)
        # A product with no sum is one pass, which needs no cast copy.
        if not found or any(recipe.k == 1 for _, _, recipe in found):
            return None
        links, shape = found, found[-1][2].result_shape
    elif finishes:
        return None
    if any(broadcast([spec.shape, shape]) != shape for spec in given[len(inputs) :]):
        return None
    flops = sum([2 * x.number * x.m * x.n * x.k for _, _, x in links])
    if nbytes + prod(shape) * result.itemsize >= TINY_BYTES or flops >= TINY_FLOPS:
        return None
    activation, rules = settings.activation, settings.rules
    return Staging(views, staged, links, wide, result, shape, addends, finishes, activation, rules)
