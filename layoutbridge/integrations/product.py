"""A call reduced to labels and numbers, from which its derivatives and batched forms follow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count
from string import ascii_letters
from typing import TYPE_CHECKING, Any, NamedTuple

import layoutbridge
from layoutbridge.calls import dispatch, scopes
from layoutbridge.calls.options import Choices, Request, read_options
from layoutbridge.calls.scalar_operands import SCALAR_TYPES, fold_scalars
from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import CPU, TensorSpec, compact_strides
from layoutbridge.errors import ExchangeError, OptionError
from layoutbridge.problem.problem import Form, Problem, operand_names, pose

if TYPE_CHECKING:
    from layoutbridge.calls.tracing import Site

# What validation needs of a tensor.
Outline = tuple[tuple[int, ...], DType]

ADDENDS = ("c", "bias")
# A scale that is a number has become part of alpha.
_SPELLED_OUT = {"alpha", "beta", "dtype", "like", "stream", "scale_a", "scale_b", *ADDENDS}
_CACHE_SIZE = 1024


class Product(NamedTuple):
    """Its tensors are one operand for each of ``inputs``, then one for each of ``extras``.

    Scales are 0-d, and come first among the extras.
    A label has one extent: an axis that broadcasts has a label of its own, which is summed.
    ``zero_operand`` stands for a scalar operand of 0, which unlike a zero alpha hides no NaN.
    ``derived`` marks a product that computes a derivative.
    """

    inputs: tuple[str, ...]
    output: str
    dtype: DType
    alpha: complex = 1
    beta: complex = 0
    extras: tuple[str, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    zero_operand: bool = False
    derived: bool = False
    site: Site | None = None

    @property
    def subscripts(self) -> str:
        return f"{','.join(self.inputs)}->{self.output}"

    @property
    def activation(self) -> str | None:
        return dict(self.options).get("activation")

    def keywords(self, extras: Sequence[Any]) -> dict[str, Any]:
        """The options with which ``einsum`` computes this product."""
        numbers = {"alpha": self.alpha, "beta": self.beta, "dtype": self.dtype}
        return numbers | dict(self.options) | dict(zip(self.extras, extras, strict=True))

    def shape(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        extents: dict[str, Any] = {}
        for labels, tensor in zip(self.inputs, tensors, strict=False):
            extents.update(zip(labels, tensor.shape, strict=True))
        return tuple(extents[label] for label in self.output)

    def without(self, *names: str) -> Product:
        return self._replace(options=tuple(x for x in self.options if x[0] not in names))

    def addend_scale(self, slot: int) -> complex:
        """The derivative of the result, before its activation, by ``c`` or ``bias``."""
        return self.beta if self.extras[slot - len(self.inputs)] == "c" else 1

    def scales_as_operands(self) -> Product:
        """The same product of the same tensors, in a form whose rules need not know scales."""
        addends = tuple(name for name in self.extras if name in ADDENDS)
        scales = ("",) * (len(self.extras) - len(addends))
        return self._replace(inputs=self.inputs + scales, extras=addends) if scales else self

    def bare(self) -> Product:
        """The contraction alone, which is linear in each operand, as a derivative needs it."""
        site = self.site and self.site._replace(gradient=True)
        # The caller does not choose the layout of a gradient, so cannot be held to copy=False.
        return self.without("activation", "copy")._replace(
            beta=0, extras=(), derived=True, site=site
        )

    def batched(self, mapped: Sequence[int | None]) -> Product:
        """The product with a new first axis, which each operand has at its ``mapped`` position."""
        used = "".join(self.inputs)
        new = next(label for label in _labels() if label not in used)
        inputs = (
            labels if at is None else labels[:at] + new + labels[at:]
            for labels, at in zip(self.inputs, mapped, strict=False)
        )
        return self._replace(inputs=tuple(inputs), output=new + self.output)


def _labels() -> Any:
    # The CJK block is a long run of letters.
    return chain(ascii_letters, map(chr, count(0x4E00)))


def outline_of(x: Any) -> Outline:
    """For any array whose ``dtype`` is NumPy's."""
    return tuple(x.shape), dtypes.named(x.dtype.name)


def read_call(
    form: Form, operands: tuple[Any, ...], options: Mapping[str, Any], has_out: bool = False
) -> tuple[Form, dict[str, Any], Request]:
    """Fold scalar operands away, and name each tensor of a call as its errors do."""
    request = read_options(options, has_out) if options else Request()
    if request.stream is not None:
        raise OptionError(
            "stream= cannot be used on tensors that are differentiated, traced or distributed: "
            "their framework chooses the stream. Omit it."
        )
    if form is not None and any(isinstance(operand, SCALAR_TYPES) for operand in operands):
        form, operands, request = fold_scalars(form, operands, request)
    names = (*operand_names(form, len(operands)), *request.choices.extras)
    return form, dict(zip(names, (*operands, *request.extras), strict=True)), request


def require_new_result(framework: str, why: str, out: Any, request: Request) -> None:
    like = request.choices.like
    if out is not None:
        raise ExchangeError(f"Cannot use out: {why}. Omit out= and use the result.")
    if like is not None and like.name != framework:
        raise ExchangeError(f"Cannot give a {like.name} result: {why}. Omit like=.")


def product_of(
    form: Form,
    named: Mapping[str, Any],
    outline: Callable[[Any], Outline],
    request: Request,
    options: Mapping[str, Any],
) -> tuple[Product, list[Any]]:
    """Check a call from its shapes and types alone. Give its product and that one's tensors."""
    choices, tensors = request.choices, list(named.values())
    rest = [(k, _plain(options[k])) for k in options if k not in _SPELLED_OUT]
    outlines = tuple(map(outline, tensors))
    product = _product_of(form, outlines, choices, request.scalars[1:3], tuple(rest))
    tensors[len(product.inputs) :] = (
        named[name] if name in ADDENDS else named[name].reshape(()) for name in product.extras
    )
    return product, tensors


def shared(name: str, x: Any, framework: str, **options: Any) -> Any:
    """An operand of another framework, as one of the framework that follows the call."""
    try:
        return layoutbridge.convert(x, framework, copy=None, **options)
    except ExchangeError as error:
        raise ExchangeError(
            f"Cannot use {name} beside a differentiated, traced or distributed tensor. {error}"
        ) from error


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip().lower()
    return value.item() if hasattr(value, "item") else value


@lru_cache(maxsize=_CACHE_SIZE)
def _product_of(
    form: Form,
    outlines: tuple[Outline, ...],
    choices: Choices,
    factors: tuple[complex, complex],
    options: tuple[tuple[str, Any], ...],
) -> Product:
    problem = problem_of(form, outlines, choices, CPU)
    (inputs, output, extents), fresh = problem.equation, _labels()
    letters = [next(fresh) for _ in extents]
    terms = (
        "".join(
            letters[mode] if extent == extents[mode] else next(fresh)
            for mode, extent in zip(modes, shape, strict=True)
        )
        for modes, (shape, _) in zip(inputs, outlines, strict=False)
    )
    result = "".join(letters[mode] for mode in output)
    (alpha, beta), settings = factors, choices.settings
    zero = settings.zero_operand
    extras = tuple(sorted(choices.extras, key=ADDENDS.__contains__))
    dtype = problem.out.dtype
    return Product(tuple(terms), result, dtype, 1 if zero else alpha, beta, extras, options, zero)


def problem_of(form: Form, outlines: Sequence[Outline], choices: Choices, device: str) -> Problem:
    """The problem of compact tensors."""
    specs = [TensorSpec(shape, compact_strides(shape), dtype, device) for shape, dtype in outlines]
    split = len(specs) - len(choices.extras)
    keyed = dict(zip(choices.extras, specs[split:], strict=True))
    return pose(form, specs[:split], keyed, choices.settings)


@lru_cache(maxsize=_CACHE_SIZE)
def _compiled(product: Product, has_out: bool) -> tuple[str, Request]:
    # Each extra is stood in for by its position, to learn the order in which a request has them.
    marks = [[slot] for slot, _ in enumerate(product.extras, len(product.inputs))]
    request = read_options(product.keywords(marks), has_out)
    if product.zero_operand:
        with_zero = product._replace(inputs=(*product.inputs, "")).subscripts
        zero = False if product.dtype.kind == "b" else 0
        request = fold_scalars(with_zero, (*product.inputs, zero), request)[2]
    return product.subscripts, request


def request_of(product: Product, tensors: Sequence[Any], has_out: bool) -> tuple[str, Request]:
    subscripts, request = _compiled(product, has_out)
    if request.extras:
        request = request._replace(extras=tuple(tensors[slot] for (slot,) in request.extras))
    return subscripts, request


def run(
    product: Product, tensors: Sequence[Any], out: Any = None, *, detached: bool = False
) -> Any:
    """Compute a product on memory. ``detached`` says that this thread may not be the caller's."""
    form, request = request_of(product, tensors, out is not None)
    operands = tuple(tensors[: len(product.inputs)])
    observe = scopes.observer(product.site, detached) if scopes.OPEN_TRACES else None
    return dispatch.call(form, operands, out, request, observe)


@lru_cache(maxsize=_CACHE_SIZE)
def adjoint(product: Product, slot: int, order: str, types: tuple[DType, ...]) -> Product:
    """The product of a cotangent and the other operands that gives one operand's cotangent.

    Its axes are those of ``order`` along which that cotangent varies. ``types`` are the
    operands'. It is complex if any tensor is, and conjugates nothing.
    """
    others = (product.output, *product.inputs[:slot], *product.inputs[slot + 1 :])
    output = "".join(label for label in dict.fromkeys(order) if label in "".join(others))
    common = dtypes.promote(product.dtype, *types)
    dtype = types[slot] if dtypes.fits_kind(common, types[slot]) else common
    # No result is float8.
    dtype = dtype.accumulator if dtype.itemsize == 1 else dtype
    return product.bare()._replace(inputs=others, output=output, dtype=dtype)


def spread(
    values: Any,
    held: str,
    labels: str,
    shape: Sequence[Any],
    xp: Any,
    arange: Callable[[Any], Any],
) -> Any:
    """Give what ``adjoint`` computed, with axes ``held``, the axes of its operand.

    It is constant along an axis that only this operand sums, and zero off a diagonal.
    """
    if held == labels:
        return values
    firsts = [labels.index(label) for label in held]
    values = xp.moveaxis(values, tuple(range(len(held))), tuple(map(sorted(firsts).index, firsts)))
    if len(held) == len(labels):
        return values
    axes = range(len(labels))
    values = values[tuple(slice(None) if axis in firsts else None for axis in axes)]

    def positions(axis: int) -> Any:
        return arange(shape[axis])[(..., *(None for _ in labels[axis + 1 :]))]

    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:
            values = xp.where(positions(first) == positions(axis), values, 0)
    return xp.broadcast_to(values, shape)


def batch(
    product: Product, tensors: Sequence[Any], mapped: Sequence[int | None], xp: Any
) -> tuple[Product, list[Any]]:
    """One product for a whole ``vmap``, with the mapped axis first in its result."""
    factors = product.scales_as_operands()
    if any(at is not None for at in mapped[len(product.inputs) : len(factors.inputs)]):
        product = factors
    tensors, mapped, split = list(tensors), list(mapped), len(product.inputs)
    for slot, at in enumerate(mapped[split:], split):
        if at is None:
            continue
        extra = xp.moveaxis(tensors[slot], at, 0)
        gap = len(product.output) + 1 - extra.ndim
        tensors[slot] = extra[(slice(None), *(None,) * gap)]
        if all(at is None for at in mapped[:split]):
            tensors[0] = xp.broadcast_to(tensors[0], (extra.shape[0], *tensors[0].shape))
            mapped[0] = 0
    return product.batched(mapped), tensors
