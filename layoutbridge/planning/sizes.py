"""Where small work ends."""

# Below both of these, a GPU never waits for a compiler, and families of sizes are coarse.
SMALL_BYTES = 4 << 20
SMALL_FLOPS = 1 << 28
# cuBLAS shares out a longer half sum among its processors, but is right only if the parts are even.
LONG_EXTENT, EVEN_EXTENT = 1 << 14, 1 << 10
# From so many multiplications on, CPU kernels compute only one triangle of a symmetric result.
TRIANGLE_PRODUCTS = 1 << 23
# Below both of these, a CPU never weighs a kernel.
TINY_BYTES = 128 << 10
TINY_FLOPS = 1 << 22


def is_uneven(extent: int) -> bool:
    """Whether a sum this long would be shared out in parts that are not even."""
    return extent > LONG_EXTENT and extent % EVEN_EXTENT > 0
