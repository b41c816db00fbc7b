"""Which library's BLAS runs a batch of GEMMs, on which threads, and how long it takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from layoutbridge.core.dtypes import BFLOAT16, FLOAT16, DType
from layoutbridge.core.gemm_args import GemmArgs
from layoutbridge.engines.cpu import costs
from layoutbridge.engines.cpu.blas import NUMPY, TORCH
from layoutbridge.engines.cpu.blas.steps import HostGemm, has_blas
from layoutbridge.engines.cpu.machine import LINE_BYTES, Machine
from layoutbridge.engines.cpu.tensors import is_ones
from layoutbridge.engines.multipliers import FEW_DOTS, SERIAL_DOT, SERIAL_GEMM, wakes_threads
from layoutbridge.planning.builder import PlanBuilder
from layoutbridge.planning.loops import ONE
from layoutbridge.planning.modes import Contraction
from layoutbridge.planning.product import Product
from layoutbridge.planning.routes import NotApplicable
from layoutbridge.planning.step import Gemm

# The most terms that BLAS may add one after another: in a product, and in a plain sum.
_RUN = 4096
_SUM_RUN = 128
# A dot product has at least this many accumulators, and a GEMM with this many results adds k in
# blocks of at least this many terms.
_DOT_LANES = 8
_BLOCKED_RESULTS = 256
_GEMM_TERMS = 64
# torch keeps smaller products off the matrix units.
_UNIT_PRODUCTS = 1 << 14
_SHORT_BYTES, _FAR_BYTES = 512, 2048


class Library(NamedTuple):
    """With ``on_torch``, torch runs whatever is large enough for threads.

    After a product, the threads of each BLAS spin for milliseconds and hold up any other's. So the
    products of torch's tensors, which come between torch's own, use its pool and not NumPy's.
    ``sums`` says that one operand is all ones. ``crowded`` says that our kernels may run the
    plan's other steps, on threads other than this library's.
    """

    machine: Machine
    on_torch: bool = False
    sums: bool = False
    crowded: bool = False

    @property
    def name(self) -> str:
        return "BLAS"

    @property
    def is_narrow(self) -> bool:
        return self.on_torch and self.machine.narrow_torch

    def run_length(self, sizes: Sequence[int], dots: bool) -> int:
        """How many terms one call may add, or 0 for all of them."""
        _, m, n, k = sizes
        blocked = min(m, n) > 1 and m * n >= _BLOCKED_RESULTS
        length = _SUM_RUN if self.sums else _RUN
        length *= _GEMM_TERMS if blocked else _DOT_LANES if dots else 1
        if self.on_torch and m * n == 1:
            # NumPy's dot product is the quicker and the more accurate, but must wake no thread.
            length = min(length, SERIAL_DOT)
        return length if k > length else 0

    def seconds(self, sizes: Sequence[int], dtype: DType, threaded: bool = True) -> float:
        """A batch of GEMMs, one after another."""
        (count, m, n, k), machine = sizes, self.machine
        if not has_blas(dtype) and dtype != BFLOAT16:
            slowdown = costs.LOOP_FLOAT16_SLOWDOWN if dtype == FLOAT16 else 1
            return count * m * n * (k + 2) * costs.LOOP_TERM_SECONDS * slowdown
        lanes = machine.vector_bytes // dtype.accumulator.component.itemsize
        vectors = m * k * (max(n, lanes) if min(m, n) > 1 else n) / lanes
        cycles = costs.BLAS_COMPLEX_VECTOR_CYCLES if dtype.kind == "c" else costs.BLAS_VECTOR_CYCLES
        if dtype == BFLOAT16:
            cycles /= costs.BFLOAT16_SPEEDUP[machine.bfloat16_units or ""]
        elif self.is_narrow:
            cycles *= 2
        computing = (vectors * cycles + max(m, n) * costs.BLAS_ROW_CYCLES) * costs.CYCLE_SECONDS
        nbytes: float = (m * k + k * n + m * n) * dtype.itemsize
        if m * n * k <= SERIAL_GEMM * (4 if machine.small_gemms else 1):
            return count * (costs.BLAS_CALL_SECONDS + computing) + machine.streaming(count * nbytes)
        if min(m, n) > 1:
            # A larger GEMM repacks its operands, and does that poorly if a matrix is thin.
            nbytes += (m + n) * k * dtype.itemsize
            nbytes *= costs.BLAS_THIN_MOVING if min(m, n, k) < lanes else costs.BLAS_MOVING
        else:
            nbytes *= costs.BLAS_GEMV_MOVING
        threads = max(min(machine.cores, max(m, n) // costs.BLAS_THREAD_ROWS), 1) if threaded else 1
        starting = costs.BLAS_THREADED_CALL_SECONDS * (threads > 1)
        seconds = count * (starting + computing / threads)
        seconds += machine.streaming(count * nbytes, threads)
        if self.crowded and threads > 1:
            # NumPy's threads go on spinning, on the cores that the next kernel needs.
            delay = costs.CROWDING_MICROSECONDS / 1e6 + seconds * costs.CROWDING_PERCENT / 100
            seconds += min(delay, costs.BLAS_SPIN_MILLISECONDS / 1e3)
        return seconds

    def roofline(self, product: Product) -> float:
        count, m, n, k = product.sizes
        alone = self.seconds((1, count * m, n, k), product.a.dtype)
        moving = self.machine.streaming(product.nbytes, self.machine.cores)
        return costs.STEP_SECONDS + max(alone, moving)

    def gemm(self, product: Product, arguments: GemmArgs) -> Gemm:
        count, m, n, k = sizes = product.sizes
        dtype, machine = product.a.dtype, self.machine
        if dtype == BFLOAT16:
            _require_units(product, arguments)
        run = self.run_length(sizes, _along_k(product)) if has_blas(dtype) or k > _RUN else 0
        if run and not has_blas(dtype):
            if not dtype.is_exact:
                raise NotApplicable(f"its sums are too long to add in one loop in {dtype}")
            run = 0
        passes = (product.alpha != ONE) + 2 * (product.c is not None)
        finishing = costs.STEP_SECONDS * (1 + 8 * bool(run))
        finishing += machine.streaming(passes * count * m * n * dtype.itemsize)
        if alternates(product):
            seconds = finishing + costs.BLAS_GEMV_MOVING * machine.streaming(product.nbytes)
            seconds += k * count / product.batch[-1].extent * costs.UFUNC_LOOP_SECONDS
            return HostGemm(product, arguments, False, 1, run, engine=NUMPY, seconds=seconds)
        finishing += count * _gaps_seconds(arguments, dtype)
        # Each run is a GEMM of its own.
        sizes = (count * k / run, m, n, run) if run else sizes  # type: ignore[assignment]
        large, options = wakes_threads(m, n, run or k, dtype), []
        # NumPy cannot ask BLAS to conjugate, and only torch makes conjugated views.
        conjugates = product.a.conjugated or product.b.conjugated
        needs_torch = (
            conjugates or dtype == BFLOAT16 or (self.on_torch and large and has_blas(dtype))
        )
        if needs_torch or (self.on_torch and has_blas(dtype) and count > 1):
            taken = self._torch_seconds(product, arguments, sizes, conjugates)
            options.append((taken, TORCH, 1))
        if self.on_torch and dtype.kind == "i" and dtype.itemsize < 8:
            options.append((_integer_seconds(count, arguments), TORCH, 1))
        if not needs_torch:
            seconds = self._replace(on_torch=False).seconds(sizes, dtype)
            options.append((seconds, NUMPY, 1))
            threads = min(count, machine.cores, int(seconds / costs.SPREAD_THREAD_SECONDS))
            if threads > 1 and self._spreads(product, arguments, large, seconds / count):
                options.append((costs.SPREAD_SECONDS + 1.05 * seconds / threads, NUMPY, threads))
        seconds, engine, threads = min(options)
        seconds += finishing
        if engine == NUMPY and threads == 1 and not run:
            return Gemm(product, arguments, engine=engine, seconds=seconds)
        return HostGemm(product, arguments, False, threads, run, engine=engine, seconds=seconds)

    def _torch_seconds(
        self, product: Product, arguments: GemmArgs, sizes: Sequence[int], conjugates: bool
    ) -> float:
        """torch shares a batch among its threads if the results lie one after another."""
        count, m, n, _ = product.sizes
        dtype, machine = product.a.dtype, self.machine
        seconds, calls = self.seconds(sizes, dtype), count // arguments.batch
        if conjugates:
            calls = count
        elif arguments.stride_c == m * n and arguments.batch > 1:
            alone = self.seconds(sizes, dtype, threaded=False)
            seconds = min(seconds, alone / min(arguments.batch, machine.cores))
        elif count > 1:
            seconds += count * costs.STEP_SECONDS
        if dtype == BFLOAT16:
            # The operands are searched for tiny numbers first.
            seconds += calls * costs.BFLOAT16_CALL_SECONDS
            seconds += machine.streaming(2 * product.nbytes, machine.cores)
        return costs.TORCH_CALL_SECONDS + (calls - 1) * costs.TORCH_LOOP_SECONDS + seconds

    def _spreads(self, product: Product, arguments: GemmArgs, large: bool, seconds: float) -> bool:
        """Whether several threads can usefully call this GEMM, which takes ``seconds``, at once."""
        dtype = product.a.dtype
        if not has_blas(dtype):
            return True
        # Threads that make short calls would spend their time on the lock round BLAS's buffers.
        unlocked = dtype.kind == "f" and not is_dots(arguments) and self.machine.small_gemms
        return not large and (seconds > costs.UNCONTENDED_SECONDS or unlocked)


def alternates(product: Product) -> bool:
    """Whether it is many dot products whose terms alternate in memory, as ``einsum`` takes them."""
    count, m, n, _ = product.sizes
    plain = has_blas(product.a.dtype) and not (product.a.conjugated or product.b.conjugated)
    return plain and m * n == 1 and count > FEW_DOTS and product.batch[-1].strides[:2] == (1, 1)


def _gaps_seconds(call: GemmArgs, dtype: DType) -> float:
    """What the short lines of one GEMM's matrices add, if they do not follow one another."""
    a = (call.m, call.k) if call.transa == "N" else (call.k, call.m)
    b = (call.k, call.n) if call.transb == "N" else (call.n, call.k)
    seconds, size = 0.0, dtype.itemsize
    for (length, lines), step in ((a, call.lda), (b, call.ldb), ((call.m, call.n), call.ldc)):
        if lines == 1 or step == length or length * size >= _SHORT_BYTES:
            continue
        if step * size >= _FAR_BYTES:
            seconds += lines * costs.BLAS_FAR_ROW_SECONDS
        elif length * size < LINE_BYTES:
            unused = min(step * size, LINE_BYTES) - length * size
            seconds += lines * (costs.BLAS_STEPPED_SECONDS + unused / costs.BYTES_PER_SECOND)
    return seconds


def _integer_seconds(count: int, call: GemmArgs) -> float:
    """torch's loops run on one thread, but unlike NumPy's they use vectors."""
    inner = call.m if call.transa == "N" else call.k if is_dots(call) else 1
    if call.m == 1:
        is_stepped = call.transa == "N" and call.lda > 1
        inner = 1 if is_stepped else call.k if call.transb == "N" else call.n
    term = costs.TORCH_TERM_SECONDS + costs.TORCH_LINE_SECONDS / inner
    each = costs.TORCH_MATRIX_SECONDS + call.m * call.n * call.k * term
    calls = count // call.batch
    return costs.TORCH_CALL_SECONDS + (calls - 1) * costs.TORCH_LOOP_SECONDS + count * each


def _require_units(product: Product, arguments: GemmArgs) -> None:
    _, m, n, k = product.sizes
    if min(m, n, k) == 1 or m * n * k < _UNIT_PRODUCTS:
        raise NotApplicable("the matrices are too small for the matrix units")
    if arguments.ldc != arguments.m or (arguments.batch > 1 and arguments.stride_c != m * n):
        raise NotApplicable("torch's matrix units write only compact results")


def library_for(builder: PlanBuilder, work: Contraction, machine: Machine) -> Library:
    on_torch = builder.settings.rules == "torch"
    crowded = builder.weighs_kernels and not on_torch and any(term.own for term in work.matrices)
    return Library(machine, on_torch, is_ones(work.b), crowded)


def is_dots(arguments: GemmArgs) -> bool:
    """Whether k runs fastest in both operands."""
    return (arguments.transa, arguments.transb) == ("T", "N")


def _along_k(product: Product) -> bool:
    return all(axis.strides[:2] == (1, 1) for axis in product.k)
