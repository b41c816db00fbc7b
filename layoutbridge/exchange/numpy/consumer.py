"""NumPy takes any host layout."""

from __future__ import annotations

from layoutbridge.core.layout import CPU, TensorSpec
from layoutbridge.core.memory import address_of, array_maker
from layoutbridge.errors import DeviceError
from layoutbridge.exchange.consumer import Consumer, Importer


class NumPyConsumer(Consumer):
    title = "NumPy"
    keeps_read_only = True
    address_of = staticmethod(address_of)  # type: ignore[assignment]

    def require(self, spec: TensorSpec) -> None:
        if spec.device != CPU:
            raise DeviceError(
                f"NumPy cannot hold a tensor on {spec.device}. Pass device='cpu' to copy it there."
            )

    def obstacle(self, spec: TensorSpec) -> str | None:
        return None

    def importer(self, spec: TensorSpec) -> Importer:
        return array_maker(spec)


CONSUMER = NumPyConsumer
