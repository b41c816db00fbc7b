"""An expression as a torch operator, which graphs hold and saved programs name."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from layoutbridge.calls import scopes
from layoutbridge.calls.options import read_options
from layoutbridge.core import dtypes
from layoutbridge.errors import OptionError
from layoutbridge.exchange.torch.adapter import dtype_of
from layoutbridge.integrations.execution import run
from layoutbridge.integrations.expression import Expression
from layoutbridge.integrations.torch.flops import flops_of, tell_counters

# The text is a list of these fields. Saved programs hold such lists, so new ones go at the end.
_STORED = (
    "inputs", "output", "dtype", "alpha", "beta", "extras", "options", "zero_operand", "derived",
    "copied", "inherits_dtype", "may_delegate",
)  # fmt: skip


def contract(expression: Expression, tensors: Sequence[Any], out: Any = None) -> Any:
    """Call the operator, for whatever records or redefines torch's operations to see."""
    tell_counters(_flops)
    if expression.progress is not None:
        if scopes.current_defaults().get("progress") is None:
            raise OptionError(
                "A compiled, traced or distributed call cannot hold progress=. Run it inside "
                "lb.options(progress=...)."
            )
        expression = expression._replace(progress=None)
    if out is None:
        return CONTRACT(list(tensors), len(expression.inputs), _encode(expression))
    _CONTRACT_INTO(list(tensors), out, len(expression.inputs), _encode(expression))
    return out


def _flops(tensors: list[Any], *rest: Any, out_val: Any = None) -> int:
    return flops_of(decode(rest[-1]), tensors)


@lru_cache(maxsize=1024)
def _encode(expression: Expression) -> str:
    """An operator's arguments must be of torch's types, so an expression travels as text."""
    # The layout of a result in a graph is the compiler's to choose.
    fields = [getattr(expression.without("order"), name) for name in _STORED]
    return json.dumps(fields, default=lambda z: [z.real, z.imag], separators=(",", ":"))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@lru_cache(maxsize=1024)
def decode(text: str) -> Expression:
    fields = dict(zip(_STORED, _frozen(json.loads(text)), strict=False))
    for name in ("alpha", "beta"):
        if isinstance(fields[name], tuple):
            fields[name] = complex(*fields[name])
    fields["dtype"] = dtypes.named(fields["dtype"])
    return Expression(**fields)


def decode_for(text: str, tensors: Sequence[Any]) -> Expression:
    """A graph may be run on other types than it was recorded with, as after ``module.double()``."""
    expression = decode(text)
    if expression.inherits_dtype:
        dtype = dtypes.promote(*[dtype_of(x.dtype) for x in tensors[: len(expression.inputs)]])
        if dtype != expression.dtype and not dtype.is_float8:
            return expression._replace(dtype=dtype)
    return expression


def _with_defaults(expression: Expression) -> Expression:
    """A graph outlives a block of ``lb.options``, so it looks for defaults each time it runs."""
    if expression.derived or not (defaults := scopes.current_defaults()):
        return expression
    own = dict(expression.options)
    defaults = {name: value for name, value in defaults.items() if name not in own}
    request = read_options(defaults, has_out=False)
    like, dtype = request.choices.like, request.choices.settings.dtype
    conflicts = {
        "dtype": dtype not in (None, expression.dtype),
        "like": like is not None and like.name != "torch",
        "stream": request.stream is not None,
    }
    for name, conflict in conflicts.items():
        if conflict:
            raise OptionError(
                f"lb.options({name}={defaults[name]!r}) cannot change a compiled, traced or "
                "distributed call. Pass the option to the call itself."
            )
    applied = {name: value for name, value in defaults.items() if name not in conflicts}
    applied.pop("progress", None)
    return expression._replace(options=tuple((applied | own).items()), progress=request.progress)


def _contract(tensors: list[Any], operands: int, text: str) -> Any:
    expression = _with_defaults(decode_for(text, tensors))
    return run(expression, tensors, detached=expression.derived)


def _contract_into(tensors: list[Any], out: Any, operands: int, text: str) -> None:
    run(_with_defaults(decode(text)), tensors, out)


def _fake(tensors: list[Any], operands: int, text: str) -> Any:
    expression = decode_for(text, tensors)
    return tensors[0].new_empty(expression.shape(tensors), dtype=getattr(torch, expression.dtype))


LIBRARY = torch.library.Library("layoutbridge", "DEF")
# DTensor tells calls apart only by the arguments from the first integer on, hence `operands`.
LIBRARY.define(
    "contract(Tensor[] tensors, int operands, str product) -> Tensor",
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)
LIBRARY.define(
    "contract_into(Tensor[] tensors, Tensor(a!) out, int operands, str product) -> ()",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
CONTRACT = torch.ops.layoutbridge.contract.default
_CONTRACT_INTO = torch.ops.layoutbridge.contract_into.default

LIBRARY.impl(CONTRACT, _contract, "CompositeExplicitAutograd")
LIBRARY.impl(_CONTRACT_INTO, _contract_into, "CompositeExplicitAutograd")
# Plans read conjugated and negated views in place, where torch would first copy them.
LIBRARY.impl(CONTRACT, torch.library.fallthrough_kernel, "Conjugate")
LIBRARY.impl(CONTRACT, torch.library.fallthrough_kernel, "Negative")
torch.library.register_fake(CONTRACT, _fake, lib=LIBRARY)
torch.library.register_fake(_CONTRACT_INTO, lambda *_: None, lib=LIBRARY)
