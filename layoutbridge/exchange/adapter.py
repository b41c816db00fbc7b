"""What layoutbridge asks of a framework. The defaults need nothing but DLPack."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from layoutbridge.core.layout import Layout, TensorSpec
from layoutbridge.errors import ExchangeError, LayoutBridgeError
from layoutbridge.exchange import dlpack, tensor
from layoutbridge.exchange.stream_rules import StreamRules

# A key that fixes the tensor's spec, its address, and whatever keeps that address valid.
Probe = tuple[Hashable, int, Any]
# Takes the stream of the work; gives a new tensor and its address.
Allocator = Callable[[int], tuple[Any, int]]

_CUDA_KINDS = (dlpack.DEVICE_CUDA, dlpack.DEVICE_MANAGED)
EXPORTS_A_COPY = "its producer exports a copy, so a write would be lost"
MAY_BE_IMMUTABLE = (
    "its producer's capsule has no read-only flag, so it may be immutable, as TensorFlow's tensors "
    "are (if it is not, register an lb.Adapter for its class)"
)


class Adapter(StreamRules):
    """Serves any DLPack producer. Subclass it to add what one framework knows besides."""

    name = "dlpack"
    # Whose promotion of types its results follow: "numpy", "torch" or "jax".
    rules = "numpy"
    # False for objects such as lists, which leave the result's framework to the other operands.
    is_framework = True

    def export(self, x: Any) -> Any:
        """A capsule of ``x``, for reading its layout. Refuse here what DLPack would misstate."""
        if not hasattr(x, "__dlpack__"):
            from layoutbridge.exchange import array_interface

            return array_interface.export(x)
        if self.device_index(x) is None:
            return dlpack.request(x)
        try:
            return dlpack.request(x, dlpack.NO_ORDERING)
        except ExchangeError:
            return dlpack.request(x, dlpack.LEGACY_STREAM)

    def device_index(self, x: Any) -> int | None:
        """The CUDA device that holds ``x``, if one does."""
        try:
            kind, index = x.__dlpack_device__()
            return int(index) if kind in _CUDA_KINDS else None
        except Exception as error:
            if not hasattr(x, "__dlpack_device__"):
                return None
            raise ExchangeError(f"it cannot name its device: {error}") from error

    def probe(self, x: Any) -> Probe:
        """Read ``x`` on every call. An override may take a cheaper route than DLPack."""
        try:
            capsule = self.export(x)
        except LayoutBridgeError:
            raise
        except Exception as error:
            raise ExchangeError(f"it failed while it was read: {error!r}") from error
        spec, address, flags = dlpack.read_capsule(capsule)
        return spec, address, (flags, capsule)

    def table_of(self, tensors: Sequence[Any]) -> Any:
        """A quicker way to read many matrices, if all are like the first, which was probed.

        It gives an array with rows of addresses, both extents and both strides in bytes.
        """
        return None

    def for_inspection(self, x: Any) -> Any:
        """The same memory without its derivative, for uses that read only the layout."""
        return x

    def describe(self, key: Any) -> TensorSpec:
        """Expand the key that ``probe`` gave. Runs only when a call is not cached."""
        spec: TensorSpec = key
        return spec

    def why_unwritable(self, x: Any, held: Any) -> str | None:
        """Why ``x`` cannot be an output, if it cannot. ``held`` comes from ``probe``."""
        flags = held[0]
        if flags & dlpack.COPIED:
            return EXPORTS_A_COPY
        # Whoever registers an adapter, or takes a capsule out by hand, knows the producer.
        if flags & dlpack.NO_FLAGS and self is UNKNOWN:
            return MAY_BE_IMMUTABLE
        return "it is flagged read-only" if flags & dlpack.READ_ONLY else None

    def mark_written(self, x: Any, stream: int | None) -> None:
        """Tell the framework that ``x`` was overwritten: on ``stream``, or on the host."""
        if stream is not None and _has_only_array_interface(x):
            from layoutbridge.exchange import array_interface

            array_interface.follow(x, stream)

    def why_copied(self, key: Any) -> str | None:
        """Why ``probe`` had to copy the tensor with this key, if it did. Plans report it."""
        return None

    def watch(self, x: Any, written: bool) -> Callable[[], bool]:
        """A test of whether ``x`` still has its address and layout, and can still be ``written``.

        A bound plan runs it on every call.
        """
        before, probe = self.probe(x)[:2], self.probe

        def is_unchanged() -> bool:
            try:
                key, address, held = probe(x)
            except ExchangeError:
                return False
            return (key, address) == before and not (written and self.why_unwritable(x, held))

        return is_unchanged

    def watch_all(self, tensors: Sequence[Any]) -> Callable[[], bool] | None:
        """A quicker test of several tensors, if there is one. It may fail with no change."""
        return None

    def is_transposed(self, x: Any, layout: Layout) -> bool | None:
        """Whether ``x`` is a transposed view of its base; ``None`` if that is unknown."""
        return None

    def allocator(self, spec: TensorSpec) -> Allocator:
        """A function that makes compact results. What it makes goes through ``publish``."""

        def allocate(stream: int) -> tuple[Any, int]:
            result = tensor.empty(spec, stream)
            return result, result.address

        return allocate

    def new_matrices(self, extents: Any, like: TensorSpec, stream: int) -> tuple[list[Any], Any]:
        """A row-major result for each column of ``extents``, and their addresses."""
        made = [
            self.allocator(TensorSpec((m, n), (max(n, 1), 1), like.dtype, like.device))(stream)
            for m, n in extents.T.tolist()
        ]
        return [x for x, _ in made], [address for _, address in made]

    def publish_matrices(self, results: list[Any], stream: int | None) -> list[Any]:
        return [self.publish(x, stream) for x in results]

    def publish(self, result: Any, stream: int | None) -> Any:
        """Turn what the allocator made into the caller's result, once its work is queued."""
        if stream is not None:
            result.mark_ready(stream)
        return self.wrap(result)

    def wrap(self, result: tensor.Tensor) -> Any:
        """Give a DLPack tensor the framework's own type."""
        return result


# Serves every producer that has no adapter of its own.
UNKNOWN = Adapter()


class TensorAdapter(Adapter):
    """Serves layoutbridge's own tensors."""

    def probe(self, x: tensor.Tensor) -> Probe:
        return x.spec, x.address, None

    def why_unwritable(self, x: tensor.Tensor, held: Any) -> str | None:
        return "it is flagged read-only" if x.readonly else None

    def mark_written(self, x: tensor.Tensor, stream: int | None) -> None:
        if stream is not None:
            x.mark_ready(stream)

    def precede(self, x: tensor.Tensor, stream: int) -> None:
        x.precede(stream)


class CapsuleAdapter(Adapter):
    """Serves bare capsules, and leaves them unconsumed.

    A capsule names no stream, so its values are taken to belong to the legacy default one.
    """

    def export(self, x: Any) -> Any:
        return x

    def mark_written(self, x: Any, stream: int | None) -> None:
        if stream:
            from layoutbridge.cuda import streams

            streams.order(stream, 0)

    def precede(self, x: Any, stream: int) -> None:
        from layoutbridge.cuda import streams

        streams.order(0, stream)


def _has_only_array_interface(x: Any) -> bool:
    return not hasattr(x, "__dlpack__") and hasattr(x, "__cuda_array_interface__")


def transposes(view: Layout, base: Layout) -> bool:
    """Whether ``view`` orders its last two axes oppositely to the array it was taken from."""
    if min(view.matrix.shape) <= 1 or 0 in view.matrix.strides:
        return False
    same_rank = len(view.shape) == len(base.shape)
    return view.runs_down_columns != (same_rank and base.runs_down_columns)
