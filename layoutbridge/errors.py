"""Every error that layoutbridge raises."""


class LayoutBridgeError(Exception):
    """Base of all layoutbridge errors. Each also derives from a built-in exception."""


class ExchangeError(LayoutBridgeError, BufferError):
    """A producer cannot give a faithful view of its tensor, or a derivative would be lost."""


class NotATensorError(ExchangeError, TypeError):
    """An object is no tensor of any kind. NumPy raises ``TypeError`` for that."""


class DeviceError(LayoutBridgeError, ValueError):
    """Tensors are on different devices, or on an unsupported one."""


class DTypeError(LayoutBridgeError, TypeError):
    """A type is unsupported, or a value does not fit the result's type."""


class ShapeError(LayoutBridgeError, ValueError):
    """Shapes or subscripts do not match."""


class LabelListError(ShapeError, TypeError):
    """An argument of einsum is no list of labels. NumPy raises ``TypeError`` for that."""


class ReadOnlyError(LayoutBridgeError, ValueError):
    """The output may not be written."""


class OverlapError(LayoutBridgeError, ValueError):
    """The output shares memory with an input or with itself."""


class TransposedOutputError(LayoutBridgeError, ValueError):
    """The output is column-major or a transposed view, and that was not allowed."""


class CopyRequiredError(LayoutBridgeError, ValueError):
    """A copy is needed and was forbidden."""


class BackendError(LayoutBridgeError, RuntimeError):
    """A library is missing or failed."""


class OutOfMemoryError(BackendError, MemoryError):
    """The result or the scratch memory could not be allocated."""


class OptionError(LayoutBridgeError, ValueError, TypeError):
    """An option has an unknown name or value, or contradicts another."""


class PathError(OptionError, RuntimeError):
    """A path does not contract the operands. NumPy raises ``RuntimeError`` for that."""
