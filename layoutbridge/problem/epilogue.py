"""What follows a product's sum: ``activation(scales * product + beta * c + bias)``."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Activation(NamedTuple):
    """``formula(x, rectify, logistic)`` defines it for every engine.

    A formula may use ``+``, ``*``, literal numbers and those two functions, which each engine
    supplies for its own values: ``max(x, 0)`` that keeps NaN, and ``1 / (1 + exp(-x))``.
    ``kinds`` are those of the results that it is defined for. ``cublas`` is its name among
    cuBLASLt's epilogues, if it has one.
    """

    formula: Callable[..., Any]
    kinds: str = "f"
    cublas: str | None = None


# Triton compiles these too, and would take an unquoted annotation for a global variable.
def relu(x: "Any", rectify: "Any", logistic: "Any") -> "Any":
    return rectify(x)


def gelu(x: "Any", rectify: "Any", logistic: "Any") -> "Any":
    # This is the tanh form: (1 + tanh(z)) / 2 is the logistic function of 2z.
    return x * logistic(1.5957691216057308 * (x + 0.044715 * x * x * x))


ACTIVATIONS = {
    "relu": Activation(relu, kinds="uif", cublas="RELU"),
    "gelu": Activation(gelu, cublas="GELU"),
}


class Epilogue(NamedTuple, Generic[T]):
    """The same value goes from a call's options to its kernel.

    Its tensors are names in a problem, terms in a contraction and buffers in a step. Each
    broadcasts to the result.
    """

    scales: tuple[T, ...] = ()
    bias: T | None = None
    activation: str | None = None

    @property
    def tensors(self) -> tuple[T, ...]:
        return self.scales if self.bias is None else (*self.scales, self.bias)

    def map(self, function: Callable[[T], U]) -> "Epilogue[U]":
        bias = None if self.bias is None else function(self.bias)
        return Epilogue(tuple(map(function, self.scales)), bias, self.activation)

    def __bool__(self) -> bool:
        return bool(self.scales) or self.bias is not None or self.activation is not None


NO_EPILOGUE: Epilogue[Any] = Epilogue()
