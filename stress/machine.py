"""The frameworks and streams of one process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from layoutbridge.engines.models import model_of
from stress.settings import Settings
from tests.places import GPU, HOST


class Machine:
    def __init__(self, settings: Settings) -> None:
        # JAX reads these when it is imported, which only the first case that uses it does.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        os.environ.setdefault("JAX_ENABLE_X64", "true")
        self.is_gpu = settings.device == "cuda"
        self.places = GPU if self.is_gpu else HOST
        self.device = "cuda:0" if self.is_gpu else "cpu"
        self.backends = [x for x, remedy in model_of(self.device).backends.items() if not remedy]
        self.streams = []
        if self.is_gpu:
            import cupy

            self.streams = [(torch.cuda.default_stream(), cupy.cuda.Stream.null)] + [
                (torch.cuda.Stream(), cupy.cuda.Stream(non_blocking=True))
                for _ in range(settings.streams - 1)
            ]
        # Threads that import one package at the same time can see it half made.
        for place in self.places:
            place.put([1.0])

    @contextmanager
    def on_streams(self, number: int) -> Iterator[None]:
        """Make a stream current in torch and another in CuPy, which calls must order."""
        if not self.streams:
            yield
            return
        of_torch, of_cupy = self.streams[number % len(self.streams)]
        with torch.cuda.stream(of_torch), of_cupy:
            yield

    def wait(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()
