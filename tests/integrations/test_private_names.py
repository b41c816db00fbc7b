"""A private name that a framework drops costs speed, and breaks no call."""

from tests.test_package import python


def test_calls_work_without_any_of_them():
    assert python("-m", "tests.programs.private_names") == "ok\n"
