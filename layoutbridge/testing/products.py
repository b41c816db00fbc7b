"""Check a product that is described as ``matmul`` or ``einsum`` would be called."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, TypedDict, Unpack

import numpy as np

from layoutbridge.calls.options import one_of, read_scalar
from layoutbridge.calls.scalar_operands import SCALAR_TYPES
from layoutbridge.calls.spellings import read_precision
from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.errors import DTypeError, OptionError, ShapeError
from layoutbridge.problem.epilogue import ACTIVATIONS
from layoutbridge.problem.equation import Equation, broadcast, matmul_equation
from layoutbridge.problem.operands import keyword_operand
from layoutbridge.problem.problem import operand_names
from layoutbridge.problem.subscripts import einsum_equation, from_interleaved, parse
from layoutbridge.testing.model import Product
from layoutbridge.testing.values import Array, type_of, values_of
from layoutbridge.testing.verdicts import judge

# Below this many multiplications, finding a good order takes longer than using none.
_PLAIN_LOOP = 20_000


class ProductOptions(TypedDict, total=False):
    """The options of a call that bear on its values."""

    alpha: complex
    beta: complex
    c: Any
    bias: Any
    activation: str | None
    scale_a: Any
    scale_b: Any
    dtype: Any
    precision: str


def error_bound(*arguments: Any, **options: Unpack[ProductOptions]) -> Array:
    """How far each element of ``a @ b``, or of ``subscripts, *operands``, may be from exact.

    The bound holds for any order of summation, with or without fused multiply-add, and for
    additions that truncate. It is zero for integers, and infinite where a sum may overflow.
    """
    product = _describe(arguments, options, None)
    if product.dtype.is_exact:
        return np.zeros(product.shape)
    with np.errstate(all="ignore"):
        return product.reference().bound


def assert_product_close(result: Any, *arguments: Any, **options: Unpack[ProductOptions]) -> None:
    """Raise ``AssertionError`` unless ``result`` is within ``error_bound`` of the product.

    For a call that added to ``out``, pass what ``out`` held before as ``c``.
    """
    __tracebackhide__ = True
    values = values_of("result", result)
    product = _describe(arguments, options, type_of(values.dtype))
    if product.dtype != type_of(values.dtype):
        raise AssertionError(f"The result is {values.dtype}, but dtype is {product.dtype}.")
    judge(values, product)


def _describe(arguments: Sequence[Any], options: ProductOptions, dtype: DType | None) -> Product:
    if unknown := options.keys() - ProductOptions.__optional_keys__:
        known = ", ".join(ProductOptions.__annotations__)
        raise OptionError(f"Unknown option {', '.join(sorted(unknown))}. The options are {known}.")
    if arguments and isinstance(arguments[0], str):
        form, given = parse(arguments[0]), arguments[1:]
    elif len(arguments) == 2:
        form, given = None, arguments
    else:
        form, given = from_interleaved(arguments)
    names = operand_names(form, len(given))
    operands = [values_of(name, x) for name, x in zip(names, given, strict=True)]
    shapes = [x.shape for x in operands]
    equation = matmul_equation(*shapes) if form is None else einsum_equation(form, shapes)
    types = [type_of(x.dtype) for x in operands]
    # A scalar operand widens a new result, but like alpha it need only fit a type that is given.
    tensors = [t for t, x in zip(types, given, strict=True) if not isinstance(x, SCALAR_TYPES)]
    common = dtypes.promote(*(tensors or types))
    if all(type_of(x.dtype).startswith("float8") for x in operands):
        common = dtypes.FLOAT32
    if options.get("dtype") is not None:
        dtype = dtypes.as_dtype(options["dtype"])
    dtype = dtype or dtypes.promote(common, *(t for t in types if not t.is_float8))
    if not all(dtypes.fits_kind(t, dtype) or t.is_exact for t in types):
        common = dtypes.promote(*types)
    if dtype.kind == "?" or not dtypes.fits_kind(common, dtype):
        raise DTypeError(f"The product is {common}, which does not fit a result of type {dtype}.")
    summed = set(range(len(equation.extents))) - set(equation.output)
    stepped = [
        {mode for mode, extent in zip(modes, shape, strict=True) if extent > 1}
        for modes, shape in zip(equation.inputs, shapes, strict=True)
    ]
    activation = options.get("activation")
    return Product(
        contract=np.matmul if form is None else partial(_contract, equation),
        operands=operands,
        shape=equation.shape,
        terms=prod(equation.extents[mode] for mode in summed),
        dtype=dtype,
        work=dtypes.promote(common, dtype),
        reordered=len(operands) > 2 or bool(summed & (stepped[0] ^ stepped[-1])),
        factors=_factors(options),
        scales=_lines(options, equation),
        addends=_addends(options, equation.shape),
        activation=activation and one_of("activation", activation, [*ACTIVATIONS]),
        precision=read_precision(options.get("precision")),
    )


def _factors(options: ProductOptions) -> list[complex]:
    numbers = [x.item() for x in _scales(options).values() if x.size == 1]
    return [x for x in (read_scalar("alpha", options.get("alpha", 1))[0], *numbers) if x != 1]


def _scales(options: ProductOptions) -> dict[str, Array]:
    given = {"scale_a": options.get("scale_a"), "scale_b": options.get("scale_b")}
    return {name: values_of(name, scale) for name, scale in given.items() if scale is not None}


def _lines(options: ProductOptions, equation: Equation) -> list[Array]:
    """The scales with one value for each row or each column."""
    lines = {name: x for name, x in _scales(options).items() if x.size != 1}
    for name, x in lines.items():
        keyword_operand(name, TensorSpec(x.shape, x.strides, type_of(x.dtype), CPU), equation)
    return [*lines.values()]


def _addends(options: ProductOptions, shape: tuple[int, ...]) -> list[tuple[complex, Array]]:
    beta, c = read_scalar("beta", options.get("beta", 0))[0], options.get("c")
    if (c is None and beta) or (c is not None and "beta" not in options):
        raise OptionError("Pass beta= and c= together; c holds the values from before the call.")
    addends = []
    for name, factor, addend in (("c", beta, c), ("bias", 1, options.get("bias"))):
        if factor and addend is not None:
            values = values_of(name, addend)
            if broadcast([values.shape, shape]) != shape:
                raise ShapeError(f"{name} (shape {values.shape}) does not broadcast to {shape}.")
            addends.append((factor, values))
    return addends


def _contract(equation: Equation, *operands: Array) -> Array:
    """NumPy has only 52 labels and broadcasts in fewer cases, so axes of extent 1 are dropped."""
    labels: dict[int, int] = {}
    arguments: list[Any] = []
    for modes, x in zip(equation.inputs, operands, strict=True):
        kept = (mode for mode, extent in zip(modes, x.shape, strict=True) if extent > 1)
        arguments += [x.squeeze(), [labels.setdefault(mode, len(labels)) for mode in kept]]
    arguments.append([labels[mode] for mode in equation.output if mode in labels])
    if len(operands) > 2 and prod(equation.extents) << len(operands) > _PLAIN_LOOP:
        import opt_einsum

        result = opt_einsum.contract(*arguments)
    else:
        result = np.einsum(*arguments, optimize=prod(equation.extents) > _PLAIN_LOOP)
    return np.asarray(result).reshape(equation.shape)
