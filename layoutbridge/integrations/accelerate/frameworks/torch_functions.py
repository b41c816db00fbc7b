"""What torch does behind each of its products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from layoutbridge.integrations.accelerate.calls import Call, Declined, Function, Tensors
from layoutbridge.integrations.accelerate.work import Work, left_to_right, matrix_modes
from layoutbridge.problem.equation import Shape
from layoutbridge.problem.problem import Form
from layoutbridge.problem.settings import Path
from layoutbridge.problem.subscripts import tensordot_subscripts


class Matmul(Function):
    least = 8192

    def trace(self, call: Call, work: Work) -> None:
        (a, b), (batch, m, n, k) = work.terms, matrix_modes(call, work)
        ranks, needs = [len(spec.shape) for spec in call.factors], call.needs_gradients or (0, 0)
        # A stack times one matrix is one tall product, if that takes no copy or saves one later.
        if ranks[1] <= 2 and (needs[1] or work.folded(a, [*batch, *m]) is not None):
            work.gemm(a, b, [], [*batch, *m], n, k)
        elif ranks[0] <= 2 and needs[0]:
            work.copy(work.gemm(b, a, [], [*batch, *n], m, k), [*batch, *m, *n])
        else:
            work.gemm(a, b, batch, m, n, k)


class Addmm(Matmul):
    keywords = ("bias",)

    def repeat(self, call: Call, tensors: Tensors, out: Any) -> Any:
        return self.original(tensors[2], *tensors[:2])


class Linear(Function):
    least = Matmul.least

    def form(self, detail: Any, shapes: Sequence[Shape]) -> Form:
        if not shapes[0] or len(shapes[1]) != 2:
            raise Declined("its weight is no matrix")
        return tensordot_subscripts(len(shapes[0]), 2, (-1, 1))

    def trace(self, call: Call, work: Work) -> None:
        work.tensordot(call.equation.inputs[0][-1:], gapless=False)


class BiasedLinear(Linear):
    keywords = ("bias",)


class Tensordot(Function):
    """Its detail is the summed axes of each operand."""

    least = Matmul.least

    def form(self, detail: Any, shapes: Sequence[Shape]) -> Form:
        return tensordot_subscripts(len(shapes[0]), len(shapes[1]), detail, exact=False)

    def repeat(self, call: Call, tensors: Tensors, out: Any) -> Any:
        return self.original(*tensors, *call.detail)

    def trace(self, call: Call, work: Work) -> None:
        work.tensordot([call.equation.inputs[0][axis] for axis in call.detail[0]], gapless=False)


class Einsum(Function):
    """Its detail is the subscripts, and the flattened path that opt_einsum found or ``None``."""

    least, large = 1024, 1 << 16

    def form(self, detail: Any, shapes: Sequence[Shape]) -> Form:
        return detail[0]

    def path(self, call: Call) -> Path:
        flat = call.detail[1]
        if flat is None:
            return left_to_right(len(call.specs))
        return tuple(zip(flat[::2], flat[1::2], strict=True))

    def repeat(self, call: Call, tensors: Tensors, out: Any) -> Any:
        return self.original(call.detail[0], tensors, path=call.detail[1])

    def trace(self, call: Call, work: Work) -> None:
        # The result's labels come first, and then the summed ones in alphabetical order.
        terms = str(call.detail[0]).replace(" ", "").partition("->")[0].split(",")
        letters: dict[int, str] = {}
        for term, modes in zip(terms, call.equation.inputs, strict=True):
            spelled = term.replace("...", "." * (len(modes) - len(term) + 3))
            letters |= zip(modes, spelled, strict=True)
        summed = sorted(letters.keys() - set(work.output), key=lambda mode: (letters[mode], mode))
        work.einsum(self.path(call), work.stepped([*work.output, *summed]))
