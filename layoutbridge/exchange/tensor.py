"""The tensor that belongs to no framework."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from layoutbridge.core.dtypes import DType, to_numpy
from layoutbridge.core.layout import CPU, TensorSpec, compact_strides, cuda_index
from layoutbridge.core.memory import array_maker
from layoutbridge.errors import DeviceError, ExchangeError
from layoutbridge.exchange import dlpack

if TYPE_CHECKING:
    from layoutbridge.cuda.streams import Event

# JAX and TVM take host memory without a copy only at this alignment.
HOST_ALIGNMENT = 64


class Tensor:
    """Memory with a layout, which any framework can take through its ``from_dlpack``."""

    __slots__ = ("__weakref__", "address", "owner", "readonly", "ready", "spec")

    def __init__(
        self, spec: TensorSpec, address: int, owner: object, *, readonly: bool = False
    ) -> None:
        self.spec = spec
        self.address = address
        self.owner = owner
        self.readonly = readonly
        # On a GPU, the point after which the values may be read.
        self.ready: Event | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.spec.strides

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def device(self) -> str:
        return self.spec.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.spec.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d tensor has no length.")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        if self.device != CPU:
            raise DeviceError(
                f"This tensor is on {self.device}. To read it on the host, copy it there with "
                "lb.convert(x, 'numpy', device='cpu')."
            )
        if not self.nbytes:
            return np.empty(self.shape, dtype or to_numpy(self.dtype))
        shared = array_maker(self.spec)(self.address, self.owner, self.readonly)
        return np.array(shared, dtype, copy=copy)

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def item(self) -> Any:
        return np.asarray(self).item()

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def mark_ready(self, stream: int) -> None:
        """Order every later consumer after the work now on ``stream``."""
        from layoutbridge.cuda import pool, streams

        if not streams.is_capturing(stream):
            self.ready = streams.Event(stream)
            if isinstance(self.owner, pool.Allocation):
                self.owner.mark_written(self.ready)

    def precede(self, stream: int) -> None:
        """Make ``stream`` wait until the values may be read."""
        index = cuda_index(self.device)
        if self.ready is not None and index is not None:
            from layoutbridge.cuda import driver, streams

            with driver.entered(index):
                if not streams.is_capturing(stream):
                    self.ready.precede(stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        moves = dl_device is not None and tuple(dl_device) != self.__dlpack_device__()
        if moves or (copy and self.device != CPU):
            raise ExchangeError("A layoutbridge Tensor cannot make this copy. Use lb.convert.")
        if copy:
            twin = empty(TensorSpec(self.shape, compact_strides(self.shape), self.dtype, CPU))
            np.copyto(np.asarray(twin), self)
            return twin.__dlpack__(max_version=max_version)
        versioned = max_version is not None and max_version[0] >= 1
        if self.readonly and not versioned:
            raise ExchangeError("This tensor is read-only, which a legacy capsule cannot say.")
        if stream != dlpack.NO_ORDERING:
            self.precede(0 if stream in (None, dlpack.LEGACY_STREAM) else stream or 0)
        return dlpack.make_capsule(
            self.spec, self.address, self.owner, readonly=self.readonly, versioned=versioned
        )

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if cuda_index(self.device) is None:
            raise AttributeError("A tensor in host memory has no __cuda_array_interface__.")
        self.precede(0)
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.spec.byte_layout.strides,
            "typestr": to_numpy(self.dtype).str,
            "data": (self.address if self.spec.nbytes else 0, self.readonly),
            "stream": None if self.ready is None else dlpack.LEGACY_STREAM,
        }

    def __reduce__(self) -> Any:
        raise TypeError("A layoutbridge Tensor is an address. Give it to a framework to pickle it.")

    def __repr__(self) -> str:
        return f"<layoutbridge.Tensor: {self.spec}>"


def empty(spec: TensorSpec, stream: int = 0) -> Tensor:
    """Allocate a tensor with no gaps. A CUDA device must be current."""
    index = cuda_index(spec.device)
    if index is None:
        block = np.empty(spec.nbytes + HOST_ALIGNMENT, np.uint8)
        start = block.ctypes.data
        return Tensor(spec, start + -start % HOST_ALIGNMENT, block)
    from layoutbridge.cuda.pool import Allocation

    allocation = Allocation(spec.nbytes, index, stream)
    return Tensor(spec, allocation.address, allocation)
