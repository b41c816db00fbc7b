"""Each framework's own way to spell a call, reduced to subscripts and plain options."""

from __future__ import annotations

import re
from collections.abc import Sequence
from operator import index
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from layoutbridge.errors import OptionError, ShapeError
from layoutbridge.exchange.registry import adapter_of, look_at
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.settings import Path
from layoutbridge.problem.subscripts import (
    Subscripts,
    from_interleaved,
    permuted_matmul_subscripts,
    tensordot_subscripts,
)

# The options that ``respelled`` rewrites.
RESPELLED = frozenset({"precision", "preferred_element_type", "subok", "out_sharding"})

# From the most accurate to the least.
PRECISIONS = ("full", "split", "tf32")
# Below its highest precision, JAX uses TF32 on a GPU.
_JAX_PRECISIONS = dict.fromkeys(("highest", "float32"), "full") | dict.fromkeys(
    ("high", "tensorfloat32", "bfloat16_3x", "default", "bfloat16", "fastest", "tf32_tf32_f32"),
    "tf32",
)
# JAX's other algorithms, such as BF16_BF16_F32, are no more accurate than the operands' own type.
_JAX_ALGORITHM = r"(any_f8|[bt]?f\d\d)_\w+|dotalgorithm\(.*"
# The names of NumPy's, opt_einsum's and cotengra's searches for an order.
_STRATEGY = (
    r"(auto|branch|greedy|hyper|optimal|random|flowcutter|quickbb)(-[\w-]+)?"
    r"|dp|dynamic-programming|eager|edgesort|opportunistic"
)


def respelled(options: Any) -> Any:
    """The options with NumPy's and JAX's spellings replaced by ours."""
    options = dict(options)
    # A result is never of a subclass, and JAX chooses its sharding.
    options.pop("subok", None)
    if options.pop("out_sharding", None) is not None:
        raise OptionError("out_sharding= is not supported. Apply jax.reshard to the result.")
    if (dtype := options.pop("preferred_element_type", None)) is not None:
        if options.get("dtype") is not None:
            raise OptionError("preferred_element_type= is another name for dtype=. Omit one.")
        options["dtype"] = dtype
    if options.get("precision") is not None:
        options["precision"] = read_precision(options["precision"])
    return options


def read_precision(value: Any) -> str:
    """One of ``PRECISIONS``. Of a pair, one for each operand, the more accurate holds."""
    if type(value) in (tuple, list) and len(value) == 2:
        return min(map(read_precision, value), key=PRECISIONS.index)
    name = "full" if value is None else str(getattr(value, "name", value)).strip().lower()
    name = _JAX_PRECISIONS.get(name, name)
    if name in PRECISIONS:
        return name
    if re.fullmatch(_JAX_ALGORITHM, name):
        return "full"
    raise OptionError(
        f"precision={value!r} is not valid. Choose from {', '.join(PRECISIONS)}, or use JAX's."
    )


def read_path(optimize: Any) -> Path | None:
    """The order of contraction that ``optimize=`` fixes, or ``None`` if it leaves that to us."""
    if optimize is None or isinstance(optimize, bool | np.bool_) or _is_strategy(optimize):
        return None
    steps = optimize.get_path() if hasattr(optimize, "get_path") else optimize
    if isinstance(steps, list | tuple):
        # NumPy pairs a strategy with a limit on the size of intermediates.
        if len(steps) == 2 and _is_strategy(steps[0]) and isinstance(steps[1], int | float):
            return None
        marked = bool(steps) and isinstance(steps[0], str) and steps[0] == "einsum_path"
        try:
            return tuple([tuple(map(index, step)) for step in steps[marked:]])
        except TypeError:
            pass
    raise OptionError(
        f"optimize={optimize!r} is not valid. Pass True, False, the name of a strategy such as "
        "'greedy', a path such as [(1, 2), (0, 1)], or a cotengra tree."
    )


def _is_strategy(name: Any) -> bool:
    return isinstance(name, str) and re.fullmatch(_STRATEGY, name) is not None


def with_path(options: Any, optimize: Any) -> Any:
    """The options of ``einsum``, among which ``optimize`` stands only if it is a path."""
    path = read_path(optimize)
    return options if path is None else {**options, "optimize": path}


def einsum_form(arguments: tuple[Any, ...]) -> tuple[str | Subscripts, tuple[Any, ...]]:
    """The subscripts and the operands among the arguments of ``einsum``."""
    if not arguments or not isinstance(arguments[0], str | bytes):
        return from_interleaved(arguments)
    text, operands = arguments[0], arguments[1:]
    # To torch one list holds the operands. To NumPy it is an operand.
    if len(operands) == 1 and type(operands[0]) in (list, tuple) and _is_torch(operands[0][:2]):
        operands = tuple(operands[0])
    return text if isinstance(text, str) else text.decode("latin-1"), operands


def _is_torch(tensors: Sequence[Any]) -> bool:
    """Whether torch's rules hold: those of the first tensor that belongs to a framework."""
    for tensor in tensors:
        if (adapter := adapter_of(tensor)).is_framework:
            return adapter.rules == "torch"
    return False


def is_matmul(arguments: tuple[Any, ...]) -> bool:
    """Whether these are two operands, and not subscripts or labels with one operand."""
    if len(arguments) != 2 or isinstance(arguments[0], str | bytes):
        return False
    second = arguments[1]
    return not isinstance(second, list | tuple | range) or not all(
        x is ... or isinstance(x, int | np.integer) for x in second
    )


def tensordot_form(a: Any, b: Any, axes: Any, dims: Any) -> Subscripts:
    """torch calls ``axes`` ``dims``, and lets a summed axis of extent 1 broadcast."""
    if dims is not None and not (type(axes) is int and axes == 2):
        raise OptionError("dims= is another name for axes=. Omit one.")
    exact = dims is None and not _is_torch((a, b))
    ranks = len(_shape_of("a", a)), len(_shape_of("b", b))
    return tensordot_subscripts(*ranks, axes if dims is None else dims, exact)


def matmul_form(a: Any, b: Any, axes: Any) -> Subscripts | None:
    """NumPy's ``axes=`` lists where the matrices' axes lie in ``a``, ``b`` and the result."""
    if axes is None:
        return None
    shapes = _shape_of("a", a), _shape_of("b", b)
    cores = [min(len(shape), 2) for shape in shapes]
    cores.append(max(sum(cores) - 2, 0))
    ranks = [*map(len, shapes), max(*map(len, shapes), 2) - 2 + cores[2]]
    try:
        listed = [*axes, ()] if len(axes) == 2 else axes
        orders = [_core_last(*each) for each in zip(listed, cores, ranks, strict=True)]
    except (TypeError, ValueError) as error:
        raise ShapeError(
            f"axes={axes!r} does not fit operands of shapes {shapes[0]} and {shapes[1]}. List "
            f"{cores[0]} distinct axes of a, {cores[1]} of b and {cores[2]} of the result."
        ) from error
    return permuted_matmul_subscripts(*shapes, *orders)


def _core_last(axes: Any, count: int, rank: int) -> Shape:
    core = normalize_axis_tuple(axes, rank)
    if len(core) != count:
        raise ValueError
    return (*(axis for axis in range(rank) if axis not in core), *core)


def _shape_of(name: str, tensor: Any) -> Shape:
    try:
        return tuple(tensor.shape)
    except Exception:
        return look_at(name, tensor, "use")[0].shape
