"""The constants of the GPU's cost model, fitted on Hopper cards.

``python -m benchmarks regret --device cuda`` shows how well they choose, and refits those that are
floats. A slowdown multiplies the time that the card's peak rate or bandwidth would give.
"""

# Per multiprocessor: flops a second in float16, float32 and float64, and bytes a second.
# Only their ratios steer the planner, so one row serves a family of cards.
RATES = {
    (8, 0): (2.4e12, 1.7e11, 1.6e11, 1.5e10),
    (9, 0): (5.7e12, 3.9e11, 4.4e11, 2.8e10),
    (10, 0): (1.1e13, 4.4e11, 2.5e11, 4.4e10),
}
CONSUMER_RATES = (1.2e12, 4.0e11, 8.0e9, 7.5e9)
TF32_SLOWDOWN_FROM_HALF = 2.5
# Load and store instructions a second in a multiprocessor, each for a whole warp.
ACCESS_RATE = 4.3e8
LAUNCH_SECONDS = 4e-6
# What the host needs for a call with two steps and scratch memory.
TWO_STEPS_SECONDS = 2.5e-5
# One trip of a loop that waits for memory.
ROUND_SECONDS = 3e-7
# The same with too few programs to hide the wait.
LONE_ROUND_SECONDS = 8e-7
# The share of the shorter of computing and moving that the longer does not hide.
UNHIDDEN_SHARE = 0.3

# cuBLAS
CUBLAS_CALL_SECONDS = 6.8e-6
# Filling and uploading a table of addresses.
CUBLAS_TABLE_SECONDS = 8e-6
CUBLAS_ADDRESS_SECONDS = 5e-9
CUBLAS_MATRIX_SECONDS = 3e-9
CUBLAS_CACHE_SPEEDUP = 1.5
# For each term of a sum in a batch.
CUBLAS_TERM_SECONDS = {"float32": 3e-8, "float64": 8e-9, "complex64": 6e-8}
# A multiprocessor takes so many single-precision matrices of a batch at once.
CUBLAS_RESIDENT_MATRICES = 3
# For each term of a half sum that is not split, and of a misaligned half vector's sum into float32.
CUBLAS_UNSPLIT_TERM_SECONDS = 4e-9
CUBLAS_WIDENING_TERM_SECONDS = 1.8e-7
# And where a vector is conjugated, which only the kernels for matrices do.
CUBLAS_CONJUGATED_TERM_SECONDS = 8e-8
# A tile takes as long as if its sums had this many terms, at the least and on top.
CUBLAS_FEWEST_TERMS = {2: 64, 4: 52, 8: 104}
CUBLAS_EXTRA_TERMS = 16
# Slowdowns of computing and of moving, by the alignment of half matrices.
CUBLAS_MISALIGNED_HALF = {2: (6, 2.5), 4: (4.2, 1.4), 8: (2.2, 1.4)}
CUBLAS_SKINNY_MOVING = 1.4
# In single precision: a batch of vectors, and a long sum into a small or a skinny matrix.
CUBLAS_BATCHED_VECTOR_MOVING = 2.5
CUBLAS_LONG_SUM_MOVING = 2.8
CUBLAS_MISALIGNED_DOUBLE = 1.35
CUBLAS_SPLIT_SECTOR_DOUBLE = 1.15
CUBLAS_NARROW_SINGLE = 1.6
CUBLAS_BATCHED_SINGLE = 1.15
CUBLAS_SINGLE = 1.05
CUBLAS_MISALIGNED_SINGLE = 1.08
TRANSFORM_EFFICIENCY = 0.6

# cuTENSOR. A call takes three times the host time of one to cuBLAS, and its plan a hundred times.
CUTENSOR_CALL_SECONDS = 3.2e-5
CUTENSOR_MATRIX_SECONDS = 2e-9
CUTENSOR_COMPUTING = {2: 2.2, 4: 1.7, 8: 1.35}
CUTENSOR_CROSSED_SUMS = 2.3
CUTENSOR_COMPLEX = 1.5
# With more axes than this, it may fall back on a kernel that takes a hundred times as long.
CUTENSOR_MOST_AXES = 12
CUTENSOR_MANY_AXES = 100.0
CUTENSOR_MOVING = 4.0
# The same where the results of a batch alternate in memory.
CUTENSOR_ALTERNATING_MOVING = 12.0
CUTENSOR_SUM_MOVING = 2.0
CUTENSOR_ELEMENTWISE_MOVING = 1.4
# How much slower than that both libraries copy elements of one or two bytes.
LIBRARY_NARROW_MOVING = 1.3

# The elementwise kernel, where it writes short rows that straddle sectors.
RAGGED_NARROW_EFFICIENCY = 0.7
RAGGED_EFFICIENCY = 0.85

# What memory delivers for one load, however little of it is used.
FETCHED_BYTES = 64

DIRECT_MOVING = 1.05
DIRECT_ONE_THREAD_ISSUING = 0.6
DIRECT_TRANSPOSING = 2.5
DIRECT_CROSSED_SHARE = 0.25
TINY_BATCH_ISSUING = 0.8
SPLIT_EFFICIENCY = 0.8

# The tiled kernel: shares of the peak rate, and what each result and each program adds.
TILED_OUTER_EFFICIENCY = 0.25
TILED_SINGLE_EFFICIENCY = 0.7
TILED_TENSOR_EFFICIENCY = 0.87
TILED_PIECES_EFFICIENCY = 0.6
TILED_COMPLEX_EFFICIENCY = 0.8
TILED_COMPLEX_OUTER_GAIN = 2.0
TILED_DOUBLE_EFFICIENCY = 0.85
TILED_STREAMING_EFFICIENCY = 0.88
TILED_UNVECTORISED_NARROW = 2.2
TILED_UNVECTORISED_PIECES = 1.6
TILED_UNVECTORISED_WIDE = 1 / 3
# What half rows add if each piece that is fetched lies in two lines of the cache.
TILED_STRADDLED_LINES = 0.6
TILED_SPREAD = 0.2
TILED_RESULT_SECONDS = 6.5e-11
TILED_WIDE_RESULT_SECONDS = 1.5e-10
TILED_NARROW_TILE_SHARE = 0.6
TILED_SPILLING_SECONDS = 2.5e-10
TILED_GATHERING_SECONDS = 6e-11
TILED_PROGRAM_SECONDS = 6e-8
# A narrow tile takes at least so long for each element of its operands' first round and its result.
TILED_CELL_SECONDS = 1.6e-10
SCATTERED_LOADS = 3.2
TILED_MOVING = 0.9
TILED_VECTOR_MOVING = 1.1
TILED_UNFETCHED_MOVING = 2.4
TILED_SCATTERED_RESULT_SECONDS = 2.2e-9
TILED_TURNED_MOVING = 1.1

SHORT_K_DOUBLE_COMPUTING = 1.45
SHORT_K_SINGLE_COMPUTING = 1.1
SHORT_K_COMPLEX64 = 1.9
SHORT_K_UNVECTORISED_RESULT_SECONDS = 4e-11
SHORT_K_SPREAD_A = 1.6
SHORT_K_SPREAD_B = 2.5
SHORT_K_LOADING_B = 0.4
