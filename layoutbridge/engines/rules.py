"""The work that goes to the library by rule, because a search would cost more than it could gain.

Like every other route, a rule is a function of the problem alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from layoutbridge.core.dtypes import FLOAT32, DType
from layoutbridge.core.layout import CPU, PLAN_ALIGNMENT, TensorSpec
from layoutbridge.engines.multipliers import SERIAL_GEMM, mirrors_serially, wakes_threads
from layoutbridge.planning.recipes import (
    Link,
    Pair,
    Recipe,
    Rule,
    broadcasting,
    chain_of,
    copy_free,
    pair_of,
    recipe_of,
)
from layoutbridge.planning.sizes import (
    LONG_EXTENT,
    SMALL_BYTES,
    SMALL_FLOPS,
    TINY_BYTES,
    TRIANGLE_PRODUCTS,
    is_uneven,
)
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.settings import Factor, Path, Settings

Layouts = tuple[Shape, Shape]

# Bytes of a whole product, and of its copies. A product in a chain counts as copied whole.
_HOST_BYTES, _HOST_COPYING_BYTES = 4 << 20, 512 << 10
_CUDA_BYTES, _CUDA_MATRICES = 8 << 20, 2048
# cuBLAS takes nanoseconds for each matrix, so more outer products than this are worth a kernel.
MANY_MATRICES = 1 << 14
# Tensors of many axes come in too many layouts to compile for. A GPU copies and multiplies one of
# so many times that size while Python launches the two.
_COPIED_ROOM = 4
# Matrices that fill cuBLAS's tiles leave a kernel little to gain.
_FULL_TILE, _CUDA_TILED_BYTES = 32, 24 << 20
# A plain layer stays with the library up to this size, even if it has few rows.
_HOST_LAYER_BYTES, _CUDA_LAYER_BYTES = 16 << 20, 96 << 20
_LAYER_WIDTH = 96
# A GPU moves less than this in the time that a search takes.
_CUDA_BRIEF_BYTES = 512 << 20
_HOST_MATRICES, _STACKED_PRODUCTS = 512, 1 << 23
# Where torch's BLAS runs at half speed, our kernels repay their planning from this many products.
_NARROW_PRODUCTS = 1 << 26
# BLAS repacks a large matrix even for a few rows, which takes several times as long as reading it.
_FEW_ROWS, _REPACKED_BYTES, _REPACKED_PRODUCTS = 32, 2 << 20, 1 << 20
# Beside NumPy's spinning threads a kernel may get one core, and wins only on columns this short.
_FEW_ROWS_BYTES = 48
# A copy is quicker than many calls of BLAS on tiny matrices.
_FEW_MATRICES, _TINY_PRODUCT = 8, 1 << 12
# The least work for the matrix-vector kernel, and the longest sum for few results.
_MATVEC_PRODUCTS, _LONG_SUM = 1 << 19, 2048
# A copy is quicker than more launches than this, and than a table of addresses.
_FEW_LAUNCHES = 4
# One thread takes longer over a stack of this many bytes than torch does to start the others.
_SERIAL_STACK, _PRODUCTS_PER_ELEMENT = 512 << 10, 16
# torch's BLAS is slower than NumPy's on small matrices, which takes so many cores to make up for.
_SHARING_CORES = 4
_INT32_MAX = 2**31 - 1
# BLAS adds the terms of a thin product one by one, which long sums do not survive.
_HOST_TERMS = 4096
# Beyond this many multiplications, our own float32 kernel repays its planning.
_CUDA_SINGLE_PRODUCTS = 1 << 32
_CUDA_PRODUCTS = 1 << 31
# So many results give each processor a tile, even if the sum is not split.
_MANY_RESULTS = 1 << 21
# A network of more operands would need a kernel for nearly every pair, so its limits are wider.
_FEW_OPERANDS, _NETWORK_ROOM = 7, 64


class HostRule:
    """For a ``lone`` product, or for one of a chain."""

    def __init__(
        self, dtype: DType, room: int, lone: bool, torchs_model: Callable[[], Any] | None
    ) -> None:
        self._traits = dtype, dtype.itemsize, room, lone, torchs_model

    def __call__(self, pair: Pair, a: Layouts, b: Layouts) -> Recipe | None:
        if (recipe := recipe_of(pair, a, b)) is None:
            return None
        pair, _, number, m, n, k, _, _, copies_left, copies_right, _ = recipe
        # A larger batch seldom spares both copies.
        may_loop = (copies_left or copies_right or pair.turn) and not (copies_left and copies_right)
        looped = copy_free(pair.looped, a, b) if may_loop else None
        return self.choose(recipe, number, m, n, k, looped, looped.number if looped else 0)

    def choose(
        self, whole: Recipe, number: int, m: int, n: int, k: int, looped: Recipe | None, loops: int
    ) -> Recipe | None:
        """Either recipe or neither. It reads sizes from the numbers, and not from the recipes."""
        dtype, size, room, lone, torchs_model = self._traits
        products = number * m * n * k
        nbytes = number * (m * k + k * n + m * n) * size // room
        # torch shares out stacks and long sums of such matrices among its threads.
        is_full = bool(torchs_model) and min(m, n, k) >= _FULL_TILE and m * n * k > SERIAL_GEMM
        if (number > _HOST_MATRICES and nbytes >= TINY_BYTES) or (k > _HOST_TERMS and not is_full):
            return None
        if (
            products >= _NARROW_PRODUCTS
            and lone
            and torchs_model
            and torchs_model().machine.narrow_torch
        ):
            return None
        if k == 1 and lone and nbytes >= _HOST_COPYING_BYTES:
            return None
        few = lone and 1 < min(m, n) <= (_FEW_ROWS if torchs_model else _FEW_ROWS_BYTES // size)
        if few and nbytes >= _REPACKED_BYTES and m * n * k >= _REPACKED_PRODUCTS:
            thin = is_thin_layer(number, m, n, k)
            if not (thin and torchs_model and torchs_model().machine.thin_torch):
                return None
        # A stack of GEMMs would run on one thread.
        stackable = not lone or products < _STACKED_PRODUCTS
        left, right = whole.copies_left, whole.copies_right
        if number > 1 and not stackable:
            in_place = is_full and not (left or right or whole.pair.turn)
            return whole if in_place and nbytes < _HOST_BYTES else None
        if left or right or whole.pair.turn:
            pays = loops <= _FEW_MATRICES or products >= loops * _TINY_PRODUCT
            if looped and pays and not (left and right) and stackable and nbytes < _HOST_BYTES:
                return looped
            # Where only the result's batch lies amiss, a search can meet it with no copy.
            only_turns = lone and number > 1 and not (left or right)
            if only_turns and interleaves(whole.pair, m, n, k, dtype, torchs_model is not None):
                return whole if nbytes < _HOST_COPYING_BYTES else None
            copied = left * m * k + right * k * n + bool(whole.pair.turn) * m * n
            few_bytes = (number * copied * size if lone else nbytes) < _HOST_COPYING_BYTES
            return whole if few_bytes and nbytes < _HOST_BYTES and not only_turns else None
        if nbytes < _HOST_BYTES:
            return whole
        if not _is_layer(number, n, k) or k > _HOST_TERMS:
            return None
        return whole if m >= _LAYER_WIDTH or nbytes < _HOST_LAYER_BYTES else None


def _is_layer(number: int, n: int, k: int) -> bool:
    return number == 1 and n >= _LAYER_WIDTH and k >= _LAYER_WIDTH


def is_thin_layer(number: int, m: int, n: int, k: int) -> bool:
    """Whether a few rows, or a few columns, multiply one wide matrix."""
    return 1 < min(m, n) <= _FEW_ROWS and _is_layer(number, max(m, n), k) and k <= _HOST_TERMS


def _cuda(
    dtype: DType,
    room: int,
    lone: bool,
    matvecs: bool,
    batches: bool,
    pair: Pair,
    a: Layouts,
    b: Layouts,
) -> Recipe | None:
    # A query meets a longer cache in each call, so this comes first.
    has_vector = not (pair.left.rows and pair.right.columns) or 1 in a[0] + b[0]
    may_be_query = matvecs and batches and has_vector and pair.left.batch[1:]
    stacked = copy_free(pair, a, b) if may_be_query else None
    if stacked and len(stacked.batch) == 2 and _takes_matvec(stacked, dtype):
        return stacked
    if (recipe := recipe_of(pair, a, b, True)) is None:
        return None
    pair, _, number, m, n, k, (_, left), (_, right), copies_left, copies_right, _ = recipe
    size, products = dtype.itemsize, number * m * n * k
    nbytes = number * (m * k + k * n + m * n) * size
    if (number > 1 and not batches) or (
        lone and k == 1 and (number > MANY_MATRICES or nbytes >= SMALL_BYTES)
    ):
        return None
    if not (copies_left or copies_right or pair.turn):
        return recipe if suits_cublas(recipe, dtype, room) else None
    if max(left, right, m, n, k) * size > _INT32_MAX:
        return None
    small = _is_small(number, nbytes, products, room)
    stacked = None if pair.turn or number == 1 else stacked or copy_free(pair, a, b)
    if stacked and len(stacked.batch) == 2 and _is_near(stacked, size):
        (outer, *_), (_, *steps) = stacked.batch
        if small and outer <= _FEW_LAUNCHES and min(steps) >= 0 and not _is_thin(stacked):
            return stacked
    if not small:
        in_network = number == 1 and max(len(a[0]), len(b[0])) > 3 and not pair.is_matmul
        return recipe if in_network and _is_small(1, nbytes // _COPIED_ROOM, products, 1) else None
    looped = batches and not (copies_left and copies_right) and copy_free(pair.looped, a, b)
    one_call = looped and len(looped.batch) == 1 and min(looped.batch[0]) >= 0
    if looped and one_call and _is_near(looped, size):
        return looped
    return None if lone and _only_turns(recipe) else recipe


def _without_windows(rule: Rule, pair: Pair, a: Layouts, b: Layouts) -> Recipe | None:
    if (recipe := rule(pair, a, b)) is None or not recipe.batch:
        return recipe
    _, batch, _, m, n, k, (a_turned, _), (b_turned, _), *_ = recipe
    return None if slides(batch[-1][1:], (m if a_turned else k, k if b_turned else n)) else recipe


def slides(steps: Sequence[int], lines: Sequence[int]) -> bool:
    """Whether a factor's matrices start within each other's lines. cuBLAS refuses complex ones."""
    return 0 < steps[0] < lines[0] or 0 < steps[1] < lines[1]


def _is_small(number: int, nbytes: int, products: int, room: int) -> bool:
    most = (_CUDA_BYTES if number <= _CUDA_MATRICES else SMALL_BYTES) * room
    return nbytes < most and products < _CUDA_PRODUCTS * room * room


def suits_cublas(recipe: Recipe, dtype: DType, room: int = 1) -> bool:
    """For a recipe with no copy: whether it is small, or a search would give it to cuBLAS too."""
    _, batch, number, m, n, k, (a_turned, lda), (b_turned, ldb), _, _, _ = recipe
    size, products = dtype.itemsize, number * m * n * k
    nbytes = number * (m * k + k * n + m * n) * size
    if max(lda, ldb, m, n, k) * size > _INT32_MAX:
        return False
    if k > LONG_EXTENT and nbytes >= SMALL_BYTES and splits_badly(size, number, m, n, k, lda | ldb):
        return False
    if _is_small(number, nbytes, products, room) or (
        min(m, n, k) >= _FULL_TILE
        and nbytes < _CUDA_TILED_BYTES
        and products < _CUDA_SINGLE_PRODUCTS
    ):
        return True
    runs = lda | ldb | n | (m if a_turned else k) | (k if b_turned else 0)
    for _, a_step, b_step in batch:
        runs |= a_step | b_step
    wide = min(m * n, k) >= _FULL_TILE // 2 and m * n * k >= _TINY_PRODUCT
    if _is_thin(recipe) and wide and size == 2 and number > 1:
        # cuBLAS reads such matrices at the speed of memory, or at half of it if misaligned.
        matrix = lda if n == 1 else ldb
        return nbytes < _CUDA_LAYER_BYTES or not matrix * size % PLAN_ALIGNMENT
    if runs * size % PLAN_ALIGNMENT:
        return False
    if _is_layer(number, n, k):
        if dtype == FLOAT32 and products > _CUDA_SINGLE_PRODUCTS:
            return False
        if m >= _LAYER_WIDTH or nbytes < _CUDA_LAYER_BYTES:
            return True
    if dtype.kind == "c" or dtype == FLOAT32 or nbytes >= _CUDA_BRIEF_BYTES or min(m, n, k) == 1:
        return False
    if number == 1:
        return min(n, k) >= _FULL_TILE // 2 and max(m, n) > _FULL_TILE
    # cuBLAS splits no sum of a batch.
    least = _FULL_TILE // 2 if size == 2 else _LAYER_WIDTH
    return number <= _CUDA_MATRICES and min(m, n, k) >= least and k <= _LONG_SUM


def splits_badly(size: int, number: int, m: int, n: int, k: int, steps: int) -> bool:
    """Whether cuBLAS must leave a long half sum to a few of its processors.

    ``steps`` has the bits of both leading dimensions. Misaligned ones get another algorithm.
    """
    uneven = is_uneven(k) and not steps * size % PLAN_ALIGNMENT
    return uneven and size == 2 and number == 1 and min(m, n) > 1 and m * n < _MANY_RESULTS


def _only_turns(recipe: Recipe) -> bool:
    """Whether only the result's batch lies amiss, which a search can meet with no copy."""
    return bool(recipe.batch) and not (recipe.copies_left or recipe.copies_right)


def _is_near(recipe: Recipe, size: int) -> bool:
    """Whether 32 bits reach across each matrix."""
    return (
        max(recipe.left[1], recipe.right[1]) * max(recipe.m, recipe.n, recipe.k) * size
        < _INT32_MAX // 2
    )


def suits_matvec(count: int, n: int, k: int) -> bool:
    """That kernel splits no sum, so a long one needs many results to keep the device busy."""
    return n > 1 and k > 1 and (k <= _LONG_SUM or count * n >= _LONG_SUM)


def _takes_matvec(recipe: Recipe, dtype: DType) -> bool:
    lines, k = recipe.m * recipe.n, recipe.k
    fits = (
        dtype.kind == "f" and lines * k >= _TINY_PRODUCT // 4 and _is_near(recipe, dtype.itemsize)
    )
    return fits and _is_thin(recipe) and suits_matvec(recipe.number, lines, k)


def _is_thin(recipe: Recipe) -> bool:
    """Whether vectors multiply enough matrices to repay a wait for the compiler."""
    m, n = recipe.m, recipe.n
    return (m == 1 or n == 1) and recipe.number * m * n * recipe.k >= _MATVEC_PRODUCTS


def rule_for(
    dtype: DType, device: str, count: int, rules: str, model: Callable[[], Any]
) -> Rule | None:
    """The rule for ``count`` factors of one type, if they have one.

    Small work on the host never asks for the model, whose modules take time to load.
    """
    # Intermediates of half types would have to be wider than the operands.
    narrowest = 4 if device == CPU or count > 2 else 2
    if dtype.kind not in "fc" or dtype.itemsize < narrowest or count < 2:
        return None
    room = 1 if count <= _FEW_OPERANDS else _NETWORK_ROOM
    if device == CPU:
        return HostRule(dtype, room, count == 2, model if rules == "torch" else None)
    matvecs = count == 2 and not model().backends["kernel"]
    rule = partial(_cuda, dtype, room, count == 2, matvecs, model().device.takes_any_batch_stride)
    return partial(_without_windows, rule) if dtype.kind == "c" else rule


def is_plain(settings: Settings, dtype: DType) -> bool:
    """Whether options ask for nothing that a rule cannot give."""
    return (
        settings.dtype in (None, dtype)
        and settings.promoted in (None, dtype)
        and Factor.ZERO == settings.beta != settings.alpha
        and settings.alpha <= (Factor.COMPLEX if dtype.kind == "c" else Factor.REAL)
        and settings._replace(factors=(), dtype=None, promoted=None, path=None, rules="") == _PLAIN
    )


_PLAIN = Settings(factors=(), rules="")


def is_regular(spec: TensorSpec, first: TensorSpec) -> bool:
    """Whether a tensor is plain memory, with the type and the device of the first."""
    return spec[2:8] == (first.dtype, first.device, False, False, False, False)


def takes_bias(bias: TensorSpec, recipe: Recipe, on_host: bool) -> bool:
    """Whether a bias runs along the product's columns, as cuBLAS needs it to."""
    if bias.shape != (recipe.n,) or bias.strides != (1,) or recipe.shape[-1:] != bias.shape:
        return False
    if on_host:
        return recipe.pair.turn is None
    steps = recipe.n | recipe.left[1] | recipe.right[1]
    aligned = not recipe.batch and not steps * bias.dtype.itemsize % PLAN_ALIGNMENT
    return aligned and recipe.pair.turn is None and bias.dtype.accumulator == FLOAT32


def links_of(
    inputs: tuple[tuple[int, ...], ...],
    output: tuple[int, ...],
    specs: Sequence[TensorSpec],
    path: Path | None,
    rule: Rule,
) -> list[Link] | None:
    """The products for factors that are perhaps followed by a bias, if a rule serves them all."""
    first, count = specs[0], len(inputs)
    on_host, bias = first.device == CPU, specs[count] if len(specs) > count else None
    for spec in specs:
        if not is_regular(spec, first) or spec.alignment < first.dtype.itemsize:
            return None
        # From a misaligned address cuBLAS is slow, and adds no bias.
        is_amiss = not on_host and spec.alignment < PLAN_ALIGNMENT
        if is_amiss and (bias or sum([x.nbytes for x in specs]) >= _CUDA_BYTES):
            return None
    if count > 2 or path is not None:
        links = chain_of(inputs, output, [spec[:2] for spec in specs[:count]], rule, path)
    else:
        pair = pair_of(inputs[0], inputs[1], output, True)
        a, b = first[:2], specs[1][:2]
        recipe = pair and (rule(pair, a, b) or broadcasting(rule, inputs, output, a, b))
        links = [(0, 1, recipe)] if recipe else None
    return links if links and (bias is None or takes_bias(bias, links[-1][2], on_host)) else None


def is_matvec(recipe: Recipe) -> bool:
    """Whether our kernel runs a GPU's recipe. Any other with two batch axes is looped over one."""
    return len(recipe.batch) > 1 and _is_thin(recipe)


def is_bare(recipe: Recipe) -> bool:
    """Whether a lone recipe is all that a framework's own ``a @ b`` of these operands would do."""
    pair, batch, _, m, n, k, (a_turned, lda), (b_turned, ldb), a_copied, b_copied, _ = recipe
    whole = lda == (m if a_turned else k) and ldb == (k if b_turned else n)
    in_place = whole or (not batch and takes_padding(m, n, k))
    return pair.is_matmul and in_place and n > 1 and k > 1 and not (a_copied or b_copied)


def takes_padding(m: int, n: int, k: int) -> bool:
    """torch reads two padded matrices in place too, but NumPy is the quicker on small ones."""
    return m * n * k > SERIAL_GEMM


def keeps_symmetry(m: int, n: int, k: int, dtype: DType, as_they_lie: bool, rules: str) -> bool:
    """Whether a rule may take host operands that start at one address, as in ``x @ x.T``.

    NumPy makes the product of real matrices exactly symmetric, if it gets them ``as_they_lie``.
    """
    by_numpy = m == n and as_they_lie and (rules != "torch" or mirrors_serially(m, k, dtype))
    return m * n == 1 or (by_numpy and m * n * k < TRIANGLE_PRODUCTS)


def may_halve(recipe: Recipe, dtype: DType) -> bool:
    """Whether GPU operands that start at one address are worth a look for a symmetric result."""
    return dtype.kind == "c" or 2 * recipe.number * recipe.m * recipe.n * recipe.k >= SMALL_FLOPS


def interleaves(pair: Pair, m: int, n: int, k: int, dtype: DType, of_torch: bool) -> bool:
    """Whether the host writes a turned result in place. torch would copy it behind our back."""
    return pair.interleaves and not (of_torch and wakes_threads(m, n, k, dtype))


def is_shared(pair: Pair, sizes: Shape, size: int, model: Callable[[], Any]) -> bool:
    """Whether a stack repays torch's threads. ``sizes`` are its count, m, n and k."""
    count, m, n, k = sizes
    elements = m * k + k * n + m * n + m * n * k // _PRODUCTS_PER_ELEMENT
    if count * elements * size <= _SERIAL_STACK or k == 1 or m * n == 1 or pair.interleaves:
        return False
    return model().machine.cores >= _SHARING_CORES


def shares_stack(recipe: Recipe, size: int, rules: str, model: Callable[[], Any]) -> bool:
    """torch takes only the last axis of a batch in one call."""
    if not recipe.batch or rules != "torch":
        return False
    return is_shared(recipe.pair, (recipe.batch[-1][0], recipe.m, recipe.n, recipe.k), size, model)


def runs_on_torch(m: int, n: int, k: int, dtype: DType, rules: str, suits: bool) -> bool:
    """Threaded products of torch's tensors run on its pool.

    It ``suits`` a shared stack too, and a bare product, which needs no views there.
    """
    return rules == "torch" and (suits or wakes_threads(m, n, k, dtype))
