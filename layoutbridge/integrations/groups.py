"""What torch and JAX share for grouped products: their checks, epilogue and derivatives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from layoutbridge.calls import entry
from layoutbridge.calls.options import Request, read_options
from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import CPU
from layoutbridge.groups import lists
from layoutbridge.groups.problem import grouping_in, pose_groups
from layoutbridge.integrations.arguments import Arguments, Outline, compact_spec, read_arguments
from layoutbridge.planning.groups import Grouping
from layoutbridge.problem.problem import Problem
from layoutbridge.problem.settings import Settings

# The options that choose how the product itself runs.
_PLACING = ("backend", "copy", "precision")


class Bare(NamedTuple):
    """A grouped product with nothing to scale or add."""

    grouping: Grouping
    dtype: DType
    options: tuple[tuple[str, Any], ...]

    @property
    def gathers(self) -> bool:
        return self.grouping is Grouping.INDEX

    def request(self, has_out: bool = False) -> Request:
        return read_options({**dict(self.options), "dtype": self.dtype}, has_out)

    def shape(self, a: Any, b: Any, groups: Any) -> tuple[Any, ...]:
        return (*groups.shape[: self.grouping is Grouping.TERMS], a.shape[0], b.shape[-1])


# Takes a bare product, a, b, and the sizes or the index.
Compute = Callable[[Bare, Any, Any, Any], Any]


def arguments_of(a: Any, b: Any, out: Any, options: Mapping[str, Any]) -> Arguments:
    return read_arguments(None, (a, b), out, options)


def checked(
    gathers: bool, outlines: Mapping[str, Outline], groups: Outline, settings: Settings
) -> Problem:
    """``outlines`` are those of a, b and the tensors passed by keyword."""
    return _checked(gathers, tuple(outlines.items()), groups, settings)


@lru_cache(maxsize=256)
def _checked(
    gathers: bool, outlines: tuple[tuple[str, Outline], ...], groups: Outline, settings: Settings
) -> Problem:
    keyed = {name: compact_spec(outline, CPU) for name, outline in outlines}
    factors = [keyed.pop("a"), keyed.pop("b"), compact_spec(groups, CPU)]
    return pose_groups(gathers, None, factors, keyed, settings)


def evaluate(
    compute: Compute, problem: Problem, arguments: Arguments, groups: Any, options: Any, out: Any
) -> Any:
    """The product, and then its epilogue as an ordinary call, which any framework can follow."""
    settings, named = problem.settings, arguments.tensors
    plain = {"backend": settings.backend, "copy": None if settings.copy else False}
    placing = tuple((plain | {"precision": settings.precision}).items())
    bare = Bare(grouping_in(problem), problem.out.dtype, placing)
    a, b, *extras = named.values()
    has_epilogue = extras or settings.activation or arguments.request.scalars != (1, 1, 0)
    if has_epilogue:
        wide = problem.out.dtype if problem.work.is_exact else problem.work.accumulator
        bare = bare._replace(dtype=wide)
    total = compute(bare, a, b, groups)
    if not has_epilogue and out is None and settings.order == "C":
        return total
    rest = {name: named.get(name, options[name]) for name in options if name not in _PLACING}
    return entry.route("...->...", (total,), out, rest | {"dtype": problem.out.dtype})


def adjoint(
    compute: Compute,
    bare: Bare,
    slot: int,
    other: Any,
    cotangent: Any,
    groups: Any,
    types: tuple[DType, DType],
    sort: Callable[[Any], tuple[Any, Any]],
    turned: bool = False,
) -> Any:
    """The transpose of the product as a function of one operand, which may be left complex.

    ``types`` are those of the operand and of the ``other``. ``sort`` turns an index into an order
    of the rows and the sizes of their groups. With ``turned``, a stack comes out column-major.
    """
    common = dtypes.promote(types[1], bare.dtype)
    dtype = types[0] if dtypes.fits_kind(common, types[0]) and not types[0].is_float8 else common
    options = tuple(option for option in bare.options if option[0] != "copy")
    rows, terms = (Bare(x, dtype, options) for x in (Grouping.ROWS, Grouping.TERMS))
    if bare.grouping is Grouping.TERMS:
        if slot:
            return compute(rows, other.mT, cotangent, groups)
        return compute(rows, other, cotangent.mT, groups).mT
    if not slot:
        return compute(rows._replace(grouping=bare.grouping), cotangent, other.mT, groups)
    if bare.gathers:
        order, groups = sort(groups)
        other, cotangent = other[order], cotangent[order]
    if turned:
        return compute(terms, cotangent.mT, other, groups).mT
    return compute(terms, other.mT, cotangent, groups)


def one_by_one(a: Sequence[Any], b: Sequence[Any], outs: Any, options: Any) -> list[Any]:
    """Each pair as an ordinary product, which any compiler and any transformation can follow."""
    lists.require_no_tensor(read_options(options, outs is not None))
    results = []
    for i, pair in enumerate(zip(a, b, strict=True)):
        with lists.about_pair(i):
            results.append(entry.route(None, pair, outs and outs[i], options))
    return results
