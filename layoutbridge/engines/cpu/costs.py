"""The constants of the CPU's cost model. Rates are those of one core.

They are fitted on a 16-core Xeon and on two Zen 5 cores together. ``python -m benchmarks regret``
shows how well they choose, and refits those that are floats.
"""

from layoutbridge.planning.sizes import TINY_BYTES, TINY_FLOPS

CYCLE_SECONDS = 2.6e-10
BYTES_PER_SECOND = 4e10
# The same for work that fits the second-level caches.
CACHED_BYTES_PER_SECOND = 5.5e10
# More cores than this add no memory bandwidth.
STREAMING_CORES = 12

# NumPy's ufuncs
STEP_SECONDS = 2.8e-6
UFUNC_STRIDED_SLOWDOWN = 3.6
UFUNC_STRIDED_SECONDS = 3e-10
UFUNC_LOOP_SECONDS = 5e-9
FLOAT16_CAST_SECONDS = 1e-9
UFUNC_HALF_SECONDS = 2e-9
# A sum widens each element as it goes, and starts its inner loop more slowly.
SUM_WIDENING_SECONDS = 6e-10
SUM_LOOP_SECONDS = 6e-9
# For each element and each pass through a temporary block.
UFUNC_PASS_SLOWDOWN = 1.5
UFUNC_LOGISTIC_SECONDS = 2e-9

# torch's own operations
TORCH_CALL_SECONDS = 1.4e-5
TORCH_LOOP_SECONDS = 8e-6
# It gives a thread at least this many elements of a pass.
TORCH_GRAIN = 1 << 15
# NumPy converts half types one by one, so torch's call pays from this many elements.
TORCH_HALF_ELEMENTS = 1 << 13

# BLAS
BLAS_CALL_SECONDS = 3.5e-8
BLAS_THREADED_CALL_SECONDS = 1.6e-5
BLAS_VECTOR_CYCLES = 0.68
BLAS_COMPLEX_VECTOR_CYCLES = 3.0
BLAS_ROW_CYCLES = 4.0
# A short row that lies far from the last, where no prefetcher finds it.
BLAS_FAR_ROW_SECONDS = 3e-9
# A row that is shorter than a cache line, and has a gap after it, is read without vectors.
BLAS_STEPPED_SECONDS = 5e-10
BLAS_THIN_MOVING = 1.55
BLAS_MOVING = 1.35
BLAS_GEMV_MOVING = 1.2
# Rows or columns that each of its threads needs.
BLAS_THREAD_ROWS = 16
# What its spinning threads cost the same plan's kernels: a delay and a share of its own time,
# up to a limit.
CROWDING_MICROSECONDS = 100
CROWDING_PERCENT = 50
BLAS_SPIN_MILLISECONDS = 25
# How much faster than float32 each kind of unit multiplies bfloat16.
BFLOAT16_SPEEDUP = {"tiles": 6, "dots": 1.8}
BFLOAT16_CALL_SECONDS = 1.2e-4
# One term of a sum in NumPy's own loops, for the types that BLAS lacks.
LOOP_TERM_SECONDS = 5e-10
LOOP_FLOAT16_SLOWDOWN = 6.0
# torch's own loops for integers: a term, starting an inner loop, and starting a matrix.
TORCH_TERM_SECONDS = 6e-11
TORCH_LINE_SECONDS = 2.5e-9
TORCH_MATRIX_SECONDS = 6e-7
# Python's threads: starting them, the work that is worth one, and the shortest GEMM that does not
# queue for the lock round BLAS's buffers.
SPREAD_SECONDS = 1.1e-4
SPREAD_THREAD_SECONDS = 1.5e-4
UNCONTENDED_SECONDS = 8e-7
BLOCKED_CALL_SECONDS = 2.2e-5
BLOCK_SECONDS = 7e-6
BLOCK_STAGING_PASSES = 3.3
BLOCK_INTEGER_SECONDS = 5e-10

# Our kernels
KERNEL_SECONDS = 6.2e-6
KERNEL_MOVING = 0.75
# The share of the shorter of computing and moving that the longer does not hide.
UNHIDDEN_SHARE = 0.55
# Starting the helpers, and the work that is worth each few of them.
WAKE_SECONDS = 6.5e-6
THREAD_SECONDS = 1e-5
THREADS_AT_ONCE = 3
# Taking a cache line from another core that writes it too.
CONTENDED_LINE_SECONDS = 8e-9
# Starting on a piece of a row in another page than the last.
FAR_RUN_SECONDS = 5e-9
# What leaving some lanes out adds to a load or a store.
MASKED_CYCLES = {"avx512": 0.1, "avx2": 1, "neon": 4, "plain": 4}
MULTIPLY_CYCLES = 0.62
# Slowdowns of a multiplication, by the kind and size of the lanes.
MULTIPLY_SLOWDOWN = {"int32": 1.5, "int64": 4, "complex64": 2, "complex128": 2}
LOAD_CYCLES = 0.6
CACHE_BYTES_PER_CYCLE = 60.0
SHARED_BYTES_PER_CYCLE = 12.0
WIDEN_CYCLES = 1.2
STORE_CYCLES = 1.1
TOTAL_CYCLES = 2.0
SCATTER_NEAR_CYCLES = 1.5
SCATTER_FAR_CYCLES = 2.2
SCATTER_ALIASED_CYCLES = 16.0
TILE_CYCLES = 6.5
# One multiplication of two squares on the matrix units, and fetching a vector of their sums.
UNIT_CYCLES = 32.0
UNIT_ROW_CYCLES = 3.0
CARRY_CYCLES = 2.0
BFLOAT16_ROUNDING_CYCLES = 5.0
LOGISTIC_CYCLES = 16.0
# Operands that many tiles read in place, by how often and how.
REREAD_SLOWDOWN = 1.02
OFTEN_REREAD_SLOWDOWN = 1.18
OFTEN_BROADCAST_SLOWDOWN = 1.15
MOVE_CYCLES = 4.0
FAR_PACK_SLOWDOWN = 1.3
FAR_PACK_MOVING = 0.4
PARTED_TWINS_SLOWDOWN = 1.6
SHUFFLE_CYCLES = 1.0
GATHER_CYCLES = 1.15
# The intermediates of a fused chain take one of so many parts of the second-level cache.
CHAIN_CACHE_PARTS = 4

# A whole copy is one more step to prepare, and must save this much besides.
COPY_MICROSECONDS = 8
# Packed blocks take no memory that grows, but a route without them wins a tie.
PACKING_PERCENT = 2

# Work below both of these never weighs a kernel. Above them, a kernel must save this much time,
# because it may have to be compiled and takes longer to prepare.
KERNEL_LEAST_BYTES, KERNEL_LEAST_FLOPS = TINY_BYTES, TINY_FLOPS
KERNEL_LEAST_GAIN_MICROSECONDS = 25
KERNEL_LEAST_GAIN_PERCENT = 8
# Copying this much for BLAS always takes longer than that.
SLOW_COPY_BYTES = 512 << 10
