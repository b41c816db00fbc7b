"""The keyword options of a call, split into what its plan depends on and what it does not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import inf
from numbers import Integral, Number
from typing import Any, NamedTuple, TypedDict

import numpy as np

from layoutbridge.core.dtypes import as_dtype
from layoutbridge.errors import DTypeError, ExchangeError, OptionError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.registry import adapter_named, adapter_of
from layoutbridge.problem.epilogue import ACTIVATIONS
from layoutbridge.problem.settings import Factor, Settings

PRECISIONS = ("full", "split", "tf32")
BACKEND_NAMES = ("blas", "cublas", "cutensor", "kernel")
OPERATIONS = ("add", "multiply", "max", "min")


class PlacementOptions(TypedDict, total=False):
    """The options that every call takes."""

    dtype: Any
    like: Any
    copy: bool | None
    backend: str | None
    stream: Any
    allow_transposed_out: bool


class Options(PlacementOptions, total=False):
    """The options of a product, besides ``out``."""

    alpha: complex
    beta: complex
    c: Any
    precision: str
    bias: Any
    activation: str | None
    scale_a: Any
    scale_b: Any


_PLACEMENT = frozenset(PlacementOptions.__annotations__)
_PRODUCT = frozenset(Options.__annotations__)


class Choices(NamedTuple):
    """The options that select a prepared call. ``extras`` names the tensors passed by keyword."""

    settings: Settings = Settings()
    like: Adapter | None = None
    extras: tuple[str, ...] = ()
    plan: Any = None


class Request(NamedTuple):
    """``scalars`` are 1 and then the factors. A ``stream`` of ``None`` is the current one."""

    choices: Choices = Choices()
    scalars: tuple[complex, ...] = (1, 1, 0)
    extras: tuple[Any, ...] = ()
    stream: int | None = None


DEFAULTS = Request()


def read_options(options: Mapping[str, Any], has_out: bool) -> Request:
    """Read the options of ``matmul``, ``einsum`` or ``plan``."""
    _require_known(options, _PRODUCT)
    get = options.get
    alpha, alpha_factor = read_scalar("alpha", get("alpha", 1))
    beta, beta_factor = read_scalar("beta", get("beta", 0))
    c = get("c")
    if c is not None and "beta" not in options:
        raise OptionError("c is given, but beta is 0 by default and would ignore it. Pass beta=1.")
    if beta and c is None and not has_out:
        raise OptionError(f"beta={beta} has nothing to scale. Pass c=, or out= to add to it.")
    extras = {name: tensor for name in ("c", "bias") if (tensor := get(name)) is not None}
    for name in ("scale_a", "scale_b"):
        if isinstance(scale := get(name), Number):
            alpha, alpha_factor = read_scalar("alpha", alpha * read_scalar(name, scale)[0])
        elif scale is not None:
            extras[name] = scale
    factors = alpha_factor, beta_factor
    return _request(options, factors, (1, alpha, beta), extras, None)


def read_elementwise_options(
    options: Mapping[str, Any], op: str, scales: Sequence[complex] | None, count: int
) -> Request:
    _require_known(options, _PLACEMENT)
    if count not in (2, 3):
        raise OptionError(f"elementwise takes two or three operands, but {count} were passed.")
    if scales is None:
        scales = (1,) * count
    if not hasattr(scales, "__len__") or len(scales) != count:
        raise OptionError(f"scales={scales!r} must hold one number for each of {count} operands.")
    values, factors = zip(*(read_scalar("a scale", scale) for scale in scales), strict=True)
    return _request(options, factors, (1, *values), {}, one_of("op", op, OPERATIONS))


def _require_known(options: Mapping[str, Any], known: frozenset[str]) -> None:
    if not known.issuperset(options):
        unknown = ", ".join(sorted(options.keys() - known))
        raise OptionError(
            f"Unknown option {unknown}. The options are out, {', '.join(sorted(known))}."
        )


def _request(
    options: Mapping[str, Any],
    factors: tuple[Factor, ...],
    scalars: tuple[complex, ...],
    extras: dict[str, Any],
    op: str | None,
) -> Request:
    get = options.get
    like, stream = get("like"), get("stream")
    named = (
        get("dtype"),
        get("copy"),
        get("precision"),
        get("backend"),
        get("allow_transposed_out"),
        get("activation"),
    )
    try:
        choices = _choices(
            factors,
            any(map(is_extreme, scalars)),
            op,
            None if like is None else _like(like),
            tuple(extras),
            *named,
        )
    except TypeError as error:
        if isinstance(error, DTypeError | OptionError):
            raise
        raise OptionError(f"An option has a value of the wrong type: {error}.") from error
    return Request(choices, scalars, tuple(extras.values()), read_stream(stream))


@lru_cache(maxsize=256)
def _choices(
    factors: tuple[Factor, ...],
    extreme: bool,
    op: str | None,
    like: Adapter | None,
    extras: tuple[str, ...],
    dtype: Any,
    copy: Any,
    precision: Any,
    backend: Any,
    allow_transposed_out: Any,
    activation: Any,
) -> Choices:
    if copy not in (None, False):
        raise OptionError(
            f"copy={copy!r} is not valid. Pass None to allow copies or False to forbid them."
        )
    settings = Settings(
        factors=factors,
        dtype=None if dtype is None else as_dtype(dtype),
        copy=copy is None,
        precision="full" if precision is None else one_of("precision", precision, PRECISIONS),
        backend=None if backend is None else one_of("backend", backend, BACKEND_NAMES),
        allow_transposed_out=bool(allow_transposed_out),
        op=op,
        extreme_factor=extreme,
        activation=None if activation is None else one_of("activation", activation, [*ACTIVATIONS]),
    )
    return Choices(settings, like, extras)


def one_of(option: str, value: Any, valid: Sequence[str]) -> str:
    name = str(value).strip().lower()
    if name not in valid:
        raise OptionError(f"{option}={value!r} is not valid. Choose from {', '.join(valid)}.")
    return name


def _like(like: Any) -> Adapter:
    if isinstance(like, str):
        return adapter_named(like)
    adapter = adapter_of(like)
    if type(adapter) is Adapter and not any(
        hasattr(like, name) for name in ("__dlpack__", "__cuda_array_interface__")
    ):
        raise ExchangeError(
            f"like must be a framework's name or a tensor, not {type(like).__name__}."
        )
    return adapter


def read_scalar(name: str, value: Any) -> tuple[complex, Factor]:
    """A scalar as the plainest Python number that equals it, and what a plan may know of it."""
    if type(value) is not int and type(value) is not float:
        if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
            value = value.item()
        if not isinstance(value, Number):
            raise DTypeError(
                f"{name} must be a Python or NumPy number, not a {type(value).__name__}. "
                "For a 0-d tensor, pass its .item()."
            )
        value = int(value) if isinstance(value, Integral) else complex(value)  # type: ignore[call-overload]
        if value.imag:
            return value, Factor.COMPLEX
        value = value.real
    if value == 0:
        return 0, Factor.ZERO
    if value == 1:
        return 1, Factor.ONE
    return value, Factor.INTEGER if value % 1 == 0 else Factor.REAL


def is_extreme(number: complex) -> bool:
    """Whether a factor is finite, but would overflow or lose digits as a float32."""
    return type(number) is not int and (0 < abs(number) < 2.0**-126 or 2.0**127 < abs(number) < inf)


def read_stream(stream: Any) -> int | None:
    """The handle of a stream given as any framework's object, or as a handle."""
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    stream = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(stream, float | str) or not hasattr(stream, "__int__") or int(stream) < 0:
        raise OptionError(f"stream={stream!r} is neither a CUDA stream nor the handle of one.")
    # CUDA has two handles for the legacy default stream.
    return 0 if int(stream) == 1 else int(stream)
