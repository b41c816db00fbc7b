"""The launches of grouped products that send something from the host first."""

from __future__ import annotations

import numpy as np

from layoutbridge.core.memory import view
from layoutbridge.cuda.upload import upload
from layoutbridge.engines.gpu.device import INT32_MAX
from layoutbridge.engines.gpu.triton.groups.steps import ListedTiles, Upload
from layoutbridge.engines.gpu.triton.launch import Parameters
from layoutbridge.engines.registry import Launch
from layoutbridge.errors import BackendError
from layoutbridge.planning.groups import table_at


def prepare(step: Upload | ListedTiles, index: int) -> Launch:
    if isinstance(step, ListedTiles):
        return _listed(step, index)

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        values = view(pointers[step.source.slot], (step.count,), (8,), np.dtype(np.int64))
        upload(values, pointers[step.target.slot], stream)

    return Launch(run)


def _listed(step: ListedTiles, index: int) -> Launch:
    """Its third pointer is to device memory that is as large as the table."""
    idle = [Parameters(step.call(), index)]

    def run(pointers: list[int], scalars: tuple[complex, ...], stream: int) -> None:
        address, count, room = pointers
        table, programs = step.arranged(table_at(address, count))
        if programs > INT32_MAX:
            raise BackendError(f"These pairs need {programs:,} tiles. Pass fewer at a time.")
        if not programs:
            return
        upload(table, room, stream)
        try:
            own = idle.pop()
        except IndexError:
            own = Parameters(step.call(), index)
        own.resize(step.integers(count), programs)
        own.launch([room, 0], scalars, stream)
        idle.append(own)

    return Launch(run)
