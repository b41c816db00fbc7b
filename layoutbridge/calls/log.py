"""The log of new plans."""

from __future__ import annotations

import sys
from typing import Any

_DEBUG = 10
_loggers: list[Any] = []


def debugging() -> Any:
    """The logger, if it takes debug messages. It cannot unless logging has been imported."""
    if not _loggers:
        if (get_logger := getattr(sys.modules.get("logging"), "getLogger", None)) is None:
            return None
        _loggers.append(get_logger("layoutbridge"))
    return _loggers[0] if _loggers[0].isEnabledFor(_DEBUG) else None
