"""An import in the middle of a call leaves the process as it found it."""

import gc

import pytest

from layoutbridge.core.imports import load


@pytest.mark.parametrize("collecting", [True, False])
def test_a_failed_import_raises_and_restores_the_collector(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        with pytest.raises(ModuleNotFoundError):
            load("layoutbridge.nothing")
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
