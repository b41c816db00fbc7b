"""What converting from torch needs: derivatives, lazy signs and movable storage."""

from __future__ import annotations

from typing import Any

import torch


def fix_storage(storage: Any) -> None:
    """Make ``resize_`` refuse to move host memory from under a view, as ``numpy()`` does."""
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def resolved(x: Any) -> Any:
    """A copy of a lazily conjugated or negated tensor whose memory holds its values."""
    return x.clone(memory_format=torch.contiguous_format)


def differentiable_copy(x: Any, device: str) -> Any:
    return x.to(device, copy=True, memory_format=torch.contiguous_format)
