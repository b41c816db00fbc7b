"""The language of ``numpy.einsum``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import index
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_tuple

from layoutbridge.core.layout import MAX_RANK
from layoutbridge.errors import LabelListError, ShapeError
from layoutbridge.problem.equation import Equation, Shape, matmul_equation

MAX_OPERANDS = 256
_MAX_LENGTH = 65_536
ELLIPSIS = "..."

Label = str | int
Labels = tuple[Label, ...]


class Subscripts(NamedTuple):
    """Parsed subscripts. ``output`` is ``None`` where it is implicit.

    With ``exact``, an extent of 1 does not broadcast. Without ``is_einsum``, they only spell out
    a call of another function.
    """

    inputs: tuple[Labels, ...]
    output: Labels | None
    exact: bool = False
    is_einsum: bool = True

    def __str__(self) -> str:
        terms = ",".join(map(_spell, self.inputs))
        return terms if self.output is None else f"{terms}->{_spell(self.output)}"


def _spell(labels: Labels) -> str:
    return "".join(label if isinstance(label, str) else f"[{label}]" for label in labels)


@lru_cache(maxsize=256)
def parse(text: str) -> Subscripts:
    """Read subscripts such as ``"bij, ...jk -> bik"``. Any letter is a label."""
    if len(text) > _MAX_LENGTH:
        raise ShapeError(f"The subscripts have {len(text):,} characters; the limit is 65,536.")
    positions = [i for i, character in enumerate(text) if not character.isspace()]
    dense = "".join(text[i] for i in positions)
    terms: list[list[Label]] = [[]]
    explicit, at = False, 0

    def malformed(cause: str) -> ShapeError:
        return ShapeError(f"The subscripts {text!r} have {cause} at position {positions[at]}.")

    while at < len(dense):
        token = next((t for t in (ELLIPSIS, "->") if dense.startswith(t, at)), dense[at])
        if token in (",", "->"):
            if explicit:
                raise malformed(f"{token!r} inside the output")
            explicit = token == "->"
            terms.append([])
        elif token != ELLIPSIS and not _is_label(token):
            raise malformed(f"{token!r}, which is no letter, ',', '->' or '...',")
        elif token in terms[-1] and (explicit or token == ELLIPSIS):
            raise malformed(f"a second {token!r} in {'the output' if explicit else 'one term'}")
        elif explicit and token != ELLIPSIS and not any(token in term for term in terms[:-1]):
            raise malformed(f"the output label {token!r}, which is in no operand,")
        elif len(terms[-1]) > MAX_RANK:
            raise malformed(f"a term longer than the limit of {MAX_RANK} labels")
        else:
            terms[-1].append(token)
        at += len(token)
    output = tuple(terms.pop()) if explicit else None
    return Subscripts(tuple(map(tuple, terms)), output)


def _is_label(character: str) -> bool:
    """opt_einsum and cotengra count on from U+00C0, through signs and marks as well as letters."""
    return character.isalpha() or "\u00c0" <= character < "\u1680"


def from_interleaved(arguments: Sequence[Any]) -> tuple[Subscripts, tuple[Any, ...]]:
    """Split ``operand, labels, operand, labels, ..., [output labels]``."""
    if len(arguments) < 2:
        raise ShapeError("Pass a subscripts string and operands, or operands with label lists.")
    paired = len(arguments) // 2 * 2
    inputs = tuple(_read_list(arguments, i) for i in range(1, paired, 2))
    output = _read_list(arguments, paired) if paired < len(arguments) else None
    for label in output or ():
        if label != ELLIPSIS and not any(label in term for term in inputs):
            raise ShapeError(f"The output label {label} is in no operand.")
        if output and output.count(label) > 1:
            raise ShapeError(f"The output has the label {label} twice.")
    return Subscripts(inputs, output), tuple(arguments[:paired:2])


def _read_list(arguments: Sequence[Any], position: int) -> Labels:
    try:
        if len(arguments[position]) > MAX_RANK + 1:
            raise TypeError
        labels = tuple(ELLIPSIS if x is ... else index(x) for x in arguments[position])
    except (TypeError, ValueError, RuntimeError):
        labels = (ELLIPSIS, ELLIPSIS)
    if labels.count(ELLIPSIS) > 1:
        raise LabelListError(
            f"Argument {position} must list up to {MAX_RANK} integer labels and at most one "
            "Ellipsis. For letters, pass a subscripts string first."
        )
    return labels


def require_count(subscripts: Subscripts, count: int) -> None:
    if count > MAX_OPERANDS:
        raise ShapeError(f"{count} operands were passed; the limit is {MAX_OPERANDS}.")
    if len(subscripts.inputs) != count:
        raise ShapeError(
            f"The subscripts '{subscripts}' name {len(subscripts.inputs)} operand(s), "
            f"but {count} were passed."
        )


def rank_mismatch(number: int, labels: Labels, shape: Shape) -> ShapeError:
    return ShapeError(
        f"operand {number} has {len(shape)} axes (shape {shape}), but its subscripts "
        f"'{_spell(labels)}' name {len(labels) - (ELLIPSIS in labels)}."
    )


def tensordot_subscripts(a_rank: int, b_rank: int, axes: Any, exact: bool = True) -> Subscripts:
    """What ``tensordot`` means by ``axes``: a count, or the axes of each operand."""
    try:
        return _tensordot(a_rank, b_rank, axes if type(axes) is int else _plain_axes(axes), exact)
    except (TypeError, ValueError) as error:
        raise ShapeError(
            f"axes={axes!r} does not fit operands with {a_rank} and {b_rank} axes. Pass a count, "
            "or two lists of distinct axes that are equally long."
        ) from error


def _plain_axes(axes: Any) -> int | tuple[Shape, ...]:
    if hasattr(axes, "tolist"):
        # To torch, any tensor of one element is a count.
        axes = axes.item() if prod(axes.shape) == 1 else axes.tolist()
    if not hasattr(axes, "__len__"):
        return index(axes)
    return tuple([tuple(map(index, x if hasattr(x, "__len__") else [x])) for x in axes])


@lru_cache(maxsize=256)
def _tensordot(a_rank: int, b_rank: int, axes: int | tuple[Shape, ...], exact: bool) -> Subscripts:
    if isinstance(axes, int):
        if not 0 <= axes <= min(a_rank, b_rank):
            raise ValueError
        axes = tuple(range(a_rank - axes, a_rank)), tuple(range(axes))
    of_a, of_b = (
        normalize_axis_tuple(side, rank) for side, rank in zip(axes, (a_rank, b_rank), strict=True)
    )
    pairs = dict(zip(of_b, of_a, strict=True))
    a, b = tuple(range(a_rank)), tuple(pairs.get(i, a_rank + i) for i in range(b_rank))
    output = tuple(label for label in a + b if label not in of_a)
    return Subscripts((a, b), output, exact, is_einsum=False)


def permuted_matmul_subscripts(
    a: Shape, b: Shape, a_axes: Shape, b_axes: Shape, out_axes: Shape | None = None
) -> Subscripts:
    """The ``matmul`` of two operands whose axes are taken in these orders.

    Axis ``i`` of that product is axis ``out_axes[i]`` of the result.
    """
    for name, shape, axes in (("a", a, a_axes), ("b", b, b_axes)):
        if sorted(axes) != list(range(len(shape))):
            raise ShapeError(f"{axes} is no order of the axes of {name}, whose shape is {shape}.")
    # This checks the shapes by matmul's rules: einsum's would let an inner extent of 1 broadcast.
    equation = matmul_equation(tuple(a[i] for i in a_axes), tuple(b[i] for i in b_axes))
    orders = a_axes, b_axes, out_axes or range(len(equation.output))
    *inputs, output = (
        tuple(modes[axes.index(axis)] for axis in range(len(axes)))
        for modes, axes in zip((*equation.inputs, equation.output), orders, strict=True)
    )
    return Subscripts(tuple(inputs), output, is_einsum=False)


def _expand(labels: Labels, rank: int) -> Labels:
    """Replace the ellipsis by labels that count from the right, as broadcasting does."""
    if ELLIPSIS not in labels:
        return labels
    at = labels.index(ELLIPSIS)
    return (*labels[:at], *(f"...[{i}]" for i in range(-rank, 0)), *labels[at + 1 :])


def einsum_equation(subscripts: Subscripts, shapes: Sequence[Shape]) -> Equation:
    """Match subscripts against the operands' shapes."""
    require_count(subscripts, len(shapes))
    inputs, widest, exact = [], 0, subscripts.exact
    extents: dict[Label, tuple[int, int]] = {}
    for number, (labels, shape) in enumerate(zip(subscripts.inputs, shapes, strict=True)):
        spare = len(shape) - len(labels) + (ELLIPSIS in labels)
        if spare < 0 or (spare and ELLIPSIS not in labels):
            raise rank_mismatch(number, labels, shape)
        widest = max(widest, spare)
        inputs.append(_expand(labels, spare))
        own: dict[Label, int] = {}
        for label, extent in zip(inputs[-1], shape, strict=True):
            known, source = extents.get(label, (1, number))
            if own.setdefault(label, extent) != extent:
                known, source = own[label], number
            elif label not in extents or known == extent or (1 in (known, extent) and not exact):
                extents[label] = (extent, number) if known == 1 else (known, source)
                continue
            raise ShapeError(
                f"The label {label!r} has extent {known} in operand {source} (shape "
                f"{shapes[source]}) but {extent} in operand {number} (shape {shape})."
            )
    output = subscripts.output
    if output is None:
        uses = Counter(label for labels in subscripts.inputs for label in labels)
        output = (ELLIPSIS, *sorted(x for x in uses if uses[x] == 1 and x != ELLIPSIS))
    output = _expand(output, widest)
    if len(output) > MAX_RANK:
        raise ShapeError(f"The result would have {len(output)} axes; the limit is {MAX_RANK}.")
    modes = {label: mode for mode, label in enumerate(extents)}
    return Equation(
        inputs=tuple(tuple(modes[label] for label in labels) for labels in inputs),
        output=tuple(modes[label] for label in output),
        extents=tuple(extent for extent, _ in extents.values()),
    )
