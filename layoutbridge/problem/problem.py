"""One call, checked and reduced to what decides its plan."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import CPU, TensorSpec, compact_strides, require_supported_device
from layoutbridge.core.memory import ADDRESS_LIMIT
from layoutbridge.errors import DeviceError, DTypeError, ExchangeError, ShapeError
from layoutbridge.problem.equation import Equation, broadcast, matmul_equation
from layoutbridge.problem.subscripts import Subscripts, einsum_equation, parse

# What a call computes: None for matmul, otherwise einsum's subscripts.
Form = str | Subscripts | None


_FLOAT8_OPERANDS = {"float8_e4m3fn", "float8_e5m2"}


class Factor(IntEnum):
    """What a plan knows of a scalar. The value itself arrives with each call."""

    ZERO = 0
    ONE = 1
    INTEGER = 2
    REAL = 3
    COMPLEX = 4


class Settings(NamedTuple):
    """The options that bear on a plan.

    ``factors`` describes alpha and beta, or the scales of an elementwise ``op``.
    ``scalar_types`` are those of scalar operands, which promote the result's type.
    ``zero_operand`` says that one of them is zero, which unlike a zero alpha hides no NaN.
    ``reused`` says that the plan will run often enough to be worth compiling a kernel.
    """

    factors: tuple[Factor, ...] = (Factor.ONE, Factor.ZERO)
    dtype: DType | None = None
    copy: bool = True
    precision: str = "full"
    backend: str | None = None
    allow_transposed_out: bool = False
    op: str | None = None
    scalar_types: tuple[DType | type, ...] = ()
    reused: bool = False
    activation: str | None = None
    zero_operand: bool = False


class Problem(NamedTuple):
    """``extras`` are the named inputs besides the operands, such as ``c``."""

    equation: Equation
    names: tuple[str, ...]
    operands: tuple[TensorSpec, ...]
    extras: tuple[tuple[str, TensorSpec], ...]
    out: TensorSpec
    work: DType
    settings: Settings
    out_is_new: bool

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor of the call by name, in the order of their slots. ``out`` is last."""
        return dict([*zip(self.names, self.operands, strict=True), *self.extras, ("out", self.out)])


def operand_names(form: Form, count: int) -> tuple[str, ...]:
    return ("a", "b") if form is None else tuple(f"operand {i}" for i in range(count))


def pose(
    form: Form, operands: Sequence[TensorSpec], keyed: dict[str, TensorSpec], settings: Settings
) -> Problem:
    """Check devices, then types, then shapes. ``keyed`` holds ``out`` and the extras."""
    names = operand_names(form, len(operands))
    tensors = dict(zip(names, operands, strict=True)) | keyed
    if not operands:
        raise ShapeError("At least one operand is needed.")
    device = _common_device(tensors)
    result, work = _types(tensors, names, settings)
    shapes = [operand.shape for operand in operands]
    if form is None:
        equation = matmul_equation(*shapes)
    else:
        equation = einsum_equation(parse(form) if isinstance(form, str) else form, shapes)
    _check_shapes(equation, keyed, result, settings)
    shape = equation.shape
    out = keyed.get("out", TensorSpec(shape, compact_strides(shape), result, device))
    extras = tuple((name, spec) for name, spec in keyed.items() if name != "out")
    return Problem(
        equation, names, tuple(operands), extras, out, work, settings, "out" not in keyed
    )


def _common_device(tensors: dict[str, TensorSpec]) -> str:
    for name, spec in tensors.items():
        misplaced = min(spec.alignment, spec.unit) < spec.dtype.component.itemsize
        if spec.device != CPU and spec.nbytes and (misplaced or spec.byte_swapped):
            raise ExchangeError(
                f"Cannot use {name}: a GPU cannot read {spec.dtype} elements that are "
                "byte-swapped or not aligned to their size. Pass an aligned copy."
            )
    first, *_ = tensors
    device = tensors[first].device
    for name, spec in tensors.items():
        require_supported_device(name, spec.device)
        if spec.device != device:
            raise DeviceError(
                f"{first} is on {device} but {name} is on {spec.device}. Data never changes "
                "device unasked: move one of them first."
            )
    return device


def _require_arithmetic(name: str, dtype: DType) -> None:
    if dtype.kind == "?" or dtype.startswith("float8"):
        raise DTypeError(
            f"{name} is {dtype}, which is not supported. Cast it to bool, an integer type, "
            "float16, bfloat16, float32, float64, complex64 or complex128. Operands "
            "may also be float8_e4m3fn or float8_e5m2."
        )


def _types(
    tensors: dict[str, TensorSpec], names: Sequence[str], settings: Settings
) -> tuple[DType, DType]:
    """The type of the result, and the type in which the work is done."""
    for name, spec in tensors.items():
        if name not in names or spec.dtype not in _FLOAT8_OPERANDS:
            _require_arithmetic(name, spec.dtype)
    strong = [t for t in settings.scalar_types if isinstance(t, DType)]
    common = dtypes.promote(*(tensors[name].dtype for name in names), *strong)
    for python_type in settings.scalar_types:
        if isinstance(python_type, type):
            common = dtypes.promote_with_python(common, python_type)
    out = tensors.get("out")
    asked = settings.dtype or (None if out is None else out.dtype)
    if {tensors[name].dtype for name in names} <= _FLOAT8_OPERANDS and not settings.scalar_types:
        # No result is float8, and every wider type holds float8 exactly.
        common = asked if asked is not None and asked.kind == "f" else dtypes.FLOAT32
    result = asked or common
    _require_arithmetic("dtype", result)
    if out is not None and out.dtype != result:
        raise DTypeError(f"out is {out.dtype} but dtype={result} was asked for. Omit one.")
    sources = {"the product": common}
    sources |= {name: spec.dtype for name, spec in tensors.items() if name not in names}
    for name, dtype in sources.items():
        if not dtypes.fits_kind(dtype, result):
            raise DTypeError(
                f"{name} is {dtype}, which does not fit a result of type {result}. "
                f"Pass an out or a dtype such as {dtypes.promote(dtype, result)}."
            )
    widest = {"b": Factor.ONE, "f": Factor.REAL, "c": Factor.COMPLEX}.get(
        result.kind, Factor.INTEGER
    )
    for position, factor in enumerate(settings.factors):
        if factor > widest:
            name = f"scales[{position}]" if settings.op else ("alpha", "beta")[position]
            what = {Factor.COMPLEX: "complex", Factor.REAL: "fractional"}.get(factor, "not 0 or 1")
            raise DTypeError(f"{name} is {what}, but the result is {result}. Pass a wider dtype=.")
    if settings.op in ("max", "min") and result.kind == "c":
        raise DTypeError(f"op={settings.op!r} needs ordered values, but the result is {result}.")
    if settings.activation and result.kind not in {"relu": "uif"}.get(settings.activation, "f"):
        raise DTypeError(
            f"activation={settings.activation!r} is not defined for {result}. "
            "Pass a real floating-point dtype=."
        )
    work = dtypes.promote(common, result)
    # uint64 with int64 promotes to float64, which would round what integers only wrap.
    return result, (result if result.is_exact and not work.is_exact else work)


def _check_shapes(
    equation: Equation, keyed: dict[str, TensorSpec], result: DType, settings: Settings
) -> None:
    shape = equation.shape
    for name, spec in keyed.items():
        if name == "out" and spec.shape != shape:
            raise ShapeError(f"out has shape {spec.shape}, but the result has shape {shape}.")
        if name.startswith("scale_"):
            if prod(spec.shape) != 1:
                raise ShapeError(f"{name} has shape {spec.shape}, but it must be one number.")
        elif broadcast([spec.shape, shape]) != shape:
            raise ShapeError(
                f"{name} has shape {spec.shape}, which does not broadcast to the result's {shape}."
            )
    if prod(filter(None, shape)) * result.itemsize >= ADDRESS_LIMIT // 2:
        raise ShapeError(f"The result, of shape {shape}, would not fit in any memory.")
    if settings.op and any(set(modes) - set(equation.output) for modes in equation.inputs):
        raise ShapeError(
            "elementwise sums nothing, so every label must be in the output. Write the output "
            "out, as in 'ab,ba->ab', or use einsum."
        )
