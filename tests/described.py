"""Make calls plan for a described machine in place of this one."""

from contextlib import contextmanager
from unittest.mock import patch

from layoutbridge.calls import cache
from layoutbridge.calls.by_rule import prepare
from layoutbridge.engines import models
from layoutbridge.planning import family


def forget_plans():
    cache.clear()
    family.forget()
    prepare.forget()


@contextmanager
def planning_for(model, device="cpu"):
    forget_plans()
    try:
        with patch.dict(models._models, {device: model}):
            yield
    finally:
        forget_plans()
