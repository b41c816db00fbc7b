"""The words that Python writes and the native gate reads."""

from __future__ import annotations

from enum import IntEnum


class Record(IntEnum):
    """One hooked function. The framework's own work is ``ORIGINAL(SELF, ...)``."""

    CALLABLE = 0
    HOOK = 1
    ORIGINAL = 2
    SELF = 3
    # The address of its framework's reader, or 0 for NumPy, whose arrays are read directly.
    READER = 4
    # A call on fewer elements than this never reaches the hook. With 0, every call does.
    LEAST = 5
    # Below this many, nor does a call on new layouts. With 0, the gate remembers nothing.
    LARGE = 6


class Reader(IntEnum):
    """Python objects: two classes of tensor, then functions in C of a tensor or of nothing."""

    CLASS = 0
    OTHER_CLASS = 1
    # Whether somebody would see our questions: about this tensor, or about any.
    IS_WATCHED = 2
    IS_TRACING = 3
    # Whether choices must not depend on earlier calls just now.
    MUST_REPEAT = 4
    SHAPE = 5
    DTYPE = 6
    # Only a tensor whose layout is ``DENSE`` is asked for its strides.
    LAYOUT = 7
    DENSE = 8
    STRIDES = 9
    NEEDS_GRADIENT = 10


# The gate remembers 2**MEMO_BITS calls, each as a mark and a number of calls to let pass.
MEMO_BITS = 13
MEMO_WORDS = (2 << MEMO_BITS) + 1
# The hook is asked again after so many calls, since the mark leaves out the framework's settings.
# Brief calls that are declined for good have less to lose by a longer wait.
PASSED_CALLS, PASSED_BRIEF_CALLS = 32, 512
# A hook's answers for such a call, and for one so short that its shapes alone may stand for it.
BRIEF, SHORT = object(), object()
