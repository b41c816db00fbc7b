"""The keyword options of a call, split into what its plan depends on and what it does not."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from math import inf
from numbers import Integral, Number, Real
from sys import float_info
from typing import Any, NamedTuple, TypedDict

import numpy as np

from layoutbridge.calls.running import reporter
from layoutbridge.calls.spellings import read_path, read_precision
from layoutbridge.core.dtypes import as_dtype
from layoutbridge.core.memory import ADDRESS_LIMIT
from layoutbridge.errors import DTypeError, ExchangeError, OptionError
from layoutbridge.exchange.adapter import Adapter
from layoutbridge.exchange.registry import adapter_named, adapter_of, is_framework_tensor
from layoutbridge.problem.epilogue import ACTIVATIONS
from layoutbridge.problem.operands import KEYWORD_ROLES
from layoutbridge.problem.settings import Factor, Settings

BACKEND_NAMES = ("blas", "cublas", "cutensor", "kernel")
OPERATIONS = ("add", "multiply", "max", "min")
ORDERS = ("c", "f", "a", "k")
CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


class PlacementOptions(TypedDict, total=False):
    """The options that every call takes."""

    dtype: Any
    like: Any
    copy: bool | None
    backend: str | None
    stream: Any
    allow_transposed_out: bool
    memory_limit: float | None
    progress: Callable[[float], object] | None


class Options(PlacementOptions, total=False):
    """The options of a product, besides ``out``."""

    alpha: complex
    beta: complex
    c: Any
    precision: Any
    bias: Any
    activation: str | None
    scale_a: Any
    scale_b: Any
    order: str | None
    casting: str | None
    preferred_element_type: Any


class MatmulOptions(Options, total=False):
    axes: Any


_PLACEMENT = frozenset(PlacementOptions.__annotations__)
# The public functions have respelled the one, and put the other among the options.
_PRODUCT = frozenset(Options.__annotations__) - {"preferred_element_type"} | {"optimize"}
_TENSORS = tuple(name for name in KEYWORD_ROLES if name != "out")
# The options whose values may change from call to call, or cannot be hashed as they are given.
_NOT_AS_GIVEN = frozenset({*_TENSORS, "alpha", "beta", "stream", "like", "optimize", "progress"})
_ZERO, _ONE, _INTEGER, _REAL, _COMPLEX = Factor
_new_tuple = tuple.__new__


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
    progress: Callable[[float], object] | None = None

    def reporting(self) -> tuple[Any, ...]:
        """The scalars of a call that has a callback, which travels to its launch behind them."""
        return self.scalars if self.progress is None else (*self.scalars, reporter(self.progress))


DEFAULTS = Request()


def read_options(options: Mapping[str, Any], has_out: bool) -> Request:
    """Read the options of ``matmul``, ``einsum`` or ``plan``.

    Every call with an option comes here, so all that can be is left to the cached ``_choices``.
    """
    alpha: complex = 1
    beta: complex = 0
    alpha_factor, beta_factor, extreme, stream, progress = _ONE, _ZERO, False, None, None
    names: tuple[str, ...] = ()
    tensors: tuple[Any, ...] = ()
    named: tuple[Any, ...] = ()
    for name in options:
        value = options[name]
        if name not in _NOT_AS_GIVEN:
            named += (name, value)
        elif name == "bias" or name == "c":
            if value is not None:
                names += (name,)
                tensors += (value,)
        elif name == "beta":
            beta, beta_factor = read_scalar(name, value)
            named += (name, has_out)
        elif name == "alpha" or (name in _TENSORS and isinstance(value, Number)):
            value, factor = read_scalar(name, value)
            if alpha != 1:
                value, factor = read_scalar("alpha", _joined(alpha, value))
            alpha, alpha_factor = value, factor
        elif value is None:
            continue
        elif name == "stream":
            stream = read_stream(value)
        elif name == "progress":
            progress = (
                partial(value) if callable(value) and not isinstance(value, Hashable) else value
            )
            named += (name, callable(value))
        elif name in _TENSORS:
            names += (name,)
            tensors += (value,)
        else:
            named += (name, _like(value) if name == "like" else read_path(value))
    if alpha_factor > _ONE or beta_factor > _ONE:
        extreme = is_extreme(alpha) or is_extreme(beta)
    try:
        choices = _choices(alpha_factor, beta_factor, extreme, names, named)
    except TypeError as error:
        raise _unusable(options, error) from None
    if len(names) > 1 and names != choices.extras:
        tensors = tuple([options[name] for name in choices.extras])
    return _new_tuple(Request, (choices, (1, alpha, beta), tensors, stream, progress))


def _joined(first: complex, second: complex) -> complex:
    """The product of two of alpha and the scales, which go to the engines as one number."""
    joined = first * second
    lost = type(joined) is not int and not float_info.min <= abs(joined) < inf
    if lost and 0 < abs(first) < inf and 0 < abs(second) < inf and second != 1:
        raise DTypeError(
            f"The factors {first} and {second} have a product outside the range of float64. "
            "Pass the scales as tensors, or apply one of them to an operand."
        )
    return joined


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
    request, op = read_options(options, False), one_of("op", op, OPERATIONS)
    choices = _elementwise_choices(request.choices, factors, any(map(is_extreme, values)), op)
    return Request(choices, (1, *values), (), request.stream, request.progress)


@lru_cache(maxsize=256)
def _elementwise_choices(
    choices: Choices, factors: tuple[Factor, ...], extreme: bool, op: str
) -> Choices:
    settings = choices.settings._replace(factors=factors, extreme_factor=extreme, op=op)
    return choices._replace(settings=settings)


def _require_known(options: Mapping[str, Any], known: frozenset[str]) -> None:
    if not known.issuperset(options):
        unknown = ", ".join(sorted(options.keys() - known))
        raise OptionError(
            f"Unknown option {unknown}. The options are out, {', '.join(sorted(known))}."
        )


def _unusable(options: Mapping[str, Any], error: TypeError) -> Exception:
    if isinstance(error, DTypeError | OptionError):
        return error
    _require_known(options, _PRODUCT)
    return OptionError(f"An option has a value of the wrong type: {error}.")


@lru_cache(maxsize=256)
def _choices(
    alpha: Factor, beta: Factor, extreme: bool, tensors: tuple[str, ...], named: tuple[Any, ...]
) -> Choices:
    """``named`` holds names and values in turn. That of beta is whether ``out`` was given."""
    options = dict(zip(named[::2], named[1::2], strict=True))
    _require_known(options, _PRODUCT)
    get = options.get
    if "c" in tensors and "beta" not in options:
        raise OptionError("c is given, but beta is 0 by default and would ignore it. Pass beta=1.")
    if beta != _ZERO and "c" not in tensors and not get("beta"):
        raise OptionError("beta has nothing to scale. Pass c=, or out= to add to it.")
    if (copy := get("copy")) not in (None, False):
        raise OptionError(
            f"copy={copy!r} is not valid. Pass None to allow copies or False to forbid them."
        )

    if get("progress") is False:
        raise OptionError("progress must be a function, which is given the share that is done.")

    def chosen(name: str, valid: Sequence[str]) -> str | None:
        return None if get(name) is None else one_of(name, get(name), valid)

    settings = Settings(
        factors=(alpha, beta),
        extreme_factor=extreme,
        activation=chosen("activation", [*ACTIVATIONS]),
        dtype=None if get("dtype") is None else as_dtype(get("dtype")),
        casting=chosen("casting", CASTINGS),
        order=(chosen("order", ORDERS) or "C").upper(),
        path=get("optimize"),
        copy=copy is None,
        precision=read_precision(get("precision")),
        backend=chosen("backend", BACKEND_NAMES),
        allow_transposed_out=bool(get("allow_transposed_out")),
        memory_limit=_read_limit(get("memory_limit")),
        progress="progress" in options,
    )
    return Choices(settings, get("like"), tuple(name for name in _TENSORS if name in tensors))


def _read_limit(limit: Any) -> int | None:
    if limit is None:
        return None
    if not isinstance(limit, Real) or not float(limit) >= 0:
        raise OptionError(
            f"memory_limit={limit!r} is not valid. Pass a number of bytes, such as 2**30 or 4e9."
        )
    return int(min(limit, ADDRESS_LIMIT))  # type: ignore[call-overload]


def one_of(option: str, value: Any, valid: Sequence[str]) -> str:
    name = str(value).strip().lower()
    if name not in valid:
        raise OptionError(f"{option}={value!r} is not valid. Choose from {', '.join(valid)}.")
    return name


def _like(like: Any) -> Adapter:
    if isinstance(like, str):
        return adapter_named(like)
    if not is_framework_tensor(like):
        raise ExchangeError(
            f"like must be a framework's name or a tensor, not {type(like).__name__}."
        )
    return adapter_of(like)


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
            return value, _COMPLEX
        value = value.real
    if value == 0:
        return 0, _ZERO
    if value == 1:
        return 1, _ONE
    return value, _INTEGER if value % 1 == 0 else _REAL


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


# The choices of a call whose only option is a bias.
BIASED = read_options({"bias": ()}, False).choices
