"""One call, checked and reduced to what decides its plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from layoutbridge.core.dtypes import DType
from layoutbridge.core.layout import CPU, TensorSpec, compact_strides, require_supported_device
from layoutbridge.core.memory import ADDRESS_LIMIT
from layoutbridge.errors import DeviceError, ExchangeError, ShapeError
from layoutbridge.problem import types
from layoutbridge.problem.epilogue import Epilogue
from layoutbridge.problem.equation import Equation, Shape, matmul_equation
from layoutbridge.problem.operands import Operand, Role, keyword_operand
from layoutbridge.problem.settings import Settings
from layoutbridge.problem.subscripts import Subscripts, einsum_equation, parse

# What a call computes: None for matmul, otherwise einsum's subscripts.
Form = str | Subscripts | None


class Problem(NamedTuple):
    """``operands`` are all the call's tensors, in the order of their slots. ``out`` is last."""

    equation: Equation
    operands: tuple[Operand, ...]
    work: DType
    settings: Settings
    out_is_new: bool

    @property
    def factors(self) -> tuple[Operand, ...]:
        return self.operands[: len(self.equation.inputs)]

    @property
    def keywords(self) -> tuple[str, ...]:
        """The names of the inputs that are passed by keyword."""
        return tuple(x.name for x in self.operands if x.role not in (Role.FACTOR, Role.OUT))

    @property
    def epilogue(self) -> Epilogue[str]:
        scales = tuple(x.name for x in self.operands if x.role is Role.SCALE)
        bias = next((x.name for x in self.operands if x.role is Role.BIAS), None)
        return Epilogue(scales, bias, self.settings.activation)

    @property
    def out(self) -> TensorSpec:
        return self.operands[-1].spec

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {operand.name: operand.spec for operand in self.operands}


def operand_names(form: Form, count: int) -> tuple[str, ...]:
    return ("a", "b") if form is None else tuple(f"operand {i}" for i in range(count))


def equation_of(form: Form, shapes: Sequence[Shape]) -> Equation:
    if form is None:
        return matmul_equation(*shapes)
    return einsum_equation(parse(form) if isinstance(form, str) else form, shapes)


def pose(
    form: Form,
    factors: Sequence[TensorSpec],
    keyed: Mapping[str, TensorSpec],
    settings: Settings,
    same_memory: bool = False,
) -> Problem:
    """Check devices, then types, then shapes. ``keyed`` holds the tensors passed by keyword.

    ``same_memory`` says that there are two factors, which start at the same address.
    """
    if not factors:
        raise ShapeError("At least one operand is needed.")
    named = dict(zip(operand_names(form, len(factors)), factors, strict=True))
    device = _common_device({**named, **keyed})
    factor_types, keyed_types = ({k: x[k].dtype for k in x} for x in (named, keyed))
    types.require_supported(factor_types, keyed_types)
    shapes = [spec.shape for spec in factors]
    if "out" not in keyed and _follows_torch(form, factors, settings):
        promoted = types.torch_einsum_type(
            [*factor_types.values()], shapes, equation_of(form, shapes)
        )
        settings = settings._replace(promoted=promoted)
    result, work = types.result_and_work(factor_types, keyed_types, settings)
    equation = equation_of(form, shapes)
    _require_possible(equation, result, settings)
    first = next(iter(named))
    operands = [
        Operand(name, Role.FACTOR, spec, modes, first if same_memory and name != first else None)
        for (name, spec), modes in zip(named.items(), equation.inputs, strict=True)
    ]
    strides = _result_strides(equation, operands, settings.order)
    keyed = {**keyed, "out": keyed.get("out", TensorSpec(equation.shape, strides, result, device))}
    operands += [keyword_operand(name, spec, equation) for name, spec in keyed.items()]
    return Problem(equation, tuple(operands), work, settings, "out" not in keyed_types)


def _follows_torch(form: Form, factors: Sequence[TensorSpec], settings: Settings) -> bool:
    """Whether torch has an ``einsum`` for this call whose type may differ from NumPy's."""
    is_einsum = isinstance(form, str) or (form is not None and form.is_einsum)
    return (
        settings.rules == "torch"
        and is_einsum
        and not (settings.op or settings.scalar_types or settings.promoted or settings.dtype)
        and any(spec.dtype.is_exact for spec in factors)
        and not any(spec.dtype.is_float8 for spec in factors)
    )


def _common_device(tensors: Mapping[str, TensorSpec]) -> str:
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


def _require_possible(equation: Equation, result: DType, settings: Settings) -> None:
    shape = equation.shape
    if prod(filter(None, shape)) * result.itemsize >= ADDRESS_LIMIT // 2:
        raise ShapeError(f"The result, of shape {shape}, would not fit in any memory.")
    if settings.op and any(set(modes) - set(equation.output) for modes in equation.inputs):
        raise ShapeError(
            "elementwise sums nothing, so every label must be in the output. Write the output "
            "out, as in 'ab,ba->ab', or use einsum."
        )


def _result_strides(equation: Equation, factors: Sequence[Operand], order: str) -> Shape:
    """The strides of a new result, for each of NumPy's values of ``order=``."""
    if order == "C":
        return compact_strides(equation.shape)
    slowest_first = list(equation.output)
    if order == "K":
        # An axis is as fast as it is in the operand that steps along it most finely.
        steps = [
            (abs(stride) * x.spec.unit, mode)
            for x in factors
            for mode, stride in zip(x.modes, x.spec.canonical().strides, strict=True)
            if stride
        ]
        slowest_first.sort(key=lambda mode: -min((s for s, m in steps if m == mode), default=0))
    elif order == "F" or all(x.spec.layout.T.is_compact for x in factors):
        slowest_first.reverse()
    strides = compact_strides([equation.extents[mode] for mode in slowest_first])
    return tuple(strides[slowest_first.index(mode)] for mode in equation.output)
