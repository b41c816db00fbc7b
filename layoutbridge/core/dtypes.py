"""Element types, named as NumPy names them, and their promotion."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from layoutbridge.errors import DTypeError


class DType(str):
    """An element type. It is its own name, so it compares equal to ``"float32"``.

    ``kind`` is NumPy's letter (``b``, ``u``, ``i``, ``f``, ``c``), or ``?`` for a type that
    has no DLPack code. ``code`` is that DLPack code.
    """

    kind: str
    code: int
    itemsize: int

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (str(self),)

    @property
    def is_exact(self) -> bool:
        return self.kind in "bui"

    @property
    def is_float8(self) -> bool:
        return self.kind == "f" and self.itemsize == 1

    @property
    def component(self) -> DType:
        """The type of the real part."""
        return named(f"float{self.itemsize * 4}") if self.kind == "c" else self

    @property
    def accumulator(self) -> DType:
        """The type in which products of this type are summed."""
        return FLOAT32 if self.kind == "f" and self.itemsize < 4 else self


def _define(name: str, kind: str, code: int, itemsize: int) -> DType:
    dtype = DType(name)
    dtype.kind, dtype.code, dtype.itemsize = kind, code, itemsize
    return dtype


_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_KNOWN: dict[str, DType] = {
    dtype: dtype
    for dtype in (
        _define("bool", "b", 6, 1),
        *(_define(f"int{8 * size}", "i", 0, size) for size in (1, 2, 4, 8)),
        *(_define(f"uint{8 * size}", "u", 1, size) for size in (1, 2, 4, 8)),
        *(_define(f"float{8 * size}", "f", 2, size) for size in (2, 4, 8)),
        *(_define(f"complex{8 * size}", "c", 5, size) for size in (8, 16)),
        _define("bfloat16", "f", 4, 2),
        *(_define(f"float8_{name}", "f", 7 + i, 1) for i, name in enumerate(_FLOAT8)),
    )
}
_BY_CODE = {(dtype.code, dtype.itemsize * 8): dtype for dtype in _KNOWN.values()}

BOOL = _KNOWN["bool"]
INT8 = _KNOWN["int8"]
UINT8 = _KNOWN["uint8"]
INT32 = _KNOWN["int32"]
INT64 = _KNOWN["int64"]
FLOAT16 = _KNOWN["float16"]
BFLOAT16 = _KNOWN["bfloat16"]
FLOAT32 = _KNOWN["float32"]
FLOAT64 = _KNOWN["float64"]


def named(name: str) -> DType:
    """Look a type up. An unknown name gives a type of kind ``?``, which calls refuse."""
    return _KNOWN.get(name) or _define(name, "?", -1, 1)


def from_dlpack_code(code: int, bits: int, lanes: int) -> DType:
    known = _BY_CODE.get((code, bits)) if lanes == 1 else None
    return known or named(f"DLPack type (code {code}, {bits} bits, {lanes} lanes)")


def as_dtype(value: Any) -> DType:
    """Read a type given by name, in any letter case, or as any framework spells it."""
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _KNOWN:
        try:
            name = np.dtype(value).name
        except (TypeError, ValueError) as error:
            raise DTypeError(f"dtype={value!r} is not a type. Try 'float32'.") from error
    return named(name)


@cache
def to_numpy(dtype: DType) -> np.dtype[Any]:
    if dtype.kind == "f" and dtype.code != FLOAT32.code:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, dtype))
    return np.dtype(str(dtype))


def promote(*dtypes: DType) -> DType:
    """``numpy.result_type``, with bfloat16 ranking beside float16."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return dtypes[0]
    stand_ins = [FLOAT16 if d.kind == "f" and d.itemsize <= 2 else d for d in distinct]
    result = named(np.result_type(*map(str, stand_ins)).name)
    if result == FLOAT16 and BFLOAT16 in distinct:
        return FLOAT32 if FLOAT16 in distinct else BFLOAT16
    return result


def fits_kind(source: DType, target: DType) -> bool:
    """NumPy's ``same_kind`` rule: a cast may lose width, but no sign, fraction or phase."""
    return "buifc".index(source.kind) <= "buifc".index(target.kind)


def scalar(value: complex, dtype: DType) -> np.ndarray[Any, Any]:
    """``value`` as a 0-d array. Integers wrap round, as their products do."""
    if dtype.kind in "ui":
        return np.array(int(value.real) % 2**64, np.uint64).astype(to_numpy(dtype))
    return np.array(value, to_numpy(dtype))
