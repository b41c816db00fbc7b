"""Which calls each framework's integration takes. The rest of it loads with the first of those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from layoutbridge.calls.integration import Integration
from layoutbridge.core.imports import load
from layoutbridge.problem.problem import Form


class LazyIntegration(Integration):
    """Passes calls to the function ``call`` of a module."""

    def __init__(self, module: str) -> None:
        self._module = module

    def call(
        self, form: Form, operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]
    ) -> Any:
        # The attribute hides this method, so later calls go straight there.
        call = vars(self)["call"] = load(self._module).call
        return call(form, operands, out, options)
