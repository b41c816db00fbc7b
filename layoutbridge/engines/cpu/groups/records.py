"""The records that Python shares with the driver. Each name is the index of a 64-bit word."""

from enum import IntEnum

from layoutbridge.engines.cpu.simd.records import Tasks

# The most rows in a table of m, n or k, before its padding.
TABLE_ROWS = 512
# The bytes of a workspace before its rooms: a frame, a header, and five tables with their padding.
TABLE_BYTES = 32 * (TABLE_ROWS + 64)
TABLES_START = 1024
ROOMS_START = TABLES_START + 5 * TABLE_BYTES


class Listing(IntEnum):
    """A job: a table of ``Pair`` with ``PAIRS`` columns, cut into tasks of equal cost.

    ``WAYS`` holds the address of a ``Way`` for each number of traits, or 0 until it is needed.
    """

    RUN = Tasks.RUN
    TASKS = Tasks.COUNT
    TABLE = 2
    PAIRS = 3
    WAYS = 4
    COST = 5
    # The bytes in one element of a, b and out.
    ITEMSIZES = 6
    # The bytes of a room for a packed block of a, and of one for b. Partial sums follow.
    ROOM_BYTES = 9
    # Enough zeros for any vector, which stand for the operands of an empty sum.
    ZEROS = 10
    WORDS = ZEROS + 16


class Lying(IntEnum):
    """Which neighbours of an element lie next to it in memory."""

    ALONG_ROWS = 0
    ALONG_COLUMNS = 1
    APART = 2


class Trait(IntEnum):
    """The lowest bit of each trait in the number by which a pair finds its way."""

    A_LYING = 0
    B_LYING = 2
    OUT_IS_STRIDED = 4
    # 0 for a small b, and otherwise one more than the number of ``HEIGHTS`` below m.
    HEIGHT = 5
    A_IS_FAR = 8
    ONE_TERM = 9
    BITS = 10


HEIGHTS = (2, 4, 16)
# So small a matrix stays in the first cache, however it lies.
SMALL_BYTES = 32 << 10
# Terms this far apart compete for the same cache sets.
FAR_BYTES = 1024


class Way(IntEnum):
    """The kernels for some pairs, and their blocks. A kernel of 0 is left out."""

    KERNEL = 0
    # Those that pack a and b and that write the mirror image. Each is followed by its lanes, and
    # by whether it transposes squares.
    COPIERS = 1
    # A tile's rows and its columns of vectors, the lanes along n and along k, and their bytes.
    ROWS = 10
    COLUMNS = 11
    N_LANES = 12
    K_LANES = 13
    LANE_BYTES = 14
    # The most rows and terms in a block, and the most elements and columns in one of b.
    HEIGHT = 15
    DEPTH = 16
    AREA = 17
    WIDTH = 18
    # The terms in one lane of a packed block: 1, or 2 for the dot products of bfloat16.
    TWINS = 19


COPIER_WORDS = 3
