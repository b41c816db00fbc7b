"""A private name that a framework drops costs speed, and breaks no call."""

import re
from pathlib import Path

import layoutbridge
from tests.test_package import python

PRIVATE = re.compile(r"\b(torch|jax|forward_ad)\._[a-zA-Z]|\bfrom jaxlib\b")


def test_calls_work_without_any_of_them():
    assert python("-m", "tests.programs.private_names") == "ok\n"


def test_each_framework_has_them_in_one_file():
    sources = Path(layoutbridge.__file__).parent.rglob("*.py")
    assert {x.name for x in sources if PRIVATE.search(x.read_text("utf-8"))} == {"private.py"}
