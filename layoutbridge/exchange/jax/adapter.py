"""JAX: immutability, 64-bit mode, and XLA's stream and allocator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from layoutbridge.core.dtypes import DType, named, to_numpy
from layoutbridge.core.layout import CPU, TensorSpec, cuda_index
from layoutbridge.core.memory import address_of
from layoutbridge.errors import DTypeError, ExchangeError, LayoutBridgeError
from layoutbridge.exchange import dlpack
from layoutbridge.exchange.adapter import Adapter, Allocator, Probe
from layoutbridge.exchange.jax.private import export_array, import_array
from layoutbridge.exchange.tensor import HOST_ALIGNMENT

# jit traces again when this changes, so a block of ours neither misses it nor stays behind in it.
JIT_KEY = jax.make_user_context()


def require_representable(dtype: DType) -> None:
    """Refuse a type that JAX would silently narrow."""
    wanted = to_numpy(dtype)
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise DTypeError(
            f"JAX would narrow {dtype} to 32 bits. Enable its 64-bit mode with "
            "jax.config.update('jax_enable_x64', True), or use a narrower dtype."
        )


def promotion(operands: Sequence[Any]) -> tuple[DType | None, bool]:
    """The type that JAX gives a product, if it takes such operands, and whether that is weak."""
    types = []
    for x in operands:
        if type(x) in (bool, int, float, complex):
            types.append((np.dtype(type(x)), True))
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            types.append((x.dtype, getattr(x, "weak_type", False)))
        else:
            return None, False
    return _promotion(tuple(types), jax.config.jax_enable_x64)


@lru_cache(maxsize=256)
def _promotion(types: tuple[tuple[Any, bool], ...], has_64_bits: bool) -> tuple[DType | None, bool]:
    known = [(named(dtype.name), is_weak) for dtype, is_weak in types]
    if not known or any(dtype.is_float8 or dtype.kind == "?" for dtype, _ in known):
        return None, False
    examples = [np.zeros((), to_numpy(x)).item() if weak else to_numpy(x) for x, weak in known]
    with jax.numpy_dtype_promotion("standard"):
        dtype, is_weak = jax.dtypes.result_type(*examples, return_weak_type_flag=True)
    return named(jax.dtypes.canonicalize_dtype(dtype).name), is_weak


@cache
def device_of(index: int | None) -> Any:
    if index is None:
        return jax.local_devices(backend=CPU)[0]
    return next(d for d in jax.local_devices(backend="cuda") if d.local_hardware_id == index)


def _compile_on(index: int, function: Callable[[], Any]) -> Callable[[], Any]:
    """Compile a function of no arguments, so that it runs at once even inside a trace."""
    sharding = jax.sharding.SingleDeviceSharding(device_of(index))
    compiled: Callable[[], Any] = jax.jit(function, out_shardings=sharding).lower().compile()
    return compiled


@cache
def _compute_stream(index: int) -> int:
    """XLA runs computations and reuses memory in the order of this stream."""
    seen: list[int] = []
    result = jax.ShapeDtypeStruct((1,), "float32")
    ask = buffer_callback(lambda context, _: seen.append(context.stream), result)
    _compile_on(index, ask)().block_until_ready()
    return seen[0]


@lru_cache(maxsize=64)
def _stream_of(sharding: Any) -> int | None:
    """The stream for arrays placed so, which is much cheaper than asking each for its device."""
    device, *others = sharding.device_set
    if others:
        raise ExchangeError(
            f"it is spread over {len(others) + 1} devices, and would have to be gathered. "
            "Call layoutbridge inside jax.jit or jax.shard_map."
        )
    on_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    in_device = on_cuda and sharding.memory_kind != "pinned_host"
    return _compute_stream(device.local_hardware_id) if in_device else None


@cache
def entry_stream(index: int) -> int:
    """XLA takes an imported array for ready when this stream has reached the import."""
    stream: int = device_of(index).get_stream_for_external_ready_events()
    return stream


def importer(spec: TensorSpec) -> Callable[[int, object], Any]:
    """A function from an address, and the owner that keeps it valid, to an array."""
    export, index = dlpack.exporter(spec), cuda_index(spec.device)
    device = device_of(index)
    stream = None if index is None else entry_stream(index)
    return lambda address, owner: import_array(export(address, owner), device, stream)


@lru_cache(maxsize=256)
def _block_maker(index: int, size: int) -> Callable[[], Any]:
    return _compile_on(index, lambda: jax.lax.empty((size,), "uint8"))


def _size_class(size: int) -> int:
    """Round up by at most an eighth, because each size costs XLA a compilation."""
    step = max(1 << max(size.bit_length() - 4, 0), 4096)
    return max(-(-size // step), 1) * step


def _why_unreadable(x: Any, error: Exception) -> str:
    if isinstance(x, jax.core.Tracer):
        return "it is a JAX tracer, which has no memory. Pass a concrete array."
    if x.is_deleted():
        return "this JAX array was deleted or donated. Pass a live one."
    return f"this JAX array refused to export itself: {error}"


class JaxAdapter(Adapter):
    name = rules = "jax"

    def probe(self, x: Any) -> Probe:
        try:
            capsule = export_array(x.addressable_data(0), _stream_of(x.sharding))
        except LayoutBridgeError:
            raise
        except Exception as error:
            raise ExchangeError(_why_unreadable(x, error)) from error
        spec, address, _ = dlpack.read_capsule(capsule)
        return spec, address, capsule

    def why_unwritable(self, x: Any, held: Any) -> str:
        return "JAX arrays are immutable"

    def watch(self, x: Any, written: bool) -> Callable[[], bool]:
        return lambda: not x.is_deleted()

    def allocator(self, spec: TensorSpec) -> Allocator:
        index, take, size = cuda_index(spec.device), importer(spec), spec.nbytes
        wide = spec.dtype.component.itemsize == 8

        def allocate(stream: int) -> tuple[Any, int]:
            if wide:
                # 64-bit mode can change between two calls with the same layouts.
                require_representable(spec.dtype)
            owner: Any
            if index is None:
                owner = np.empty(size + HOST_ALIGNMENT, np.uint8)
                address = (address_of(owner) + HOST_ALIGNMENT - 1) & -HOST_ALIGNMENT
            else:
                owner, address = self._device_memory(size, index, stream)
            return (take, address, owner, index), address

        return allocate

    def _device_memory(self, size: int, index: int, stream: int) -> tuple[Any, int]:
        """XLA allocates only by running a program, which doubles the cost of a call.

        Our own pool therefore goes first, within its bounds. Both free in XLA's order.
        """
        from layoutbridge.cuda import pool

        if stream == _compute_stream(index) and (leased := pool.lease(size, index, stream)):
            return leased, leased.address
        # publish wraps the block afresh: JAX would otherwise take it for ready.
        _, address, capsule = self.probe(_block_maker(index, _size_class(size))())
        return capsule, address

    def publish(self, result: Any, stream: int | None) -> Any:
        take, address, owner, index = result
        if stream is not None:
            from layoutbridge.cuda import streams

            streams.order(stream, entry_stream(index))
        return take(address, owner)

    def current_stream(self, index: int) -> int:
        return _compute_stream(index)

    def is_ready(self, x: Any) -> bool:
        ready: bool = x.is_ready()
        return ready


ADAPTER = JaxAdapter()
