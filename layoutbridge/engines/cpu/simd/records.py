"""The records that Python and the native code share. Each name is the index of a 64-bit word."""

from enum import IntEnum

from layoutbridge.planning.product import EPILOGUE, A, B

# A block moves through a, b, out and up to three more tensors.
TENSORS = 6
# The positions among those of an elementwise kernel's sources.
SOURCES = (A, B, EPILOGUE)
SCALAR_WORDS = 2


class Job(IntEnum):
    """One call. ``SPACES`` is where the helpers' workspaces start, ``SPACE_BYTES`` apart."""

    GRID = 0
    SEATS = 1
    WORKSPACE = 2
    SPACES = 3
    SPACE_BYTES = 4
    # How far c lies from out.
    C_SHIFT = 5
    ADDRESSES = 6
    # Alpha and beta, or the scale of each source.
    SCALARS = ADDRESSES + TENSORS
    WORDS = SCALARS + len(SOURCES) * SCALAR_WORDS


class Tasks(IntEnum):
    """How a job's ``GRID`` starts, which is all that the threads know of it.

    They call ``RUN(job, workspace, first task, end task, fresh)``. A workspace is fresh unless the
    same job used it last.
    """

    RUN = 0
    COUNT = 1


class Grid(IntEnum):
    """The blocks of a step. A task is one block of out and one share of the ``DEPTH`` blocks of k.

    The rooms are offsets into a workspace. ``AXES`` to ``AXES_END`` and ``PROGRAMS`` are tables.
    """

    RUN = Tasks.RUN
    TASKS = Tasks.COUNT
    DEPTH = 2
    SHARES = 3
    SHARE_BYTES = 4
    PACKED_ROOMS = 5
    PARTIAL_ROOM = 7
    AXES = 8
    AXES_END = 9
    PROGRAMS = 10


class GridAxis(IntEnum):
    """An axis with several blocks. Its last block sets bit ``EDGE`` in its program's number."""

    COUNT = 0
    EDGE = 1
    STEPS = 2
    WORDS = STEPS + TENSORS


class Chain(IntEnum):
    """A fused step. A task is one block, which goes through each ``Stage`` of a table in turn.

    One more job follows the call's own for each stage. Its ``GRID`` is the stage.
    """

    RUN = Tasks.RUN
    TASKS = Tasks.COUNT
    STAGES = 2
    # The axis whose last block is shorter has so many blocks, and they count fastest.
    PERIOD = 3


class Stage(IntEnum):
    """One step of a chain. ``AXES`` to ``AXES_END`` is a table of the chain's axes.

    ``WHEN`` has bit 0 set if it runs in a whole block, and bit 1 if in the last of a period.
    ``SPACE`` is the offset in the workspace of the job for its own ``GRID``, which its frame
    follows. From ``OWN`` on, each tensor has -1 if its address counts from the workspace, or 0.
    """

    GRID = 0
    WHEN = 1
    SPACE = 2
    AXES = 3
    AXES_END = 4
    OWN = 5


# From a stage's job to its frame, which starts a cache line.
STAGE_JOB_WORDS = 24


class Program(IntEnum):
    """A kernel and its header for packing a, for packing b, and for the block itself."""

    PACKS = 0
    KERNEL = 4
    HEADER = 5
    WORDS = 6


class Frame(IntEnum):
    """The start of a workspace, which tells a kernel about its block."""

    JOB = 0
    # Whether this is the first and the last block of k, and where their partial sums are.
    FIRST = 1
    LAST = 2
    PARTIAL = 3
    # The address and the header of what each room for a packed block holds.
    HELD = 4
    ADDRESSES = 8
    # Where the next block starts in a, b and out, or 0 if it is this one.
    NEXT = 16
    # Whether the packed twins of a, and of b, hold a tiny number. Their packer says so in the next.
    TINY = 19
    FOUND_TINY = 21
    WORDS = 24


class Table(IntEnum):
    """How to fill a table. Its first row follows, then each loop's count and steps."""

    WIDTH = 0
    LOOPS = 1
    # Rows beyond those of the loops repeat the last.
    ROWS = 2
    # The most that the first word of a row may be.
    CEILING = 3
    START = 4


class Pool(IntEnum):
    """The helpers' shared state. Words that change often have cache lines of their own."""

    # The system's functions: give way to another thread, sleep on a lock, and release one.
    YIELD = 0
    ACQUIRE = 1
    RELEASE = 2
    # OpenMP's, for a team in place of helpers: run a function on it, and tell a member its number.
    PARALLEL = 3
    NUMBER = 4
    # OpenBLAS's, to run a function on its threads.
    SPREAD = 5
    # The system's function for a thread's number, and that of a team's second thread once known.
    NAMER = 6
    MEMBER = 7
    TAKEN = 16
    JOB = 32
    SERIAL = 33
    UNITS = 34
    # The caller's floating-point mode, such as whether it flushes subnormal numbers.
    MODE = 35
    DONE = 48
    # One word for each seat.
    ASLEEP = 64
    LOCKS = ASLEEP + 256
    # One of these, ``RANGE_WORDS`` apart, for each seat.
    RANGES = LOCKS + 256


MOST_SEATS = Pool.LOCKS - Pool.ASLEEP
RANGE_WORDS = 16
POOL_ALIGNMENT = 128
POOL_WORDS = Pool.RANGES + MOST_SEATS * RANGE_WORDS
