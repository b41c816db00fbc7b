"""Where every hook brings its call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from layoutbridge.integrations.accelerate.calls import Function, Mode, Tensors
from layoutbridge.integrations.accelerate.choice import BRIEF_SECONDS, TOO_SHORT, Choice
from layoutbridge.integrations.accelerate.gate_records import BRIEF, PASSED_CALLS, SHORT
from layoutbridge.integrations.accelerate.gpu_choice import GpuChoice

# A key holds the function, its detail, and whatever of its tensors and settings a choice rests on.
Key = tuple[Any, ...]

_MOST_CHOICES = 1 << 13
# Their products are steps of a call that has been declined, or that we compute.
_INNER = (
    "numpy._core.einsumfunc",
    "numpy._core.numeric",
    "cupy.linalg._einsum",
    "pyscf.lib.numpy_helper",
    "pytblis.einsum_impl",
    "pytblis.wrappers",
)
# Choices outlive a session, so that a block which is entered often pays for them once.
_choices: dict[Mode, dict[Key, Choice]] = {mode: {} for mode in Mode}

STATE = SimpleNamespace(mode=Mode.MEASURING, choices={}, reports=())


def configure(mode: Mode, reports: Sequence[Any]) -> None:
    vars(STATE).update(mode=mode, choices=_choices[mode], reports=reports)


def offer(key: Key, tensors: Tensors, out: Any = None) -> Any:
    """A hook's answer to a call."""
    function = key[0]
    key += (function.framework.same_memory(tensors),)
    if reports := STATE.reports:
        return _reported(reports, key, tensors, out)
    if _is_inner(sys._getframe(function.depth).f_back):
        return False
    choice = STATE.choices.get(key) or _new_choice(key, tensors[0])
    if reason := choice.reason:
        return SHORT if reason is TOO_SHORT else 0 < choice.theirs < BRIEF_SECONDS and BRIEF
    if function.framework.obstacle(tensors, out):
        return False
    answer = choice.serve(tensors, out)
    choice.unseen = PASSED_CALLS * (answer is False)
    return answer


def refuse(function: Function, reason: str) -> Any:
    """A hook's answer to a call that could never be ours."""
    if not (reports := STATE.reports) or _is_inner(frame := sys._getframe(function.depth).f_back):
        return False
    return reports[0].follow(reports, frame, (function,), (), None, None, reason)


def _new_choice(key: Key, first: Any) -> Choice:
    function, mode, choices = key[0], STATE.mode, STATE.choices
    if function.framework.must_repeat():
        mode = max(mode, Mode.WAITING)
    if len(choices) >= _MOST_CHOICES:
        # Those that are in use come back. Plans that have proved themselves stay, within bounds.
        kept = [pair for pair in list(choices.items()) if pair[1].run][-_MOST_CHOICES // 2 :]
        choices.clear()
        choices.update(kept)
    if function.choice or (index := function.framework.gpu_of(first)) is None:
        new = (function.choice or Choice)(function, key[1], mode)
    else:
        new = GpuChoice(function, key[1], mode, index)
    choice: Choice = choices.setdefault(key, new)
    return choice


def _is_inner(frame: Any) -> bool:
    return frame is not None and _is_inner_module(frame.f_globals.get("__name__"))


@lru_cache(maxsize=1024)
def _is_inner_module(name: Any) -> bool:
    return name in _INNER or str(name).startswith("layoutbridge.")


def _reported(reports: Sequence[Any], key: Key, tensors: Tensors, out: Any) -> Any:
    function, frame = key[0], sys._getframe(key[0].depth + 1).f_back
    if _is_inner(frame):
        return None
    choice, reason = None, function.framework.obstacle(tensors, out)
    size = sum(map(function.framework.size, tensors))
    if size < function.least and STATE.mode is not Mode.EVERYTHING:
        reason = reason or TOO_SHORT
    if reason is None:
        choice = STATE.choices.get(key) or _new_choice(key, tensors[0])
    return reports[0].follow(reports, frame, key, tensors, out, choice, reason)
