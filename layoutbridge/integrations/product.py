"""A call reduced to labels and numbers, from which its derivatives and batched forms follow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count
from string import ascii_letters
from typing import TYPE_CHECKING, Any, NamedTuple

from layoutbridge import dtypes, scopes
from layoutbridge.calls import dispatch
from layoutbridge.calls.options import Choices, Request, read_options
from layoutbridge.calls.scalar_operands import SCALAR_TYPES, fold_scalars
from layoutbridge.dtypes import DType
from layoutbridge.errors import ExchangeError, OptionError
from layoutbridge.layout import CPU, TensorSpec, compact_strides
from layoutbridge.planning.problem import Factor, Form, Problem, operand_names, pose

if TYPE_CHECKING:
    from layoutbridge.tracing import Site

# What validation needs of a tensor.
Outline = tuple[tuple[int, ...], DType]

ADDENDS = ("c", "bias")
_SPELLED_OUT = frozenset({"alpha", "beta", "dtype", "like", "stream"})
_CACHE_SIZE = 1024


class Product(NamedTuple):
    """Its tensors are one operand for each of ``inputs``, then one for each of ``extras``.

    A label has one extent: an axis that broadcasts has a label of its own, which is summed.
    ``reads_at_zero`` says that ``alpha`` is 0 only through a scalar operand, which hides no NaN.
    ``derived`` marks a product that computes a derivative.
    """

    inputs: tuple[str, ...]
    output: str
    dtype: DType
    alpha: complex = 1
    beta: complex = 0
    extras: tuple[str, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    reads_at_zero: bool = False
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
        """The derivative of the result, before its activation, by one of the extras."""
        name = self.extras[slot - len(self.inputs)]
        if name not in ADDENDS:
            raise ExchangeError(f"Cannot use {name}: a scale has no derivative here. Detach it.")
        return self.beta if name == "c" else 1

    def bare(self) -> Product:
        """The contraction alone, which is linear in each operand, as a derivative needs it."""
        if any(name.startswith("scale") for name in (*self.extras, *dict(self.options))):
            raise ExchangeError(
                "The operands of a product with scale_a= or scale_b= have no derivative here, "
                "and it would be lost. Detach them."
            )
        # The caller does not choose the layout of a gradient, so cannot be held to copy=False.
        site = self.site and self.site._replace(gradient=True)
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
    form: Form, outlines: tuple[Outline, ...], request: Request, options: Mapping[str, Any]
) -> Product:
    """Check a call as any other is checked, from the shapes and types of its tensors alone."""
    choices = request.choices
    rest = [x for x in options.items() if x[0] not in _SPELLED_OUT and x[0] not in choices.extras]
    plain = tuple((name, _plain(value)) for name, value in rest)
    return _product_of(form, outlines, choices, request.scalars[1:3], plain)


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
    reads = factors[0] == 0 and choices.settings.factors[0] != Factor.ZERO
    dtype = problem.out.dtype
    return Product(tuple(terms), result, dtype, *factors, choices.extras, options, reads)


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
    if product.reads_at_zero:
        settings = request.choices.settings
        settings = settings._replace(factors=(Factor.INTEGER, *settings.factors[1:]))
        request = request._replace(choices=request.choices._replace(settings=settings))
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
    result = dispatch.call(form, operands, out, request)
    if scopes.OPEN_TRACES:
        from layoutbridge.tracing import record

        traces = scopes.current_traces() or (scopes.OPEN_TRACES if detached else ())
        record(traces, form, operands, out, request, product.site)
    return result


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
