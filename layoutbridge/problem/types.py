"""The type of a call's result, by the rules of the result's framework, and that of its work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from layoutbridge.core import dtypes
from layoutbridge.core.dtypes import FLOAT32, FLOAT64, INT64, DType
from layoutbridge.errors import DTypeError
from layoutbridge.problem.epilogue import ACTIVATIONS
from layoutbridge.problem.equation import Equation, Shape
from layoutbridge.problem.settings import Factor, Settings

_FLOAT8_FACTORS = {"float8_e4m3fn", "float8_e5m2"}
_WIDEST_FACTOR = {"b": Factor.ONE, "f": Factor.REAL, "c": Factor.COMPLEX}


def require_supported(factors: Mapping[str, DType], keyed: Mapping[str, DType]) -> None:
    for name, dtype in {**factors, **keyed}.items():
        if dtype.kind == "?" or (
            dtype.is_float8 and not (name in factors and dtype in _FLOAT8_FACTORS)
        ):
            raise DTypeError(
                f"{name} is {dtype}, which is not supported. Cast it to bool, an integer type, "
                "float16, bfloat16, float32, float64, complex64 or complex128. Operands "
                "may also be float8_e4m3fn or float8_e5m2."
            )


def torch_einsum_type(
    types: Sequence[DType], shapes: Sequence[Shape], equation: Equation
) -> DType | None:
    """The type that ``torch.einsum`` gives, if it accepts these types.

    It sums integers within one operand as int64, multiplies by its own promotion, and contracts
    only pairs of one type. Whether more operands form such pairs depends on its order, so they
    always follow its promotion.
    """
    stepped = [
        {mode for mode, extent in zip(modes, shape, strict=True) if extent != 1 or len(types) == 1}
        for modes, shape in zip(equation.inputs, shapes, strict=True)
    ]
    summed = [modes.difference(equation.output) for modes in stepped]
    shared = {mode for modes in summed for mode in modes if sum(mode in x for x in summed) > 1}
    widened = [
        INT64 if dtype.is_exact and modes - shared else dtype
        for dtype, modes in zip(types, summed, strict=True)
    ]
    if shared and len(types) == 2 and widened[0] != widened[1]:
        return None
    return dtypes.promote(*([dtype for dtype in widened if not dtype.is_exact] or widened))


def result_and_work(
    factors: Mapping[str, DType], keyed: Mapping[str, DType], settings: Settings
) -> tuple[DType, DType]:
    """The type of the result, and the type in which the work is done."""
    asked = keyed.get("out", settings.dtype)
    computed = settings.dtype or asked
    if asked != computed and settings.casting is None and settings.rules != "numpy":
        raise DTypeError(f"out is {asked} but dtype={computed} was asked for. Omit one.")
    common = dtypes.promote(*factors.values())
    if all(dtype.is_float8 for dtype in factors.values()):
        # No result is float8, and every wider type holds float8 exactly.
        common = asked if asked is not None and asked.kind == "f" else FLOAT32
    product = settings.promoted or common
    # A scalar operand is a factor like alpha, which need only fit a type that is asked for.
    result = asked or settings.promoted or dtypes.promote(common, *settings.scalar_types)
    require_supported({}, {"dtype": result})
    if computed is not None and computed != result:
        # As in NumPy, dtype= is then the type of the product, which is cast to that of out.
        require_supported({}, {"dtype": computed})
        _require_castable(factors, computed, result, settings.casting or "same_kind")
    if settings.casting is not None:
        product = _require_castable(factors, settings.dtype or product, result, settings.casting)
    for name, dtype in {"the product": product, **keyed}.items():
        if not dtypes.fits_kind(dtype, result):
            raise DTypeError(
                f"{name} is {dtype}, which does not fit a result of type {result}. "
                f"Pass an out or a dtype such as {dtypes.promote(dtype, result)}."
            )
    _require_defined(result, settings)
    if settings.casting == "unsafe" and settings.dtype is not None:
        common = dtypes.promote(*(operand_type(x, settings) for x in factors.values()))
    work = dtypes.promote(common, result, computed or result)
    if result.is_exact and all(dtype.is_exact for dtype in factors.values()):
        # uint64 with int64 promotes to float64, which would round what integers only wrap.
        return result, work if work.is_exact else result
    return result, dtypes.promote(work, FLOAT64) if settings.extreme_factor else work


def operand_type(dtype: DType, settings: Settings) -> DType:
    """``casting="unsafe"`` casts each operand to ``dtype=`` first, and may drop a fraction."""
    asked = settings.dtype
    lossy = settings.casting == "unsafe" and asked and not dtypes.fits_kind(dtype, asked)
    return asked if asked and lossy else dtype


def _require_castable(
    factors: Mapping[str, DType], computed: DType, result: DType, casting: str
) -> DType:
    """Check the casts that NumPy would make, and give the type that must still fit the result."""
    casts = [(name, dtype, computed) for name, dtype in factors.items()]
    for name, source, target in (*casts, ("the product", computed, result)):
        if not np.can_cast(dtypes.to_numpy(source), dtypes.to_numpy(target), casting):  # type: ignore[arg-type]
            raise DTypeError(
                f"Cannot cast {name} from {source} to {target} with casting={casting!r}."
            )
    return result if casting == "unsafe" else computed


def _require_defined(result: DType, settings: Settings) -> None:
    widest = _WIDEST_FACTOR.get(result.kind, Factor.INTEGER)
    for position, factor in enumerate(settings.factors):
        if factor > widest:
            name = f"scales[{position}]" if settings.op else ("alpha", "beta")[position]
            name += ", or a scalar operand," * (bool(settings.scalar_types) and not position)
            what = {Factor.COMPLEX: "complex", Factor.REAL: "fractional"}.get(factor, "not 0 or 1")
            raise DTypeError(f"{name} is {what}, but the result is {result}. Pass a wider dtype=.")
    if settings.op in ("max", "min") and result.kind == "c":
        raise DTypeError(f"op={settings.op!r} needs ordered values, but the result is {result}.")
    activation = settings.activation
    if activation and result.kind not in ACTIVATIONS[activation].kinds:
        raise DTypeError(
            f"activation={activation!r} is not defined for {result}. "
            "Pass a real floating-point dtype=."
        )
