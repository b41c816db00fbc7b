"""Cut float32 lines into float16 pieces: ``x * scale = leading + trailing / 2**11``."""

import triton
import triton.language as tl

from layoutbridge.engines.gpu.triton.elements import gather, offsets, program, vectors

# A line is scaled so that the biased exponent of its largest element becomes this, or 2**14.
TOP_EXPONENT = tl.constexpr(127 + 14)
LEAST_EXPONENT = tl.constexpr(15)
TRAILING_SCALE = tl.constexpr(2048.0)
# Below this, the pieces of a scaled element hold fewer than 22 bits.
_SMALLEST = tl.constexpr(2.0**-14)
# A line is marked once the errors of a tile's small elements add up to this many normal ones.
_TOLERATED = tl.constexpr(32.0)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def split(
    tensors: tl.tuple,
    SURVEYING: tl.constexpr,
    lines: tl.tuple,
    k: tl.tuple,
    KIND: tl.constexpr,
    WAY: tl.tuple,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    tile = program(WIDE)
    across = (k[0] + DEPTH - 1) // DEPTH
    rows = tile // across * LINES + tl.arange(0, LINES)
    terms = tile % across * DEPTH + tl.arange(0, DEPTH)
    wanted = rows < lines[0]
    starts, steps = offsets(rows, lines, 0), offsets(terms, k, 0)
    x, _ = gather(tensors[0], starts, wanted, steps, terms < k[0], KIND, tl.float32, WAY)
    peaks = tensors[1] + rows
    if SURVEYING:
        # As integers, magnitudes keep their order, and infinity and NaN come last.
        largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
        tl.atomic_max(peaks, largest, wanted, sem="relaxed")
    else:
        peak = tl.load(peaks, wanted, 0)
        exponent, nonzero = peak >> 23, x != 0
        x *= power_of_two(-tl.maximum(exponent, LEAST_EXPONENT) + TOP_EXPONENT)[:, None]
        leading = x.to(tl.float16)
        trailing = ((x - leading.to(tl.float32)) * TRAILING_SCALE).to(tl.float16)
        down = (rows * (2 * across * DEPTH))[:, None]
        for piece in tl.static_range(2):
            plane = tensors[2] + piece * across * DEPTH
            at, mask = vectors(
                plane, down, wanted[:, None], terms[None, :], terms[None, :] >= 0, (True, 8)
            )
            tl.store(at, trailing if piece else leading, mask)
        small = (tl.abs(x) < _SMALLEST) & nonzero
        loss = tl.sum(tl.where(small, 1 / tl.abs(x * (1 / _SMALLEST)), 0.0), 1)
        marked = (loss > _TOLERATED) | (exponent == 255)
        tl.store(peaks + lines[0], 1, wanted & marked)
